"""Reads images of more than eight bits, whose files seldom say which value is white."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.modalities.orientation import upright
from ovdeploy.modalities.transparency import levels_on_page
from ovdeploy.signature import Array

_FULL = 65535
# An image with no brighter pixel may come from a camera of 14 bits or fewer.
_DIM = 1 << 14
# An 8-bit image that is saved with 16 has its values multiplied by this.
_EIGHT_BIT_STEP = 257
# The whites of cameras of 10 to 15 bits.
_CAMERA_WHITES = {2**bits - 1 for bits in range(10, 16)}
# The share of an image that may be marks or text above the camera's white.
_MOST_MARKS = 0.1
# The numbers of two TIFF tags.
_BITS_PER_SAMPLE = 258
_PLANAR_CONFIGURATION = 284
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_STATE_IT = "export with --pixel-range, such as 0,4095 for 12 bits"

PixelRange = tuple[float, float] | None


@dataclass(frozen=True)
class DeepImage:
    """An image of more than eight bits, with its values as they are stored."""

    # [height, width, 1 or 3], as stored.
    values: Array
    # The largest value of the file's type; None where that means nothing, as for floats.
    white: int | None
    # Whether the values were stretched from a range that the file states.
    is_stretched: bool = False
    # [height, width], where the image may have transparent parts.
    alpha: Array | None = None

    @classmethod
    def of_pixels(cls, pixels: Array) -> DeepImage:
        pixels = np.atleast_3d(pixels)
        alpha = pixels[..., 3] if pixels.shape[2] == 4 else None
        return cls(pixels[..., :3], _FULL if pixels.dtype.name == "uint16" else None, alpha=alpha)

    @classmethod
    def of_grey(cls, image: Image.Image) -> DeepImage:
        bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
        # Pillow stretches a PGM's values to 16 bits, unless they have that many. A 12-bit TIFF's stay as they are.
        is_stretched = any(tile[0].startswith("ppm") for tile in getattr(image, "tile", ()))
        is_short = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
        values = np.asarray(upright(image))[..., None]
        return cls(values, 2**bits - 1 if is_short else None, is_stretched, _keyed_alpha(image, values))

    @classmethod
    def of_colour(cls, image: Any, file: Any) -> DeepImage:
        """Read an opened file of 16-bit colour.

        Pillow keeps only the high byte of each value. Told the other byte order, it gives the low one.
        """
        tiles = image.tile
        if getattr(image, "tag_v2", {}).get(_PLANAR_CONFIGURATION) == 2 or "LA;" in str(tiles):
            raise ValueError(
                "16-bit colour in separate planes, or grey with alpha, is not read; save it as plain RGB or grey"
            )
        if image.format == "PPM":
            # Pillow's own decoder for these rounds to 8 bits.
            tiles = image.tile = [tile._replace(codec_name="raw", args="RGB;16B") for tile in tiles]
        values = np.asarray(upright(image)).astype(np.uint16)
        values <<= 8
        with Image.open(file) as again:
            again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in tiles]
            values |= np.asarray(upright(again))
        alpha = values[..., 3] if image.mode == "RGBA" else _keyed_alpha(image, values)
        return cls(values[..., :3], _FULL, alpha=alpha)

    def levels(self, stated: PixelRange, name: str = "The image") -> Array:
        """Return the pixels as floats from 0 to 255, with transparent parts laid on a plain background.

        `stated` is the user's (black, white) range; without it, the file type's full range is used. Raise InputError,
        calling the image `name`, if there is neither.
        """
        if not stated and not self.white:
            raise InputError(
                f"{name} has {self.values.dtype} pixels, which have no fixed range. Convert it to 8 or 16 bits, or "
                f"{_STATE_IT}."
            )
        black, white = stated if stated and not self.is_stretched else (0, self.white or _FULL)
        # In place, as each copy takes twelve bytes a pixel.
        levels = self.values.astype(np.float32)
        levels -= np.float32(black)
        levels *= np.float32(255 / (white - black))
        # Unlike clip, fmax makes a NaN black.
        np.minimum(np.fmax(levels, 0, out=levels), 255, out=levels)
        return levels if self.alpha is None else levels_on_page(levels, self.alpha)

    def eight_bit(self, stated: PixelRange, name: str = "The image") -> Image.Image:
        """Return the image in 8 bits, scaled from the `stated` (black, white) range, or else the file type's."""
        levels = self.levels(stated, name)
        pixels = np.rint(levels, out=levels).astype(np.uint8)
        return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])

    def stretched(self) -> Image.Image:
        """Return the image in 8 bits for display, with its darkest value as black and its brightest as white."""
        low, high = float(np.nanmin(self.values)), float(np.nanmax(self.values))
        return self.eight_bit((low, high if high > low else low + 1))

    def bands(self, stated: PixelRange, channels: int) -> list[Image.Image]:
        """Return each channel as a float image from 0 to 255, since Pillow resizes only one such channel at a time."""
        levels = self.levels(stated)
        if levels.shape[2] > channels:
            levels = levels @ _LUMA[:, None]
        return [Image.fromarray(np.ascontiguousarray(levels[..., n])) for n in range(levels.shape[2])]

    def check_range(self, stated: PixelRange, name: str) -> None:
        """Raise InputError if too many pixels are above the user's (black, white) range, `stated`.

        With no stated range, raise it if a 16-bit image is so dark that it may come from a camera of fewer bits.
        """
        if self.is_stretched:
            return
        if stated:
            if self._overflows(*stated):
                raise InputError(
                    f"{name} has values up to {np.nanmax(self.values):g}, and too many are above the model's "
                    f"--pixel-range {stated[0]:g},{stated[1]:g}: they would be read as white. Scale the image to that "
                    "range, or export with the --pixel-range that it has."
                )
        elif self.white == _FULL and not self._uses_sixteen_bits():
            raise InputError(
                f"{name} is stored with 16 bits, but its values would fit in 14, so it is unclear which is white. "
                f"Say so: {_STATE_IT}, or 0,{_FULL} if it is a dark image of 16."
            )

    def report_range(self, stated: PixelRange, warned: set[str]) -> None:
        """If no range is `stated` for a 16-bit image, tell the user that 0 to 65535 is assumed.

        It is said only once: the call notes it in `warned`.
        """
        if not stated and not self.is_stretched and self.white == _FULL and "16 bits" not in warned:
            warned.add("16 bits")
            journal.assume(f"16-bit images run from 0 to {_FULL} (set another with --pixel-range)")

    def _uses_sixteen_bits(self) -> bool:
        """Tell whether the image seems to use all 16 bits, and not only the 14 or fewer of some cameras."""
        has_bright_pixel = np.any((self.values >= _DIM) & (self.values < _FULL))
        return bool(has_bright_pixel or not np.any(self.values % _EIGHT_BIT_STEP))

    def _overflows(self, black: float, white: float) -> bool:
        """Tell whether so many values are above `white` that the image must be on another scale."""
        return bool(np.count_nonzero(self.values > white) > most_above_white(black, white, self.values.size))


def most_above_white(black: float, white: float, count: Any) -> Any:
    """Return how many of an image's `count` values may exceed `white` before the range is judged to be wrong.

    For a camera's range, such as 0 to 4095, that is a tenth. For any other, such as a CT window, it is all but one.
    """
    is_camera = black == 0 and white in _CAMERA_WHITES
    return count * _MOST_MARKS if is_camera else count - 1


def _keyed_alpha(image: Image.Image, values: Array) -> Array | None:
    """Return the alpha of a PNG that names one colour as transparent."""
    key = image.info.get("transparency")
    return None if key is None else (values != key).any(2).astype(np.uint8)


def _other_byte(args: Any) -> Any:
    """Return a Pillow decoder's arguments with the opposite byte order."""
    if isinstance(args, tuple):
        return _other_byte(args[0]), *args[1:]
    is_big_endian = args.endswith("B") or (args.endswith("N") and sys.byteorder == "big")
    return re.sub(".$", "L" if is_big_endian else "B", args)
