"""Images with boxes, in COCO's JSON or YOLO's label files."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.folders import Entry, children, files_below, images_below, locate
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.labels import indices_by_name
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.samples import Objects

# COCO numbers its 80 classes from 1 to 90, with gaps; YOLO numbers the same classes from 0 to 79.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def coco_entries(path: Path, manifest: Manifest) -> list[Entry]:
    try:
        stored = json.loads(read_text(path))
        names = {_id(category["id"]): str(category.get("name", "")) for category in stored.get("categories", ())}
        annotations, images = stored["annotations"], stored["images"]
        by_image = _by_image(annotations, images, path)
        used = {_id(annotation["category_id"]) for annotation in annotations}
        classes = _classes({number: names.get(number, "") for number in used}, manifest, path)
        folder = _image_folder(path, images[0]["file_name"])
        return [(locate(i["file_name"], folder), _coco_objects(by_image[_id(i["id"])], classes)) for i in images]
    except InputError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise InputError(f"{path} is not COCO annotations with images and boxes: {problem}.") from error


def _id(value: Any) -> Any:
    """Converters write 7 as "7" in one place and not in another."""
    return int(value) if isinstance(value, str) and re.fullmatch("0|[1-9][0-9]*", value) else value


def _by_image(annotations: list[Any], images: list[Any], path: Path) -> dict[Any, list[Any]]:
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
    """COCO itself keeps annotations/instances_val2017.json beside val2017/."""
    split, above = path.stem.rpartition("_")[2], path.parent / ".."
    places = (path.parent, path.parent / split, above / split, above / "images" / split, above)
    return next((folder for folder in places if locate(first_image, folder).is_file()), path.parent)


def _coco_objects(annotations: list[Any], classes: Mapping[int, int]) -> Objects:
    boxes = np.array([_coco_box(annotation) for annotation in annotations], np.float64).reshape(len(annotations), 4)
    return Objects(
        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
        np.array([classes[_id(annotation["category_id"])] for annotation in annotations], np.int64),
        np.array([bool(_id(annotation.get("iscrowd"))) for annotation in annotations], bool),
    )


def _coco_box(annotation: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        box = [float(value) for value in annotation["bbox"]]
        if len(box) == 4 and all(map(math.isfinite, box)):
            return box
    raise ValueError(f"a bbox of image {annotation['image_id']} is {annotation['bbox']}, not four numbers")


def _classes(names: Mapping[int, str], manifest: Manifest, where: Path) -> dict[int, int]:
    """The model's class for each number in the data: by name where both have names."""
    by_name = indices_by_name(names.values(), manifest)
    if all(name in by_name for name in names.values()):
        return {number: by_name[name] for number, name in names.items()}
    count = manifest.class_count
    contradicted = any(by_name.get(name, number) != number for number, name in names.items())
    if contradicted or (count and max(names) >= count):
        unknown = first_few(name or number for number, name in names.items() if name not in by_name)
        raise InputError(f"The classes {unknown} in {where} match no label of the model. Export it with --labels.")
    journal.assume("the class numbers in the annotations are the model's own")
    return {number: number for number in names}


def yolo_entries(images: Path, labels: Path, root: Path, manifest: Manifest) -> list[Entry]:
    """An image without a label file has no objects."""
    texts = [file for file in files_below(labels) if file.suffix.lower() == ".txt"] if labels.is_dir() else []
    by_stem = {_stem(file, labels): file for file in texts}
    files = [(image, by_stem.get(_stem(image, images))) for image in images_below(images)]
    if not any(file for _, file in files):
        raise InputError(f"{labels} holds no .txt file for any image in {images}.")
    rows = [_yolo_rows(file) if file else np.empty((0, 5)) for _, file in files]
    used = {int(number) for table in rows for number in table[:, 0]}
    names = _yolo_names([root, labels])
    if not names and manifest.class_count == _COCO_IDS[-1] + 1 and max(used, default=0) < len(_COCO_IDS):
        journal.assume("the YOLO labels number COCO's 80 classes, and the model uses COCO's own ids")
        classes = dict(enumerate(_COCO_IDS))
    else:
        classes = _classes({number: names.get(number, "") for number in used}, manifest, labels)
    return [(image, functools.partial(_yolo_objects, t, classes)) for (image, _), t in zip(files, rows, strict=True)]


def _stem(file: Path, folder: Path) -> Path:
    """What an image and its annotation have in common."""
    return file.relative_to(folder).with_suffix("")


def _yolo_rows(file: Path) -> Array:
    """Class, centre and size, as shares of the image. A polygon gives its bounding box."""
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        try:
            values = np.array(line.split(), np.float64)
        except ValueError:
            values = np.array([np.nan])
        if not values.size:
            continue
        is_shape = values.size == 5 or (values.size > 6 and values.size % 2 == 1)
        if not (is_shape and values[0] >= 0 and values[0].is_integer() and np.abs(values[1:] - 0.5).max() <= 1):
            raise InputError(f"Line {number} of {file} must be a class, then centre x, y, width and height in 0–1.")
        points = values[1:].reshape(-1, 2)
        box = values[1:] if values.size == 5 else [*(points.min(0) + points.max(0)) / 2, *np.ptp(points, axis=0)]
        rows.append([values[0], *box])
    return np.array(rows).reshape(-1, 5)


def _yolo_objects(rows: Array, classes: Mapping[int, int], geometry: Geometry) -> Objects:
    centres, sizes = rows[:, 1:3], rows[:, 3:5]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(geometry.original[::-1], 2)
    return Objects(boxes, np.array([classes[int(number)] for number in rows[:, 0]], np.int64))


def _yolo_names(folders: list[Path]) -> dict[int, str]:
    for folder in folders:
        files = children(folder)[1]
        for file in files:
            if (file.suffix.lower() == ".names" or file.name.lower() == "classes.txt") and read_text(file).strip():
                return dict(enumerate(read_labels(file)))
        # Training leaves other settings there, such as hyp.yaml.
        found = {file: _yaml_names(file) for file in files if file.suffix.lower() in (".yaml", ".yml")}
        for names in filter(None, found.values()):
            return names
        if found:
            raise InputError(f"There is no list of class names under 'names' in {first_few(found)}.")
    return {}


def _yaml_names(file: Path) -> dict[int, str]:
    from ovdeploy.data.yaml_text import parse_yaml

    text = read_text(file)
    try:
        stored = parse_yaml(text, as_text=True)
        names = stored.get("names") if isinstance(stored, dict) else None
        pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
        return {int(number): name if isinstance(name, str) else "" for number, name in pairs}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The class names in {file} cannot be read: {gist(error)}.") from error
