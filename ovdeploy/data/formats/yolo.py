"""Parses YOLO's annotations: a text file of boxes or polygons for each image, and the files that name the classes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.file_datasets import Entry, require_most_labelled
from ovdeploy.data.folders import children
from ovdeploy.data.formats.coco import with_masks
from ovdeploy.data.formats.regions import AnnotatedImage, Annotations, Shape, polygon
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.labels import match_numbered_classes
from ovdeploy.data.text_files import read_text
from ovdeploy.data.yaml_text import parse_yaml
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import has_instance_masks
from ovdeploy.tasks.samples import Objects

YAML_SUFFIXES = (".yaml", ".yml")
# COCO numbers its 80 classes from 1 to 90, with gaps; YOLO numbers the same classes from 0 to 79.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
# The fields in a box's line: its class, centre and size.
_BOX_FIELDS = 5
_MOST_UNNAMED_CLASSES = 10_000
_NAME_FILES = ("classes.txt", "labels.txt")
_NOTHING = ("", "null", "~", "None")


def read_config(file: Path) -> dict[str, Any]:
    """Return the settings in a YAML file as texts, without those that are empty."""
    try:
        stored = parse_yaml(read_text(file), as_text=True)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as YAML: {gist(error)}.") from error
    return {key: value for key, value in stored.items() if value not in _NOTHING} if isinstance(stored, dict) else {}


def path_tails(name: str) -> list[str]:
    """Return a path and its shorter endings, to look for a file that has moved. For /a/b/c.jpg these are /a/b/c.jpg,
    a/b/c.jpg and b/c.jpg.
    """
    parts = re.sub(r"^(\.\.?/)+", "", name).strip("/").split("/")
    return [name, *("/".join(parts[start:]) for start in range(max(len(parts) - 1, 1)))]


def listed_images(file: Path) -> list[Path]:
    """Return the images that a text file lists, with a path on each line. Raise InputError if one does not exist."""
    images = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if name := line.strip().replace("\\", "/"):
            places = (top / tail for tail in path_tails(name) for top in (file.parent, Path()))
            found = next((place for place in places if place.is_file()), None)
            if found is None:
                raise InputError(f"Line {number} of {file} names {name}, which does not exist.")
            images.append(found)
    return images


def label_files(images: Sequence[Path]) -> list[Path | None]:
    """Return each image's label file, or None: in labels/ where the image is in images/, or else beside the image."""

    @functools.cache
    def texts_for(folder: Path) -> dict[str, Path]:
        parts = folder.absolute().parts
        last = max((n for n, part in enumerate(parts) if part.lower() in ("images", "jpegimages")), default=None)
        others = [] if last is None else [Path(*parts[:last], "labels", *parts[last + 1 :])]
        files = (file for place in (folder, *others) if place.is_dir() for file in children(place)[1])
        return {file.stem: file for file in files if file.suffix.lower() == ".txt"}

    return [texts_for(image.parent).get(image.stem) for image in images]


def yolo_entries(
    images: Sequence[Path], names: Mapping[int, str], manifest: Manifest, where: Path, *, has_keypoints: bool = False
) -> list[Entry]:
    """Return each image with the objects in its label file. An image without a label file has no objects."""
    files = label_files(images)
    if not any(files):
        raise InputError(f"There is no .txt file for any image of {where}, in labels/ or beside the images.")
    require_most_labelled(images, files, where)
    rows = [parse_rows(read_text(file), file, has_keypoints=has_keypoints) if file else [] for file in files]
    used = {int(row[0]) for table in rows for row in table}
    if names and (strays := used - names.keys()):
        raise InputError(f"The labels of {where} use the class {min(strays)}, and it names only {len(names)} classes.")
    if not names and manifest.class_count == _COCO_IDS[-1] + 1 and max(used, default=0) < len(_COCO_IDS):
        journal.assume("the YOLO labels number COCO's 80 classes, and the model uses COCO's own ids")
        classes = dict(enumerate(_COCO_IDS))
    else:
        classes = match_numbered_classes(used, names, manifest, where)
    has_masks = has_instance_masks(Task.of(manifest)) and all(_is_polygon(row) for table in rows for row in table)
    return [
        (image, functools.partial(_objects, own, classes, has_masks)) for image, own in zip(images, rows, strict=True)
    ]


