"""PSNR and SSIM. Images are float arrays on a 0–1 scale, with height and width as their last two axes."""

from __future__ import annotations

import math

import numpy as np

from ovdeploy.signature import Array

# The window and the constants of Wang et al. (2004).
_WINDOW = 11
_SIGMA = 1.5
_C1 = 0.01**2
_C2 = 0.03**2


def mean_squared_error(image: Array, target: Array) -> float:
    return float(np.mean(np.square(image - target), dtype=np.float64))


def psnr(image: Array, target: Array, most: float = 100.0) -> float:
    """Return the peak signal-to-noise ratio in decibels. Equal images score `most`, as infinity would ruin a mean."""
    error = mean_squared_error(image, target)
    return most if error == 0 else min(-10 * math.log10(error), most)


def ssim(image: Array, target: Array) -> float:
    """Return the structural similarity, averaged over the channels and all the windows that lie inside the image."""
    planes = (array.reshape(-1, *array.shape[-2:]) for array in (image, target))
    # Many small planes go together, and large ones singly, so that the arrays stay in the processor's cache.
    count = min(max(image.size // 50_000, 1), math.prod(image.shape[:-2]))
    maps = (_similarities(*pair) for pair in zip(*(np.array_split(side, count) for side in planes), strict=True))
    total, windows = np.sum([(one.sum(dtype=np.float64), one.size) for one in maps], 0)
    return float(total / windows)


def _similarities(first: Array, second: Array) -> Array:
    """Return the structural similarity of each window of two stacks of planes."""
    # By way of the difference, so that equal images give exactly 1 in float32.
    difference = first - second
    mean = _blurred(first)
    gap = _blurred(difference)
    means = np.square(mean) + np.square(mean - gap)
    variances = np.maximum(_blurred(np.square(first) + np.square(second)) - means, 0)
    unshared = _blurred(np.square(difference)) - np.square(gap)
    return np.asarray((1 - np.square(gap) / (means + _C1)) * (1 - unshared / (variances + _C2)))


def _blurred(planes: Array) -> Array:
    """Return the Gaussian-weighted mean of each window that lies inside the planes."""
    for _ in range(2):
        taps = min(_WINDOW, planes.shape[1])
        weights = np.exp(-np.square(np.arange(taps) - (taps - 1) / 2) / (2 * _SIGMA**2))
        windows = np.lib.stride_tricks.sliding_window_view(np.ascontiguousarray(planes), taps, axis=1)
        planes = (windows @ (weights / weights.sum()).astype(planes.dtype)).swapaxes(1, 2)
    return planes
