"""Turns a segmentation model's scores into a class for each pixel, at any size and with little memory."""

from __future__ import annotations

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.planes import Box, resized, resized_plane
from ovdeploy.tasks.scores import is_foreground


def best_classes(scores: Array, size: tuple[int, ...] | None, box: Box | None, *, are_probabilities: bool) -> Array:
    """Return the index of the best class at each pixel, from one sample's scores of shape [classes, height, width].

    The scores are first cropped to `box`, in shares of the whole, and interpolated to `size`, where those are given. A
    single plane of scores is class 1 against class 0. Volumes have one more axis.
    """
    size = size or scores.shape[1:]

    def plane(index: int) -> Array:
        return resized_plane(scores[index], size, box=box) if len(size) == 2 else _volume(scores[index], size)

    if len(scores) == 1:
        return np.asarray(is_foreground(plane(0), are_probabilities=are_probabilities), np.int32)
    if size == scores.shape[1:] and box in (None, (0, 0, 1, 1)):
        return np.asarray(scores.argmax(0), np.int32)
    # A class at a time: all of them at a photo's size would take gigabytes.
    is_enlarged = np.all(np.greater_equal(size, scores.shape[1:]))
    first, *others = _contenders(scores) if is_enlarged else range(len(scores))
    best = plane(first).copy()
    classes = np.full(size, first, np.int32)
    for index in others:
        rival = plane(index)
        np.putmask(classes, rival > best, index)
        np.maximum(best, rival, out=best)
    return classes


def _contenders(scores: Array) -> list[int]:
    """Return the classes that could have the top score at some pixel once `scores` are enlarged."""
    low = high = scores
    for axis in (axis for axis in range(1, scores.ndim) if scores.shape[axis] > 1):
        before, after = ((*[slice(None)] * axis, part) for part in (slice(-1), slice(1, None)))
        low, high = np.minimum(low[before], low[after]), np.maximum(high[before], high[after])
    return np.flatnonzero((high >= low.max(0)).reshape(len(scores), -1).any(1)).tolist() or [0]


def _volume(scores: Array, size: tuple[int, ...]) -> Array:
    """Resize one class's scores over a volume trilinearly: each slice, and then across the slices."""
    slices = resized(scores, size[1:])
    return resized(slices.reshape(1, len(slices), -1), (size[0], size[1] * size[2])).reshape(size)
