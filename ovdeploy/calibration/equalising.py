"""The factors by which training evens out a layer's input channels."""

from __future__ import annotations

import numpy as np

from ovdeploy.signature import Array

_MIN_PEAK_RATIO = 6


def balancing_scales(peaks: Array, reach: Array) -> Array | None:
    """The factors that leave each channel's activations (`peaks`) and weights (`reach`) equally hard to quantize."""
    live = peaks > 0
    if not live.any() or peaks.max() < _MIN_PEAK_RATIO * np.median(peaks[live]):
        return None
    balance = np.sqrt(peaks / np.maximum(reach, 1e-30))
    # Only outliers are scaled, and only down to the others' level: a small channel may be large on other data.
    scales: Array = np.minimum(balance / np.median(balance[live]), peaks / np.median(peaks[live])).clip(min=1)
    return scales.astype(np.float32) if scales.max() >= 2 else None
