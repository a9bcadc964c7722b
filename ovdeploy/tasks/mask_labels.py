"""Masks as labels: opening them, cropping them with their image, and telling them from other arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.image import Geometry, place
from ovdeploy.signature import Array
from ovdeploy.tasks.samples import UNLABELLED, are_binary

# In a mask: the pixels that a centre crop kept from the model.
UNSEEN = -1
_WHITE = 255
# So many masks with white and no class index show that all are black and white.
_MASKS_SEEN = 32


def open_mask(path: str | os.PathLike[str]) -> Image.Image:
    """Open a mask's file without converting its colours, since a palette's indices are the classes."""
    try:
        with Image.open(path) as image:
            return image.copy()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a mask: {gist(error)}.") from error


def placed_mask(classes: Array, geometry: Geometry) -> Array:
    """Resize and crop a mask as its image was. Pixels that only pad the input get `UNSEEN`."""
    return np.asarray(place(Image.fromarray(classes.astype(np.int32)), geometry, Image.Resampling.NEAREST, UNSEEN))


def are_colour_images(targets: Sequence[Any]) -> bool:
    """Return whether the labels have three channels, and are neither one-hot masks nor class probabilities."""
    arrays = list(map(np.asarray, targets))
    if not all(y.dtype.kind in "uf" and y.ndim == 3 and 3 in (len(y), y.shape[2]) for y in arrays):
        return False
    return not (are_binary(arrays) or all(np.allclose(y.sum(0), 1, atol=1e-3) for y in arrays))


def black_and_white_reader(targets: Iterable[Any], rank: int, classes: int | None) -> Callable[[Any], Array] | None:
    """Return a function that turns black-and-white masks into classes 0 and 1, or None if `targets` are no such masks.

    In these masks 255 is the foreground, while in Pascal VOC's it means "ignore". `rank` is a mask's number of axes.
    Raise InputError if they are black and white, and the model's number of `classes` is not two.
    """
    with_white = 0
    for mask in map(np.asarray, targets):
        if mask.dtype.kind not in "iuf" or mask.squeeze().ndim != rank or np.mean((mask > 15) & (mask < 240)) > 0.2:
            return None
        # Smoothed or compressed edges have any grey value, and not only a few class indices.
        greys = mask[(mask > 0) & (mask != _WHITE)]
        if greys.size and greys.max() < (classes or 2):
            return None
        if (mask == _WHITE).any():
            with_white += 1
        if with_white == _MASKS_SEEN:
            break
    if not with_white:
        return None
    if classes != 2:
        raise InputError(
            f"The masks are black and white, and the model has {classes} classes. A mask must hold each "
            f"pixel's class index; {UNLABELLED} marks the pixels to ignore."
        )
    journal.assume("the masks are black and white, so 255 is the foreground and not a pixel to ignore")
    return _as_two_classes


def _as_two_classes(label: Any) -> Array:
    """Turn a mask's light pixels into class 1 and its dark ones into class 0. Unseen pixels stay as they are."""
    mask = np.asarray(label)
    return np.where(mask < 0, mask, mask > _WHITE // 2).astype(np.int32)
