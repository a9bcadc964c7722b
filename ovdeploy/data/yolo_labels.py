"""YOLO's annotations: a text file for each image, and a data.yaml that names the classes and the splits."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.annotations import require_most_labelled, with_masks
from ovdeploy.data.file_datasets import Entry
from ovdeploy.data.folders import check_split, children, choose_split, images_below, split_of
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.labels import match_numbered_classes
from ovdeploy.data.text_files import read_text
from ovdeploy.data.yaml_text import parse_yaml
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Objects

YAML_SUFFIXES = (".yaml", ".yml")
# COCO numbers its 80 classes from 1 to 90, with gaps; YOLO numbers the same classes from 0 to 79.
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_NAME_FILES = ("classes.txt", "labels.txt")
_NOTHING = ("", "null", "~", "None")


def read_config(file: Path) -> dict[str, Any]:
    try:
        stored = parse_yaml(read_text(file), as_text=True)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} cannot be read as YAML: {gist(error)}.") from error
    return {key: value for key, value in stored.items() if value not in _NOTHING} if isinstance(stored, dict) else {}


def config_entries(
    file: Path, manifest: Manifest, splits: Sequence[str], *, required: bool, labelled: bool = True
) -> list[Entry] | None:
    if (images := config_images(file, splits, required=required)) is None:
        return None
    if not labelled:
        return [(image, None) for image in images]
    config = read_config(file)
    return yolo_entries(images, _names_in(config, file), manifest, file, has_keypoints="kpt_shape" in config)


def config_images(file: Path, splits: Sequence[str], *, required: bool) -> list[Path] | None:
    """The split that a data.yaml names. None if that is not there, and not `required`."""
    config = read_config(file)
    split = choose_split((key for key in config if str(key).lower() == split_of(str(key))), splits)
    written = config[split] if split else []
    places = [_find(str(one), file, config) for one in (written if isinstance(written, list) else [written])]
    if not split or None in places or not places:
        if not required:
            return None
        problem = f"its '{split}' is {written}, which is not there" if split else "it names no 'val', 'test' or 'train'"
        raise InputError(f"The images of {file} cannot be found: {problem}. Paths start at its 'path', or beside it.")
    check_split(split, splits, file)
    journal.note(f"Using the split '{split}' of {file}")
    images = [image for at in places if at for image in (images_below(at) if at.is_dir() else listed_images(at))]
    if not images:
        raise InputError(f"The split '{split}' of {file} holds no images.")
    return images


def _find(written: str, file: Path, config: Mapping[str, Any]) -> Path | None:
    """'path' often names a folder on another machine, and Roboflow's splits begin with a ../ that leads nowhere."""
    name, root = (text.replace("\\", "/") for text in (written, str(config.get("path", ""))))
    roots = (file.parent / root, file.parent, file.parent / Path(root).name, Path(root))
    return next((top / tail for tail in _tails(name) for top in roots if (top / tail).exists()), None)


def _tails(name: str) -> list[str]:
    """The path, and then what is left of it without its leading folders; never less than a folder and a name."""
    parts = re.sub(r"^(\.\.?/)+", "", name).strip("/").split("/")
    return [name, *("/".join(parts[start:]) for start in range(max(len(parts) - 1, 1)))]


def listed_images(file: Path) -> list[Path]:
    """From a text file with a path on each line."""
    images = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if name := line.strip().replace("\\", "/"):
            places = (top / tail for tail in _tails(name) for top in (file.parent, Path()))
            if (found := next((place for place in places if place.is_file()), None)) is None:
                raise InputError(f"Line {number} of {file} names {name}, which does not exist.")
            images.append(found)
    return images


def label_files(images: Sequence[Path]) -> list[Path | None]:
    """In labels/ where the image is in images/, or else beside the image."""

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
    """An image without a label file has no objects."""
    if not any(files := label_files(images)):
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
    has_masks = Task.of(manifest).has_instance_masks and all(len(row) > 5 for table in rows for row in table)
    return [
        (image, functools.partial(_objects, own, classes, has_masks)) for image, own in zip(images, rows, strict=True)
    ]


def parse_rows(text: str, file: Path, *, has_keypoints: bool = False) -> list[Array]:
    """A class, and then a centre and a size or a polygon's points, as shares of the image."""
    rows = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            values = np.array(line.split()[: 5 if has_keypoints else None], np.float64)
        except ValueError:
            values = np.array([np.nan])
        if not values.size:
            continue
        is_shape = values.size == 5 or (values.size > 6 and values.size % 2 == 1)
        if not (is_shape and 0 <= values[0] < 1e9 and values[0].is_integer() and np.abs(values[1:] - 0.5).max() <= 1):
            raise InputError(f"Line {number} of {file} must be a class, then centre x, y, width and height in 0–1.")
        # A repeated line is one object, as it was in training.
        rows[values.tobytes()] = values
    return list(rows.values())


def _objects(rows: Sequence[Array], classes: Mapping[int, int], has_masks: bool, geometry: Geometry) -> Objects:
    points = [row[1:].reshape(-1, 2) * geometry.original[::-1] for row in rows]
    boxes = [[*(p[0] - p[1] / 2), *(p[0] + p[1] / 2)] if len(p) == 2 else [*p.min(0), *p.max(0)] for p in points]
    objects = Objects(np.reshape(boxes, (-1, 4)), np.array([classes[int(row[0])] for row in rows], np.int64))
    return with_masks(objects, [[p.ravel().tolist()] for p in points], geometry) if has_masks else objects


def class_names(folders: Sequence[Path]) -> dict[int, str]:
    """From the first of these folders that has a list of them."""
    for position, folder in enumerate(folder for folder in folders if folder.is_dir()):
        files = children(folder)[1]
        for file in files:
            if (file.suffix.lower() in (".names", ".labels") or file.name.lower() in _NAME_FILES) and read_text(
                file
            ).strip():
                return dict(enumerate(read_labels(file)))
        # Training leaves other settings there, such as hyp.yaml.
        found = {file: _names_in(read_config(file), file) for file in files if file.suffix.lower() in YAML_SUFFIXES}
        for names in filter(None, found.values()):
            return names
        if found and not position:
            raise InputError(f"There is no list of class names under 'names' in {first_few(found)}.")
    return {}


def _names_in(config: Mapping[str, Any], file: Path) -> dict[int, str]:
    names = config.get("names")
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    try:
        return {int(number): name if isinstance(name, str) else "" for number, name in pairs}
    except (ValueError, TypeError) as error:
        raise InputError(f"The class names in {file} cannot be read: {gist(error)}.") from error
