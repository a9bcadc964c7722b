"""Makes a transparent image opaque by laying it on a white or black background (its "page"), as a viewer does."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ovdeploy.signature import Array

_WHITE = 255
_BLACK = 0
# Ink with no darker channel than this would vanish on a white page.
_LIGHT = 224


def page_level(colours: Array, alpha: Array) -> int | None:
    """Return the grey level of the background for a transparent image: 255, or 0 if all that is visible is near white.

    Return None if `alpha` is zero everywhere although the image has content, so that it should be ignored.
    """
    if not alpha.any():
        # Screenshots often have a fourth channel that is unused, and zero.
        is_blank = bool((colours == colours[0, 0]).all())
        return _WHITE if is_blank else None
    # A stroke's soft edges may be mixed with the hidden colour.
    is_ink = alpha >= 0.9 * alpha.max()
    # Picking out the ink's pixels would take several times the image's memory.
    has_dark_ink = any((is_ink & (channel < _LIGHT)).any() for channel in np.moveaxis(colours, -1, 0))
    return _WHITE if has_dark_ink else _BLACK


def on_page(image: Image.Image) -> Image.Image:
    """Return an 8-bit image that may have transparent parts as an opaque one in RGB."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    if image.getchannel("A").getextrema() == (255, 255) or (level := _level_for(image)) is None:
        return image.convert("RGB")
    page = Image.new("RGB", image.size, (level, level, level))
    page.paste(image, mask=image)
    return page


def _level_for(image: Image.Image) -> int | None:
    # One channel at a time, since Pillow holds what it hands to NumPy twice.
    planes = np.empty((4, image.height, image.width), np.uint8)
    for index, plane in enumerate(planes):
        plane[...] = np.asarray(image.getchannel(index))
    return page_level(np.moveaxis(planes[:3], 0, -1), planes[3])


def levels_on_page(levels: Array, alpha: Array) -> Array:
    """Make an image's float pixels, from 0 to 255, opaque on a white or black background, in place, and return them.

    `alpha` gives each pixel's opacity, as integers of any bit depth.
    """
    level = page_level(levels, alpha)
    if level is None:
        return levels
    # A camera of 12 bits writes 4095 for opaque, into a file of 16.
    opaque = max(2 ** int(alpha.max()).bit_length() - 1, 1)
    opacity = (alpha.astype(np.float32) / opaque)[..., None]
    levels *= opacity
    levels += level * (1 - opacity)
    return levels
