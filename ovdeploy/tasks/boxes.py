"""Detected objects and their arithmetic: overlap, non-maximum suppression, and the way back to the original image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.array_ops import NUMPY, ArrayOps, Operand
from ovdeploy.tasks.samples import InstanceMask

# The most objects that NMS keeps of one image.
MAX_OBJECTS = 300
# NMS takes so many objects at a time, which keeps its IoU matrices small.
_NMS_BLOCK = 256


@dataclass(frozen=True)
class Detections:
    """The objects that a detector found in one image.

    Attributes:
        boxes: Each one's left, top, right and bottom.
        scores: Each one's score.
        classes: Each one's class index.
        rows: Each one's place in the model's outputs.
    """

    boxes: Array
    scores: Array
    classes: Array
    rows: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array | slice) -> Detections:
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen], self.rows[chosen])

    def in_original_pixels(self, geometry: Geometry) -> Detections:
        """Return the same objects, with their boxes moved from the model's input to the original image."""
        offset = (geometry.top, geometry.left)
        boxes = to_original_pixels(NUMPY, self.boxes, offset, geometry.resized, geometry.original)
        return Detections(boxes, self.scores, self.classes, self.rows)


def to_original_pixels(
    xp: ArrayOps, boxes: Operand, offset: Sequence[Any], resized: Sequence[Any], original: Sequence[Any]
) -> Operand:
    """Convert boxes from the pixels of the model's input to those of the original image, and clip them to that image.

    `original` and `resized` are the image's height and width before and after resizing. `offset` is the top and left at
    which the model's input starts in the resized image.
    """
    start, scaled, whole = (xp.vector(x, y, x, y) for y, x in (offset, resized, original))
    return xp.minimum(xp.maximum((boxes + start) * (whole / scaled), 0), whole)


def have_area(boxes: Operand) -> Operand:
    """Return which boxes are not empty. One that lay wholly in a letterbox's padding is empty once it is clipped."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def overlaps(boxes: Array, others: Array, crowd: Array | None = None) -> Array:
    """Return a matrix of the intersection over union (IoU) of each of `boxes` with each of `others`.

    `crowd` flags those of `others` that mark a crowd of objects. For those, the intersection is divided by the box's
    own area.
    """
    left, top, right, bottom = boxes.T[:, :, None]
    left2, top2, right2, bottom2 = others.T
    shared = np.maximum(np.minimum(right, right2) - np.maximum(left, left2), 0)
    shared *= np.maximum(np.minimum(bottom, bottom2) - np.maximum(top, top2), 0)
    area = (right - left) * (bottom - top)
    union = area + (right2 - left2) * (bottom2 - top2) - shared
    return np.asarray(shared / np.maximum(union if crowd is None else np.where(crowd, area, union), 1e-12))


def suppress(found: Detections, threshold: float) -> Detections:
    """Apply NMS: drop each object whose IoU with a better kept one of its class is over `threshold`.

    `found` must be sorted best first. Return the rest in that order, and at most `MAX_OBJECTS` of them.
    """
    kept = found[:0]
    for start in range(0, len(found), _NMS_BLOCK):
        block = found[start : start + _NMS_BLOCK]
        if len(kept):
            block = block[_covers(kept, block, threshold).sum(0) == 0]
        covers = _covers(block, block, threshold)
        is_kept = np.ones(len(block), bool)
        for row in np.flatnonzero(covers.sum(1) > 1).tolist():
            if is_kept[row]:
                is_kept[row + 1 :] &= ~covers[row, row + 1 :]
        kept = _joined(kept, block[is_kept]) if len(kept) else block[is_kept]
        if len(kept) >= MAX_OBJECTS:
            return kept[:MAX_OBJECTS]
    return kept


def _covers(better: Detections, worse: Detections, threshold: float) -> Array:
    """Return a matrix of whether each of `better` overlaps each of `worse` enough to suppress it."""
    covers: Array = (overlaps(better.boxes, worse.boxes) > threshold) & (better.classes[:, None] == worse.classes)
    # A box of no area covers itself too, so that a count over one means another box.
    if better is worse:
        np.fill_diagonal(covers, True)
    return covers


def _joined(first: Detections, second: Detections) -> Detections:
    return Detections(*map(np.concatenate, zip(vars(first).values(), vars(second).values(), strict=True)))


def instance_mask(probabilities: Array, geometry: Geometry) -> InstanceMask:
    """Return one object's pixels in the original image, from its probability at each pixel of the input."""
    is_inside = probabilities > 0.5
    rows, columns = np.flatnonzero(is_inside.any(1)), np.flatnonzero(is_inside.any(0))
    spans = []
    extents = []
    for axis, (lines, offset) in enumerate(((rows, geometry.top), (columns, geometry.left))):
        whole = geometry.original[axis]
        cell = geometry.size[axis] / probabilities.shape[axis]
        scale = whole / geometry.resized[axis]
        first, last = (lines[0] - 1, lines[-1] + 2) if lines.size else (0, 0)
        span = (
            max(math.floor((first * cell + offset) * scale), 0),
            min(math.ceil((last * cell + offset) * scale), whole),
        )
        if span[0] >= span[1]:
            return InstanceMask(0, 0, np.zeros((0, 0), bool))
        spans.append(span)
        extents.append([(edge / scale - offset) / cell for edge in span])
    (top, bottom), (left, right) = spans
    ys, xs = extents
    part = Image.fromarray(probabilities.astype(np.float32)).transform(
        (right - left, bottom - top), Image.Transform.EXTENT, (xs[0], ys[0], xs[1], ys[1]), Image.Resampling.BILINEAR
    )
    return InstanceMask(top, left, np.asarray(part) > 0.5)
