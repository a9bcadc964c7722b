"""Predicts the noise that a choice of ranges would put in the outputs of the layers that read a quantizer."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ovdeploy.calibration.statistics import Activation, Statistics
from ovdeploy.calibration.weights import Weights
from ovdeploy.calibration.wiring import Wiring
from ovdeploy.signature import Array

# The number of steps from the lowest INT8 value to the highest.
STEPS = 255
# Stands in for zero in a divisor.
TINY = 1e-12
# About so many of a layer's filters stand for all.
_FILTERS_SEEN = 256


class NoiseModel:
    """Predicts one group's noise from clipping, from rounding and from its readers' weights, as shares of the signal.

    The channels of all the group's quantizers are numbered through.

    Attributes:
        parts: The statistics of each quantizer's input.
        lows: The least value, by sample and channel.
        highs: The greatest value, by sample and channel.
        shares: How much each sample counts, by sample and channel.
        fixed_noise: The noise in the weights of readers whose channels are not the group's, which no range changes.
    """

    def __init__(self, wiring: Wiring, statistics: Mapping[Activation, Statistics], *, half_range: bool) -> None:
        parts = self.parts = [statistics[key] for key in wiring.quantizers.values()]
        self.lows = np.concatenate([part.lows for part in parts], 1).astype(np.float64)
        self.highs = np.concatenate([part.highs for part in parts], 1).astype(np.float64)
        self.shares = np.concatenate([np.tile(part.shares[:, None], len(part.mean)) for part in parts], 1)
        self._counts = np.concatenate([np.full(len(part.mean), part.counts.sum()) for part in parts])
        self._ends = np.cumsum([len(part.mean) for part in parts])[:-1]

        self._readers: list[_Reader] = []
        fixed: list[float] = []
        for weights, source, channels in wiring.weights:
            if weights.is_depthwise:
                continue
            inputs = statistics[source]
            if channels is not None:
                self._readers.append(_Reader(weights, inputs, channels, half_range))
            else:
                count = len(inputs.mean)
                fixed.append(_Reader(weights, inputs, np.arange(count), half_range).noise(np.ones(count)))
        self.fixed_noise = sum(fixed)

        # How much a squared error in each channel counts.
        variance = np.concatenate([part.variance for part in parts])
        self._importance = np.zeros(len(variance)) if wiring.feeds_only_dense_layers else _inverse_variances(variance)
        for reader in self._readers:
            np.add.at(self._importance, reader.channels, reader.importance)

    def by_part(self, numbers: Array) -> list[Array]:
        """Split an array with one number for each of the group's channels into one array for each of its quantizers."""
        return np.split(numbers, self._ends)

    def weight_reach(self) -> Array:
        """Return the largest weight that reads each channel, as a multiple of what is usual in that weight's layer."""
        reach = np.zeros(len(self._importance))
        for reader in self._readers:
            np.maximum.at(reach, reader.channels, reader.reach / max(reader.reach.mean(), TINY))
        return reach

    def rounding(self, widths: Array) -> Array:
        """Return each channel's noise from rounding its activations, if the ranges have these widths."""
        return np.asarray(self._importance * np.square(widths / STEPS) / 12)

    def weight_noise(self, widths: Array) -> float:
        """Return the error from rounding the weights of the layers that read the group, as a share of their signal.

        `widths` holds the width of each channel's range. The weights are taken to be scaled in proportion to those,
        since an INT8 layer reads all channels with one scale.
        """
        return sum(reader.noise(widths) for reader in self._readers)

    def clipping(self, low: Array, widths: Array, counted: Array) -> Array:
        """Return each channel's error from clipping its values to the range from `low` to `low + widths`.

        It is a share of the signal. It adds the error on the calibration samples and an estimate for a new sample that
        goes beyond all of them. A channel that is false in `counted` gets zero.
        """
        importance = self._importance * counted
        limits = zip(self.parts, self.by_part(low), self.by_part(low + widths), strict=True)
        errors = np.concatenate([part.clipping(bottom, top) for part, bottom, top in limits], 1) * importance
        # Each sample's error is capped at 1, so that an outlier cannot set the range.
        seen = (errors / np.maximum(errors.sum(1, keepdims=True), 1)).mean(0)
        if len(self.lows) < 2:
            return np.asarray(seen)
        # A new sample may pass the greatest one by as much as that passed the second.
        unseen = np.zeros(len(low))
        for values, limit in ((self.highs, low + widths), (-self.lows, -low)):
            second, first = np.partition(values, -2, 0)[-2:]
            share = np.take_along_axis(self.shares, values.argmax(0)[None], 0)[0]
            unseen += np.square(np.maximum(2 * first - second - np.maximum(limit, first), 0)) * share
        return np.asarray(seen + np.minimum(unseen * importance / self._counts, 1 / len(self.lows)))


class _Reader:
    """A summary of the weights of one layer that reads the group's channels, and is not depthwise.

    For each input channel, `importance` says how much an error in it harms the layer's output, and `reach` is the
    largest weight that reads it.
    """

    def __init__(self, weights: Weights, inputs: Statistics, channels: Array, half_range: bool) -> None:
        values = weights.values[:, :: -(-weights.values.shape[1] // _FILTERS_SEEN)]
        self.channels = channels
        self._variance = inputs.variance.reshape(len(values), -1)
        self._sizes = np.abs(values).max(3)
        squares = np.square(values, dtype=np.float64).sum(3)
        self._inverse_variances = _inverse_variances(np.einsum("gfc,gc->gf", squares, self._variance))
        self._noise = weights.values.shape[3] / 12 / weights.largest_integer(half_range) ** 2
        self.importance: Array = np.einsum("gfc,gf->gc", squares, self._inverse_variances).ravel()
        self.reach: Array = self._sizes.max(1).ravel()

    def noise(self, widths: Array) -> float:
        """Return the error from rounding this layer's weights, as a share of its output's signal.

        The weights of each input channel are taken to be scaled in proportion to the width of its range in `widths`.
        """
        scales = (widths[self.channels] / widths.max()).reshape(self._variance.shape)
        reach = (self._sizes * scales[:, None].astype(np.float32)).max(2)
        by_filter = np.square(reach, dtype=np.float64) * (self._variance / scales**2).sum(1, keepdims=True)
        return float((by_filter * self._inverse_variances).sum() * self._noise)


def _inverse_variances(variances: Array) -> Array:
    """Return a weight for each channel's squared error: about one over its variance, divided by the channel count.

    Each channel's error thus counts against its own signal. Against the signal of all channels, one outlier would hide
    that the rest are lost.
    """
    live = variances[variances > 0]
    return np.asarray(1 / (variances + (0.1 * np.median(live) if live.size else 1)) / variances.size)
