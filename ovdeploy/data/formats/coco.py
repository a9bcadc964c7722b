"""Reads images with boxes or instance masks from COCO's JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.file_datasets import Entry, checked_against_size, file_dataset
from ovdeploy.data.folders import children, subfolder_named
from ovdeploy.data.formats.base import BoxReader, Evidence, Reader, Source
from ovdeploy.data.labels import match_numbered_classes
from ovdeploy.data.listed_files import locate
from ovdeploy.data.split_names import choose_file
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.imports import import_extra
from ovdeploy.modalities.image import Geometry
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import has_instance_masks
from ovdeploy.tasks.samples import InstanceMask, Label, Objects


def coco_entries(path: Path, manifest: Manifest, *, labelled: bool = True) -> list[Entry]:
    """Return each image that a COCO file lists, with its objects unless `labelled` is false."""
    try:
        stored = json.loads(read_text(path))
        names = {_id(category["id"]): str(category.get("name", "")) for category in stored.get("categories", ())}
        annotations = stored["annotations"]
        images = stored["images"]
        by_image = _by_image(annotations, images, path)
        folder = _image_folder(path, images[0]["file_name"])
        if not labelled:
            return [(locate(image["file_name"], folder), None) for image in images]
        used = {_id(annotation["category_id"]) for annotation in annotations}
        classes = match_numbered_classes(used, names, manifest, path)
        has_masks = has_instance_masks(Task.of(manifest)) and all(row.get("segmentation") for row in annotations)
        entries: list[Entry] = []
        for image in images:
            own = by_image[_id(image["id"])]
            objects = _coco_objects(own, classes)
            shapes = [row.get("segmentation") for row in own]
            target = functools.partial(with_masks, objects, shapes) if has_masks else objects
            size = _id(image.get("width")), _id(image.get("height"))
            checked = checked_against_size(target, size, f"In {path}, {image['file_name']}")
            entries.append((locate(image["file_name"], folder), checked))
        return entries
    except InputError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise InputError(f"{path} is not COCO annotations with images and boxes: {problem}.") from error


def _id(value: Any) -> Any:
    """Return a text of digits, such as "7", as an integer, and any other value as it is. Converters mix both forms."""
    return int(value) if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]*", value) else value


def _by_image(annotations: list[Any], images: list[Any], path: Path) -> dict[Any, list[Any]]:
    """Return the annotations of each image by its id, and warn of annotations whose image is not listed."""
    if not images:
        raise ValueError("it lists no images")
    files: dict[Any, str] = {}
    for image in images:
        if not isinstance(image["file_name"], str) or not image["file_name"].strip():
            raise ValueError(f"image {image['id']} has no file name")
        if files.setdefault(_id(image["id"]), image["file_name"]) != image["file_name"]:
            raise ValueError(f"several images have the id {image['id']}, so their boxes cannot be told apart")
    by_image: dict[Any, list[Any]] = {number: [] for number in files}
    strays: list[Any] = []
    for annotation in annotations:
        by_image.get(_id(annotation["image_id"]), strays).append(annotation)
    if strays:
        ids = first_few(dict.fromkeys(annotation["image_id"] for annotation in strays), 3)
        if len(strays) == len(annotations):
            raise ValueError(f"no annotation's image_id ({ids}) is the id of an image")
        journal.warn(f"Left out {len(strays)} annotation(s) of images that {path.name} does not list: {ids}.")
    return by_image


def _image_folder(path: Path, first_image: str) -> Path:
    """Return the folder near an annotation file that holds its first image.

    COCO itself keeps annotations/instances_val2017.json beside val2017/, and FiftyOne labels.json beside data/.
    """
    split = path.stem.rpartition("_")[2]
    above = path.parent / ".."
    places = (path.parent, path.parent / split, above / split, above / "images" / split, above, path.parent / "data")
    return next((folder for folder in places if locate(first_image, folder).is_file()), path.parent)


def _coco_objects(annotations: list[Any], classes: Mapping[int, int]) -> Objects:
    boxes = np.array([_coco_box(annotation) for annotation in annotations], np.float64).reshape(len(annotations), 4)
    return Objects(
        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        np.array([classes[_id(annotation["category_id"])] for annotation in annotations], np.int64),
        np.array([bool(_id(annotation.get("iscrowd"))) for annotation in annotations], bool),
    )


def with_masks(objects: Objects, shapes: list[Any], geometry: Geometry) -> Objects:
    """Return the objects with a mask each, drawn from its shape: a list of polygons, or a run-length code.

    COCO's own code draws them, as its published figures assume.
    """
    coco = import_extra("pycocotools.mask", "detection", "Reading instance masks")
    masks = []
    height, width = geometry.original
    for shape in shapes:
        try:
            if isinstance(shape, list):
                polygons = [np.clip(points, -1e5, 1e5).tolist() for points in shape if len(points) >= 6]
                code = coco.merge(coco.frPyObjects(polygons, height, width)) if polygons else None
            elif tuple(shape["size"]) != (height, width):
                raise ValueError(f"its size is {shape['size']}, and the image's is [{height}, {width}]")
            else:
                code = coco.frPyObjects(shape, height, width) if isinstance(shape["counts"], list) else shape
            with journal.quiet():
                masks.append(InstanceMask.of(coco.decode(code) if code else np.zeros((0, 0))))
        # pycocotools raises plain exceptions.
        except Exception as error:
            raise InputError(f"An object's segmentation cannot be read: {gist(error)}.") from error
    return dataclasses.replace(objects, masks=masks)


def _coco_box(annotation: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        box = [float(value) for value in annotation["bbox"]]
        if len(box) == 4 and all(map(math.isfinite, box)):
            return box
    raise ValueError(f"a bbox of image {annotation['image_id']} is {annotation['bbox']}, not four numbers")


def _coco_files(folder: Path) -> list[Path]:
    """Return the JSON files in a folder or in its annotations/ that may be COCO's, preferring instances*.json."""
    nested = subfolder_named(folder, ("annotations",))
    files = [*children(folder)[1], *(children(nested)[1] if nested else ())]
    found = [file for file in files if file.suffix.lower() == ".json"]
    # Labelling tools leave other JSON beside YOLO's and VOC's files.
    if any(file.suffix.lower() == ".xml" for file in files) or subfolder_named(folder, ("labels",)):
        found = [file for file in found if '"annotations"' in read_text(file)]
    return [file for file in found if file.name.startswith("instances")] or found


