"""Reads the XML that CVAT calls "CVAT for images": tags for a classifier, and shapes for a segmenter."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.formats.base import Evidence, MaskReader, Source
from ovdeploy.data.formats.regions import AnnotatedImage, Annotations, Shape, Size, from_runs, open_regions, polygon
from ovdeploy.data.split_names import check_split, choose_split
from ovdeploy.data.table_text import Table
from ovdeploy.data.text_files import read_text, reading
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array


def read(path: Path, splits: Sequence[str] = ()) -> Annotations:
    """Return the images in CVAT's XML with their shapes and tags. Of a project's subsets, the preferred one is kept."""
    with reading(path, "CVAT's XML"):
        root = ElementTree.fromstring(read_text(path))
        if root.tag != "annotations" or root.find("image") is None:
            raise InputError(f"{path} is not CVAT's XML with images. In CVAT, export as 'CVAT for images'.")
        labels = root.iterfind("meta//labels/label")
        classes = [label.findtext("name", "") for label in labels if label.findtext("type") != "tag"]
        images = root.findall("image")
        subsets = {image.get("subset", "") for image in images}
        if len(subsets) > 1 and (subset := choose_split(subsets, splits)):
            check_split(subset, splits, path)
            journal.note(f"Using the subset '{subset}' of {path}")
            images = [image for image in images if image.get("subset") == subset]
        return Annotations(list(map(_image, images)), classes)


def table(path: Path, splits: Sequence[str] = (), *, is_multi_label: bool) -> Table:
    """Return CVAT's XML as a table of each image and its tags. Rows are numbered as if each image were a line."""
    images = read(path, splits).images
    is_multi_label = is_multi_label or any(len(image.tags) > 1 for image in images)
    untagged = [image.name for image in images if not image.tags]
    if not is_multi_label and 0 < len(untagged) < len(images):
        journal.warn(f"Left out {len(untagged)} image(s) without a tag in {path.name}: {first_few(untagged, 3)}.")
    rows = [
        (number, [str(image.name), json.dumps(image.tags) if is_multi_label else "".join(image.tags)])
        for number, image in enumerate(images, 1)
        if image.tags or is_multi_label or len(untagged) == len(images)
    ]
    return Table([(0, ["image", "label"]), *rows], has_header=True)


def _image(element: ElementTree.Element) -> AnnotatedImage:
    shapes = sorted((part for part in element if part.tag in _SHAPES), key=lambda part: int(part.get("z_order", 0)))
    return AnnotatedImage(
        "/".join(filter(None, (element.get("subset"), element.attrib["name"]))),
        (int(element.attrib["height"]), int(element.attrib["width"])) if element.get("height") else None,
        [(part.attrib["label"], _SHAPES[part.tag](part.attrib)) for part in shapes],
        list(dict.fromkeys(tag.attrib["label"] for tag in element.iterfind("tag"))),
    )


def _turned(offsets: Array, centre: tuple[float, float], shape: Mapping[str, str]) -> Shape:
    """Return the polygon whose corners lie at `offsets` from `centre`, turned by the shape's rotation."""
    angle = math.radians(float(shape.get("rotation", 0)))
    return polygon(
        offsets @ np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]) + centre
    )


def _box(shape: Mapping[str, str]) -> Shape:
    left, top, right, bottom = (float(shape[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * ((right - left) / 2, (bottom - top) / 2)
    return _turned(corners, ((left + right) / 2, (top + bottom) / 2), shape)


def _ellipse(shape: Mapping[str, str]) -> Shape:
    angles = np.radians(np.arange(360))
    outline = np.stack([np.cos(angles) * float(shape["rx"]), np.sin(angles) * float(shape["ry"])], 1)
    return _turned(outline, (float(shape["cx"]), float(shape["cy"])), shape)


def _brushed(shape: Mapping[str, str], size: Size) -> Array:
    """Return the pixels of a brush mask, whose run lengths go along the rows of its own box."""
    left, top, width, height = (int(float(shape[name])) for name in ("left", "top", "width", "height"))
    if not (0 <= left <= left + width <= size[1] and 0 <= top <= top + height <= size[0]):
        raise ValueError("a mask lies outside the image")
    inside = np.zeros(size, bool)
    runs = [int(run) for run in shape["rle"].split(",")]
    inside[top : top + height, left : left + width] = from_runs(runs, width * height).reshape(height, width)
    return inside


_SHAPES: dict[str, Callable[[Mapping[str, str]], Shape]] = {
    "polygon": lambda shape: polygon(re.split("[;,]", shape["points"])),
    "mask": lambda shape: functools.partial(_brushed, shape),
    "box": _box,
    "ellipse": _ellipse,
}


class CvatMaskReader(MaskReader[Encoder]):
    """Reads the shapes in CVAT's XML as a segmenter's masks. For other models, the reader of tables takes its tags."""

    name = "CVAT's shapes"
    evidence = Evidence.ANNOTATIONS

    def detect(self, source: Source) -> Encoder | None:
        return source.mask_encoder if source.suffix == ".xml" else None

    def read(self, found: Encoder, source: Source) -> Dataset:
        annotations = read(source.path, source.splits)
        return open_regions(annotations, source.path, found, source.options, labelled=source.labelled)
