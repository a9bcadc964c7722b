"""Masks that are stored as outlines or run lengths, as in COCO's and YOLO's files, and drawing them."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.data.annotations import require_most_labelled
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.file_datasets import file_dataset
from ovdeploy.data.folders import locate_all
from ovdeploy.data.label_files import read_labels
from ovdeploy.data.labels import match_pixel_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.modalities.base import Encoder
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.segmentation import UNSEEN, placed_mask

Size = tuple[int, int]
# From the image's height and width to the pixels inside.
Shape = Callable[[Size], Array]


@dataclass(frozen=True)
class AnnotatedImage:
    # As the file writes it, or a path where that is known.
    name: str | Path
    # Its height and width, where the shapes are in pixels.
    size: Size | None = None
    # Each with its class. A later one covers an earlier one.
    regions: list[tuple[str, Shape]] = field(default_factory=list)
    # The classes of the image as a whole.
    tags: list[str] = field(default_factory=list)
    # Areas that hold an object whose outline is not known. Their pixels are ignored, unless a region covers them.
    unknown: list[Shape] = field(default_factory=list)


@dataclass(frozen=True)
class Annotations:
    images: list[AnnotatedImage]
    # In the tool's order, where the file lists them.
    classes: Sequence[str] = ()


@contextlib.contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise InputError(f"{path} cannot be read as {what}: {problem}. Export it again.") from error


def open_regions(found: Annotations, path: Path, encoder: Encoder, options: DataOptions, *, labelled: bool) -> Indexed:
    if not found.images:
        raise InputError(f"{path} lists no images with annotations. Label some, and export them again.")
    names = [image.name for image in found.images]
    files = [name for name in names if isinstance(name, Path)] or locate_all(list(map(str, names)), path)
    if not labelled:
        return file_dataset([(file, None) for file in files], encoder, options)
    used = {name for image in found.images for name, _ in image.regions}
    if not used:
        raise InputError(f"{path} holds no polygons or masks, which a segmenter needs. Export those from the tool.")
    match = match_pixel_classes([*dict.fromkeys([*found.classes, *sorted(used)])], encoder.manifest, str(path), used)
    masks = [functools.partial(_drawn, image, match.indices, path) for image in found.images]
    dataset = file_dataset(list(zip(files, masks, strict=True)), encoder, options)
    dataset.class_names = match.learned_names
    return dataset


def _drawn(image: AnnotatedImage, classes: Mapping[str, int], path: Path, geometry: Geometry) -> Array:
    if image.size and image.size != geometry.original:
        raise InputError(
            f"{path} annotates {image.name} at {image.size[1]}×{image.size[0]}, and the image is "
            f"{geometry.original[1]}×{geometry.original[0]}. Use the images that were annotated."
        )
    mask = np.full(geometry.original, classes.get("", UNSEEN), np.int32)
    with reading(path, f"the mask of {image.name}"):
        for shape in image.unknown:
            mask[shape(geometry.original)] = UNSEEN
        for name, shape in image.regions:
            mask[shape(geometry.original)] = classes.get(name, UNSEEN)
    return placed_mask(mask, geometry)


def polygon(points: Any, *, whole: float | None = None) -> Shape:
    """`points` are x and y in turn: in pixels, or on a scale where `whole` is the image's width and height."""
    corners = np.array(points, np.float64).reshape(-1, 2)
    if not (np.abs(corners) < 1e9).all():
        raise ValueError("a polygon has a corner that is no finite number")
    return lambda size: _inside(corners * size[::-1] / whole if whole else corners, size)


