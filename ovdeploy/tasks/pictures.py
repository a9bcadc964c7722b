"""A prediction's mask or pixels as a PNG image."""

from __future__ import annotations

import colorsys
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, PngImagePlugin

from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import UNLABELLED

# The text by which our own files are known.
MARK = ("Software", "ovdeploy")
_DEEPEST = 65535


def as_image(prediction: Prediction, classes: int | None) -> Image.Image:
    """Return a prediction's output picture, depth map or segmentation mask as a Pillow image.

    A mask's pixels are class indices, with a colour palette, or in 16 bits if there are over 255 `classes`. Depths are
    stretched over 16 bits, and their range is kept in the image's `info`.
    """
    mask = prediction.mask
    if mask is not None:
        if max(classes or 0, mask.max() + 1) > UNLABELLED:
            return Image.fromarray(np.where(mask < 0, _DEEPEST, mask).astype(np.uint16))
        image = Image.fromarray(np.where(mask < 0, UNLABELLED, mask).astype(np.uint8))
        image.putpalette([part for index in range(UNLABELLED) for part in colour_of(index)] + [0, 0, 0])
        return image
    assert prediction.values is not None
    if prediction.values.dtype == np.uint8:
        return Image.fromarray(prediction.values)
    # Depths fill the 16 bits, so that the file can be looked at, and their range goes with it.
    finite = prediction.values[np.isfinite(prediction.values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    shares = np.nan_to_num((prediction.values - low) / (high - low or 1)).clip(0, 1)
    image = Image.fromarray(np.rint(shares * _DEEPEST).astype(np.uint16))
    image.info["texts"] = {"low": repr(low), "high": repr(high)}
    return image


def colour_of(index: int) -> tuple[int, ...]:
    """Return a class's RGB colour. Steps of the golden ratio keep neighbouring classes apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))


def save_png(image: Image.Image, file: Path | IO[bytes]) -> None:
    """Save an image as a PNG file, with metadata that names ovdeploy and holds any `image.info["texts"]`."""
    facts = PngImagePlugin.PngInfo()
    for key, text in (MARK, *image.info.get("texts", {}).items()):
        facts.add_text(key, text)
    image.save(file, "PNG", pnginfo=facts, compress_level=1)
