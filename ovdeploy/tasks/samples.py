"""A sample with its label, and the kinds of label that are more than an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.signature import Array, Tensors

# In a mask: pixels that count for nothing, as in Pascal VOC.
UNLABELLED = 255


@dataclass(frozen=True)
class InstanceMask:
    """One object's pixels, kept only for a rectangle around them."""

    top: int
    left: int
    pixels: Array

    @classmethod
    def of(cls, whole: Array) -> InstanceMask:
        rows, columns = np.flatnonzero(whole.any(1)), np.flatnonzero(whole.any(0))
        if not rows.size:
            return cls(0, 0, np.zeros((0, 0), bool))
        return cls(int(rows[0]), int(columns[0]), whole[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] > 0)

    def within(self, top: int, left: int, height: int, width: int) -> Array:
        """The pixels of a rectangle of the image."""
        canvas, (down, right) = np.zeros((height, width), bool), (self.top - top, self.left - left)
        part = self.pixels[max(-down, 0) : max(height - down, 0), max(-right, 0) : max(width - right, 0)]
        canvas[max(down, 0) :, max(right, 0) :][: part.shape[0], : part.shape[1]] = part
        return canvas

    def overlap(self, other: InstanceMask, *, is_crowd: bool = False) -> float:
        shared = np.count_nonzero(self.pixels & other.within(self.top, self.left, *self.pixels.shape))
        union = np.count_nonzero(self.pixels) + (0 if is_crowd else np.count_nonzero(other.pixels) - shared)
        return int(shared) / (int(union) or 1)


@dataclass(frozen=True)
class Objects:
    """An image's annotated objects; boxes are (left, top, right, bottom) in its own pixels."""

    boxes: Array
    classes: Array
    crowd: Array | None = None
    masks: Sequence[InstanceMask] | None = None
    # Pascal VOC's objects that count neither when they are found nor when they are missed.
    difficult: Array | None = None

    @property
    def is_ignored(self) -> Array:
        flags = [side.astype(bool) for side in (self.crowd, self.difficult) if side is not None]
        return np.asarray(np.any([np.zeros(len(self.classes), bool), *flags], 0))


@dataclass(frozen=True)
class Sample:
    """One item as the model takes it, with a batch axis of one where the model has a batch."""

    inputs: Tensors
    target: Any = None
    # From `Encoded`; None for ready tensors.
    context: Any = None
    name: str = ""
    # What the user grouped it by, such as a patient or a video.
    group: str | None = None
