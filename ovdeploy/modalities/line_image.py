"""Encodes an image of one line of text at a fixed height, with its aspect ratio kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Encoded, ItemEncoder
from ovdeploy.modalities.image import Geometry, ImagePreprocessing
from ovdeploy.signature import Array

# No line is more times as wide as it is high. A model's memory grows with the width, and attention's with its square.
MOST_ASPECT = 200
# OpenCV's weights are whole numbers out of this.
_WEIGHT_UNIT = 2048


@dataclass(frozen=True)
class LinePreprocessing(ImagePreprocessing):
    """The modality of a model that reads a line of text.

    The image is resized to `height`. A narrow one is then padded on its right to `least_width`, with the colour that
    normalises to zero. That depends on the line alone, and never on the others in its batch.
    """

    kind: str = "line image"
    height: int = 48
    least_width: int = 1
    # The model takes no other width than `least_width`, so a longer line is squeezed into that.
    is_fixed: bool = False
    # Without it, resizing is OpenCV's bilinear, which reads only the two nearest pixels even when it shrinks.
    antialias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resize or self.crop:
            raise InputError("A line of text is resized to the model's height, and to no other size.")

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.height, self.least_width) if self.is_fixed else None

    @property
    def padding(self) -> int:
        return min(max(round(255 * float(np.mean(self.mean))), 0), 255)

    def _size_steps(self) -> list[str]:
        steps = [f"height to {self.height} ({self.interpolation if self.antialias else 'bilinear, as in OpenCV'})"]
        if self.is_fixed:
            steps.append(f"padded or squeezed to a width of {self.least_width}")
        elif self.least_width > self.height:
            steps.append(f"padded to a width of at least {self.least_width}")
        return steps

    def encode(self, item: Any, encoder: ItemEncoder, *, bgr: bool = False, **options: Any) -> Encoded:
        encoded = super().encode(item, encoder, bgr=bgr, **options)
        if not self.embedded:
            # No grey level of 8 bits normalises to exactly zero.
            (tensor,) = encoded.inputs.values()
            width_axis = -2 if self.layout == "NHWC" else -1
            np.moveaxis(tensor, width_axis, 0)[encoded.context.resized[1] :] = 0
        return encoded

    def geometry(self, height: int, width: int) -> Geometry:
        if width > MOST_ASPECT * height:
            raise InputError(
                f"A {width}×{height} image is over {MOST_ASPECT} times as wide as it is high. Cut it into parts."
            )
        # PaddleOCR rounds the line's width up, and the input's down.
        scaled = self.height * width
        canvas = self.least_width if self.is_fixed else max(scaled // height, self.least_width)
        resized = self.height, min(-(-scaled // height), canvas)
        if self.stride:
            canvas += -canvas % self.stride[1]
        return Geometry(original=(height, width), resized=resized, top=0, left=0, size=(self.height, canvas))

    def placed(self, band: Image.Image, geometry: Geometry) -> Image.Image:
        # An image of more than 8 bits comes as planes of floats.
        if not self.antialias and band.mode != "F":
            band = Image.fromarray(opencv_bilinear(np.asarray(band), geometry.resized))
        return super().placed(band, geometry)


def opencv_bilinear(pixels: Array, size: tuple[int, int]) -> Array:
    """Resize 8-bit pixels to a height and a width as `cv2.resize` does, with its integer arithmetic."""
    planes = np.atleast_3d(pixels)
    above, below, share_below = _neighbours(planes.shape[0], size[0])
    left, right, share_right = _neighbours(planes.shape[1], size[1])

    def across(rows: Array) -> Array:
        weights = share_right[:, None]
        return np.asarray((rows.take(left, 1) * (_WEIGHT_UNIT - weights) + rows.take(right, 1) * weights) >> 4)

    weights = share_below[:, None, None]
    upper = (across(planes[above]) * (_WEIGHT_UNIT - weights)) >> 16
    lower = (across(planes[below]) * weights) >> 16
    resized: Array = ((upper + lower + 2) >> 2).astype(np.uint8)
    return resized if pixels.ndim == 3 else resized[..., 0]


def _neighbours(old: int, new: int) -> tuple[Array, Array, Array]:
    """Return, for each new pixel along an axis, the old ones before and after it, and the weight of the latter."""
    places = ((np.arange(new) + 0.5) * (old / new) - 0.5).astype(np.float32)
    before = np.floor(places)
    weights = np.rint((places - before) * _WEIGHT_UNIT).astype(np.int32)
    first = before.astype(np.intp)
    return first.clip(0, old - 1), (first + 1).clip(0, old - 1), weights
