"""The mathematics of smoothing and of bias correction, on plain arrays. Calibration and training both use it.

Smoothing divides each channel of an activation by a scale, and multiplies the weights that read the channel by the
same scale (SmoothQuant, Xiao et al., 2023). Bias correction moves a layer's mean output back to the float layer's.
"""

from __future__ import annotations

import numpy as np

from ovdeploy.signature import Array

# An activation has outlier channels if its greatest peak is this multiple of the median one.
_OUTLIER_RATIO = 6


def smoothing_scales(activations: Array, weights: Array, activation_power: float, weight_power: float) -> Array:
    """Return a scale for each channel that shares the difficulty of rounding between activations and weights.

    Args:
        activations: How far each channel's activations reach.
        weights: How far the weights that read each channel reach.
        activation_power: At 1, all channels of the activations become equally wide. At 0, they stay as they are.
        weight_power: The same for the weights. SmoothQuant's two powers add up to one.
    """
    return np.asarray(activations**activation_power / weights**weight_power)


def outlier_scales(peaks: Array, weights: Array) -> Array | None:
    """Return the smoothing scales that bring only the outlier channels down, or None if there are no outliers.

    `peaks` is each channel's largest activation, and `weights` the largest weight that reads it.
    """
    live = peaks > 0
    if not live.any() or peaks.max() < _OUTLIER_RATIO * np.median(peaks[live]):
        return None
    balanced = smoothing_scales(peaks, np.maximum(weights, 1e-30), 0.5, 0.5)
    # Outliers go down no further than the others' level, and none goes up: a small channel may be large on other data.
    scales: Array = np.minimum(balanced / np.median(balanced[live]), peaks / np.median(peaks[live])).clip(min=1)
    return scales.astype(np.float32) if scales.max() >= 2 else None


def bias_shift(float_mean: Array, quantized_mean: Array) -> Array:
    """Return what to add to a layer's bias so that its mean output becomes the float one. A NaN gives no shift."""
    return np.asarray(np.nan_to_num(float_mean - quantized_mean))


def mean_output(weights: Array, mean_input: Array) -> Array:
    """Return each filter's mean output without its bias. `weights` are by group, filter, channel and kernel place."""
    return np.asarray(np.einsum("gfck,gc->gf", weights, mean_input.reshape(len(weights), -1)).ravel())
