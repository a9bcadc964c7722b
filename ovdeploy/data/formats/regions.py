"""Draws masks that are stored as outlines or run lengths, as the labelling tools and YOLO store them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.file_datasets import file_dataset
from ovdeploy.data.labels import match_pixel_classes
from ovdeploy.data.listed_files import locate_all
from ovdeploy.data.options import DataOptions
from ovdeploy.data.text_files import reading
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.mask_labels import UNSEEN, placed_mask

Size = tuple[int, int]
# From the image's height and width to the pixels inside.
Shape = Callable[[Size], Array]


@dataclass(frozen=True)
class AnnotatedImage:
    """An image that a labelling tool lists, with the regions that were drawn on it and its tags."""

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
    """The images in a labelling tool's export, and the names of its classes."""

    images: list[AnnotatedImage]
    # In the tool's order, where the file lists them.
    classes: Sequence[str] = ()


def open_regions(found: Annotations, path: Path, encoder: Encoder, options: DataOptions, *, labelled: bool) -> Indexed:
    """Return a dataset of the annotated images, each with a mask that is drawn from its regions as it is read."""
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
    """Draw an image's regions as a mask of class indices, cropped as the image is."""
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
    """Return a polygon as a function from an image's size to the pixels inside.

    `points` are x and y in turn: in pixels, or on a scale where `whole` is the image's width and height.
    """
    corners = np.array(points, np.float64).reshape(-1, 2)
    if not (np.abs(corners) < 1e9).all():
        raise ValueError("a polygon has a corner that is no finite number")
    return lambda size: _inside(corners * size[::-1] / whole if whole else corners, size)


def _inside(corners: Array, size: Size) -> Array:
    """Return which pixels have their centres inside a polygon. Pillow would add the outline, a pixel too much."""
    start = corners
    end = np.roll(corners, 1, axis=0)
    centres = np.arange(size[0]) + 0.5
    edges, rows = np.nonzero((start[:, 1:] <= centres) != (end[:, 1:] <= centres))
    step = (end - start)[edges]
    start = start[edges]
    crossings = start[:, 0] + (centres[rows] - start[:, 1]) * step[:, 0] / step[:, 1]
    flips = np.zeros((size[0], size[1] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(crossings - 0.5).clip(0, size[1]).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def from_runs(runs: Sequence[int], count: int) -> Array:
    """Decode run lengths into a flat boolean mask of `count` pixels. The runs are false and true in turn, starting with
    false. Raise ValueError if they do not add up to `count`.
    """
    if min(runs, default=0) < 0 or sum(runs) != count:
        raise ValueError(f"its run lengths do not add up to {count} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
