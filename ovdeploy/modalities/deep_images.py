"""Images of more than eight bits, whose files seldom say which value is white."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.modalities.orientation import upright
from ovdeploy.signature import Array

_FULL = 65535
# An image with no brighter pixel may come from a camera of 14 bits or fewer.
_DIM = 1 << 14
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_STATE_IT = "export with --pixel-range, such as 0,4095 for 12 bits"

PixelRange = tuple[float, float] | None


@dataclass(frozen=True)
class DeepImage:
    # [height, width, 1 or 3], as stored.
    values: Array
    # The largest value of the file's type; None where that means nothing, as for floats.
    white: int | None
    # Whether the values were stretched from a range that the file states.
    is_stretched: bool = False

    @classmethod
    def of_pixels(cls, pixels: Array) -> DeepImage:
        return cls(np.atleast_3d(pixels)[..., :3], _FULL if pixels.dtype.name == "uint16" else None)

    @classmethod
    def of_grey(cls, image: Image.Image) -> DeepImage:
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
        # Pillow stretches a PGM's values to 16 bits, unless they have that many. A 12-bit TIFF's stay as they are.
        is_stretched = any(tile[0].startswith("ppm") for tile in getattr(image, "tile", ()))
        is_short = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        values = np.asarray(upright(image))[..., None]
        return cls(values, 2**bits - 1 if is_short else None, is_stretched)

    @classmethod
    def of_colour(cls, image: Any, file: Any) -> DeepImage:
        """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one."""
        tiles = image.tile
        if getattr(image, "tag_v2", {}).get(_PLANAR_CONFIGURATION) == 2 or "LA;" in str(tiles):
            raise ValueError(
                "16-bit colour in separate planes, or grey with alpha, is not read; save it as plain RGB or grey"
            )
        high = np.asarray(upright(image))[..., :3].astype(np.uint16)
        with Image.open(file) as again:
            again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in tiles]
            return cls(high << 8 | np.asarray(upright(again))[..., :3], _FULL)

    def levels(self, stated: PixelRange, name: str = "The image") -> Array:
        """From 0 to 255, in float."""
        if not stated and not self.white:
            raise InputError(
                f"{name} has {self.values.dtype} pixels, which have no fixed range. Convert it to 8 or 16 bits, or "
                f"{_STATE_IT}."
            )
        black, white = stated if stated and not self.is_stretched else (0, self.white or _FULL)
        levels = (self.values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
        return np.asarray(np.nan_to_num(levels).clip(0, 255))

    def eight_bit(self, stated: PixelRange, name: str = "The image") -> Image.Image:
        pixels = np.rint(self.levels(stated, name)).astype(np.uint8)
        return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])

    def stretched(self) -> Image.Image:
        """For the eye, whatever its range."""
        low, high = float(np.nanmin(self.values)), float(np.nanmax(self.values))
        return self.eight_bit((low, high if high > low else low + 1))

    def bands(self, stated: PixelRange, channels: int) -> list[Image.Image]:
        """Float images from 0 to 255, since Pillow resizes only one such channel at a time."""
        levels = self.levels(stated)
        if levels.shape[2] > channels:
            levels = levels @ _LUMA[:, None]
        return [Image.fromarray(np.ascontiguousarray(levels[..., n])) for n in range(levels.shape[2])]

    def report_range(self, stated: PixelRange, warned: set[str]) -> None:
        """Say how the values are read, unless that is in `warned`. A Predictor may read millions of images."""
        tell: Callable[[str], None]
        if self.is_stretched:
            return
        if stated:
            if np.mean(self.values > stated[1]) <= 0.5:
                return
            tell, message = journal.warn, f"Most of an image is above --pixel-range {stated[0]:g},{stated[1]:g}."
            message += " Those pixels are read as white; check the range."
        elif self.white != _FULL:
            return
        elif self.values.max() < _DIM:
            tell, message = journal.warn, f"16-bit images are read as 0 to {_FULL}, and some are nearly black that way."
            message += f" If the camera has fewer bits, {_STATE_IT}."
        else:
            tell, message = journal.assume, f"16-bit images run from 0 to {_FULL} (set another with --pixel-range)"
        if message not in warned:
            warned.add(message)
            tell(message)


def _other_byte(args: Any) -> Any:
    if isinstance(args, tuple):
        return _other_byte(args[0]), *args[1:]
    is_big_endian = args.endswith("B") or (args.endswith("N") and sys.byteorder == "big")
    return re.sub(".$", "L" if is_big_endian else "B", args)