def _inside(corners: Array, size: Size) -> Array:
    """The pixels whose centres are inside. Pillow would add the outline, and make each shape a pixel too large."""
    start, end = corners, np.roll(corners, 1, axis=0)
    centres = np.arange(size[0]) + 0.5
    edges, rows = np.nonzero((start[:, 1:] <= centres) != (end[:, 1:] <= centres))
    start, step = start[edges], (end - start)[edges]
    crossings = start[:, 0] + (centres[rows] - start[:, 1]) * step[:, 0] / step[:, 1]
    flips = np.zeros((size[0], size[1] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(crossings - 0.5).clip(0, size[1]).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def from_runs(runs: Sequence[int], count: int) -> Array:
    """`count` pixels, from the lengths of the runs outside and inside in turn."""
    if min(runs, default=0) < 0 or sum(runs) != count:
        raise ValueError(f"its run lengths do not add up to {count} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def read_json(path: Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(read_text(path))


def coco_regions(stored: Any, path: Path) -> Annotations:
    with reading(path, "COCO annotations with polygons or masks"):
        categories = sorted(stored["categories"], key=lambda category: int(category["id"]))
        names = {str(category["id"]): str(category["name"] or category["id"]).strip() for category in categories}
        images = {
            str(image["id"]): AnnotatedImage(
                str(image["file_name"]), (int(image["height"]), int(image["width"])) if image.get("height") else None
            )
            for image in stored["images"]
        }
        if len(images) < len(stored["images"]):
            raise ValueError("several images have the same id")
        outlined = [one for one in stored["annotations"] if one.get("segmentation")]
        for one in outlined:
            if str(one["image_id"]) not in images or str(one["category_id"]) not in names:
                raise ValueError(
                    f"an annotation's image, {one['image_id']}, or class, {one['category_id']}, is not listed"
                )
            name, outline = names[str(one["category_id"])], one["segmentation"]
            shapes = [functools.partial(_coco_runs, outline)] if isinstance(outline, dict) else map(polygon, outline)
            images[str(one["image_id"])].regions.extend((name, shape) for shape in shapes)
        boxed = [one for one in stored["annotations"] if not one.get("segmentation") and one.get("bbox")]
        for one in (one for one in boxed if str(one["image_id"]) in images):
            left, top, width, height = map(float, one["bbox"])
            right, bottom = left + width, top + height
            images[str(one["image_id"])].unknown.append(polygon([left, top, right, top, right, bottom, left, bottom]))
        if outlined and boxed:
            journal.warn(f"Ignoring the pixels of {len(boxed)} object(s) in {path.name} with a box but no outline.")
        # Roboflow lists the project's name as the parent of the classes.
        unused = names.keys() - {str(one["category_id"]) for one in outlined}
        parents = {one.get("supercategory") for one in categories if one.get("supercategory") != one["name"]}
        is_parent = {
            str(one["id"]) for one in categories if one["name"] in parents or one.get("supercategory") == "none"
        }
        dropped = unused & is_parent & {"0"}
        return Annotations(list(images.values()), [name for number, name in names.items() if number not in dropped])


def _coco_runs(stored: Mapping[str, Any], size: Size) -> Array:
    """COCO counts down the columns."""
    if tuple(stored["size"]) != size:
        raise ValueError(f"a mask's height and width are {stored['size']}, and the image's are {list(size)}")
    runs = _unpacked(stored["counts"]) if isinstance(stored["counts"], str) else stored["counts"]
    return from_runs(runs, size[0] * size[1]).reshape(size[::-1]).T


def _unpacked(text: str) -> list[int]:
    """A character holds five bits of a signed number, and a sixth if more follow. Later runs are differences."""
    runs, digits = list[int](), list[int]()
    for code in (ord(character) - ord("0") for character in text):
        digits.append(code % 32)
        if code < 32:
            number = sum(digit * 32**place for place, digit in enumerate(digits))
            number -= 32 ** len(digits) if digits[-1] >= 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            digits = []
    return runs


def yolo_polygons(files: Sequence[Path], texts: Sequence[Path | None], names_in: Path | None) -> Annotations:
    """`texts` has each image's label file. An image without one is all background."""
    require_most_labelled(files, texts, files[0].parent if files else Path())
    names, found = read_labels(names_in) if names_in else None, []
    for file, text in zip(files, texts, strict=True):
        image = AnnotatedImage(file)
        for number, line in enumerate(read_text(text).splitlines() if text and text.is_file() else (), 1):
            if region := _yolo_line(line, names, f"Line {number} of {text}"):
                image.regions.append(region)
        found.append(image)
    highest = max((int(name) for image in found for name, _ in image.regions if not names), default=-1)
    return Annotations(found, names or [str(number) for number in range(highest + 1)])


def _yolo_line(line: str, names: Sequence[str] | None, where: str) -> tuple[str, Shape] | None:
    if not line.strip():
        return None
    with contextlib.suppress(ValueError):
        index, *points = map(float, line.split())
        if len(points) >= 6 and all(-0.5 <= value <= 1.5 for value in points) and index in range(10_000):
            shape = polygon(points, whole=1)
            if not names or index < len(names):
                return names[int(index)] if names else str(int(index)), shape
    classes = f" from 0 to {len(names) - 1} ({first_few(names, 3)})" if names else ""
    raise InputError(
        f"{where} must be a class{classes}, then x and y in 0–1 for three corners or more. A segmenter needs "
        "polygons, not boxes."
    )