def _numbered_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line that is not empty."""
    for number, line in enumerate(text.splitlines(), 1):
        if fields := line.split():
            yield number, fields


def _parse_row(fields: Sequence[str]) -> Array | None:
    """Return a line's class, followed by a box's centre and size or by a polygon's corners. Return None if it is bad.

    The coordinates are shares of the image, and may lie up to half an image outside it.
    """
    try:
        row = np.array(fields, np.float64)
    except ValueError:
        return None
    is_shape = row.size >= _BOX_FIELDS and row.size % 2 == 1
    has_class = 0 <= row[0] < 1e9 and row[0].is_integer()
    return row if is_shape and has_class and np.abs(row[1:] - 0.5).max() <= 1 else None


def _is_polygon(row: Array) -> bool:
    return len(row) > _BOX_FIELDS


def parse_rows(text: str, file: Path, *, has_keypoints: bool = False) -> list[Array]:
    """Return the objects in a detector's label file, each as its class and then its box or its polygon."""
    rows = {}
    for number, fields in _numbered_lines(text):
        row = _parse_row(fields[:_BOX_FIELDS] if has_keypoints else fields)
        if row is None:
            raise InputError(f"Line {number} of {file} must be a class, then centre x, y, width and height in 0–1.")
        # A repeated line is one object, as it was in training.
        rows[row.tobytes()] = row
    return list(rows.values())


def yolo_polygons(files: Sequence[Path], texts: Sequence[Path | None], names_in: Path | None) -> Annotations:
    """Return a segmenter's images with the polygons in their label files, `texts`.

    An image without a label file is all background. `names_in` is the file that names the classes, if there is one.
    """
    require_most_labelled(files, texts, files[0].parent if files else Path())
    names = read_labels(names_in) if names_in else None
    images = [
        AnnotatedImage(file, regions=_regions_in(text, names) if text and text.is_file() else [])
        for file, text in zip(files, texts, strict=True)
    ]
    if names:
        return Annotations(images, names)
    highest = max((int(name) for image in images for name, _ in image.regions), default=-1)
    return Annotations(images, [str(number) for number in range(highest + 1)])


def _regions_in(file: Path, names: Sequence[str] | None) -> list[tuple[str, Shape]]:
    """Return each polygon in a label file with its class's name, which is its number if there are no `names`."""
    regions = []
    for number, fields in _numbered_lines(read_text(file)):
        row = _parse_row(fields)
        if row is None or not _is_polygon(row) or row[0] >= (len(names) if names else _MOST_UNNAMED_CLASSES):
            classes = f" from 0 to {len(names) - 1} ({first_few(names, 3)})" if names else ""
            raise InputError(
                f"Line {number} of {file} must be a class{classes}, then x and y in 0–1 for three corners or more. A "
                "segmenter needs polygons, not boxes."
            )
        index = int(row[0])
        regions.append((names[index] if names else str(index), polygon(row[1:], whole=1)))
    return regions


def _objects(rows: Sequence[Array], classes: Mapping[int, int], has_masks: bool, geometry: Geometry) -> Objects:
    """Return a label file's rows as objects, with their boxes in the image's pixels."""
    points = [row[1:].reshape(-1, 2) * geometry.original[::-1] for row in rows]
    boxes = [[*(p[0] - p[1] / 2), *(p[0] + p[1] / 2)] if len(p) == 2 else [*p.min(0), *p.max(0)] for p in points]
    objects = Objects(np.reshape(boxes, (-1, 4)), np.array([classes[int(row[0])] for row in rows], np.int64))
    return with_masks(objects, [[p.ravel().tolist()] for p in points], geometry) if has_masks else objects


def class_names(folders: Sequence[Path]) -> dict[int, str]:
    """Return the class names by number, from the first of these folders that has a list of them."""
    for position, folder in enumerate(folder for folder in folders if folder.is_dir()):
        files = children(folder)[1]
        for file in files:
            is_list = file.suffix.lower() in (".names", ".labels") or file.name.lower() in _NAME_FILES
            if is_list and read_text(file).strip():
                return dict(enumerate(read_labels(file)))
        # Training leaves other settings there, such as hyp.yaml.
        found = {
            file: class_names_in(read_config(file), file) for file in files if file.suffix.lower() in YAML_SUFFIXES
        }
        if names := next(filter(None, found.values()), None):
            return names
        if found and not position:
            raise InputError(f"There is no list of class names under 'names' in {first_few(found)}.")
    return {}


def class_names_in(config: Mapping[str, Any], file: Path) -> dict[int, str]:
    """Return the class names by number that a data.yaml gives under 'names'."""
    names = config.get("names")
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    try:
        return {int(number): name if isinstance(name, str) else "" for number, name in pairs}
    except (ValueError, TypeError) as error:
        raise InputError(f"The class names in {file} cannot be read: {gist(error)}.") from error