class CocoBoxReader(BoxReader[Path]):
    """Reads a detector's objects from COCO's JSON, which is named itself or lies in the folder that is named."""

    name = "COCO's boxes"
    evidence = Evidence.ANNOTATIONS

    def detect(self, source: Source) -> Path | None:
        if not source.is_folder:
            return source.path if source.suffix == ".json" else None
        folder = source.path
        files = _coco_files(folder)
        if not files and source.sample_folder != folder:
            folder = source.sample_folder
            files = _coco_files(folder)
        return choose_file(files, folder, source.splits) if files else None

    def entries(self, found: Path, source: Source) -> list[Entry]:
        if source.is_folder:
            journal.note(f"Using {found}")
        return coco_entries(found, source.manifest, labelled=source.labelled)


class CocoImageReader(Reader[Path]):
    """Reads COCO's JSON for a model of files that is neither a detector nor a segmenter, since it lists images."""

    name = "COCO's images"
    evidence = Evidence.ANNOTATIONS
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        if source.suffix != ".json" or not source.encoder.modality.suffixes:
            return None
        text = read_text(source.path)
        return source.path if text.lstrip().startswith("{") and '"images"' in text else None

    def read(self, found: Path, source: Source) -> Dataset:
        entries = coco_entries(found, source.manifest, labelled=source.labelled)
        return file_dataset(entries, source.encoder, source.options)
