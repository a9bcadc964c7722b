"""Chooses one quantizer's ranges by the noise that they would put in the outputs of the layers that read it.

A range for each channel suits the activations. But an INT8 product has one scale, so the channels' scales move into
the weights, as in SmoothQuant (Xiao et al., 2023), and make those harder to round. Each layer has its own best balance.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.statistics import Activation, Statistics
from ovdeploy.calibration.weights import Weights
from ovdeploy.calibration.wiring import Wiring
from ovdeploy.signature import Array

STEPS = 255
# The powers of a channel's activations and of its weights that set its range. SmoothQuant's add up to one.
_POWERS = ((0.5, 0.0), (0.75, 0.0), (1.0, 0.0), (0.5, 0.5), (0.75, 0.25), (0.9, 0.1))
# Multiples of the range that just holds the calibration samples.
_FACTORS = (2.0, 1.5, 1.2, 1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.12, 0.05, 0.02)
# One range for all channels is the safest on new data, and is kept unless another choice cuts the noise to this share.
_WORTH_SMOOTHING = 0.8
# A channel that is small in calibration may be larger on other data, so none gets less of the median range than this.
_LEAST_SMOOTHED, _LEAST_PER_CHANNEL = 1 / 8, 1 / 64
# A map of this size is not expected to shrink to one pixel on other inputs.
_LEAST_PIXELS = 64
# A transformer's largest values steer its attention, so their loss counts for more than its size.
_TRANSFORMER_CLIPPING = 8
# A channel has a lone peak where one sample reaches this multiple of all others. It matters from this share of them.
_LONE_PEAK, _SHARE_WITH_PEAKS, _LEAST_FOR_PEAKS = 2, 0.05, 8
_FILTERS_SEEN, _QUANTILE, _SPIKE, _TINY = 256, 1e-3, 100, 1e-12


@dataclass(frozen=True)
class Ranges:
    """For each channel: its step, and the integer that stands for zero, which may lie outside 0 to 255."""

    steps: Array
    zeros: Array
    # The layers read (x - offsets) / scales, which has one step for all channels.
    scales: Array
    offsets: Array
    # The noise that they are expected to cause, as a share of the signal, from clipping, rounding and the weights.
    clipping: float
    rounding: float
    weight_noise: float
    # Whether spikes within the channels, which no smoothing reaches, make most values round to zero.
    is_heavy_tailed: bool
    # Where a range for each token is possible: the share of the noise that it would remove, and each channel's centre.
    dynamic_gain: float = 0.0
    centres: Array | None = None

    @property
    def noise(self) -> float:
        return self.clipping + self.rounding + self.weight_noise


class _Reader:
    """What a layer's weights say of each input channel. A few hundred filters stand for all."""

    def __init__(self, weights: Weights, inputs: Statistics, channels: Array, half_range: bool) -> None:
        values = weights.values[:, :: -(-weights.values.shape[1] // _FILTERS_SEEN)]
        self.channels, self._variance = channels, inputs.variance.reshape(len(values), -1)
        self._sizes, squares = np.abs(values).max(3), np.square(values, dtype=np.float64).sum(3)
        self._inverse_variances = _inverse_variances(np.einsum("gfc,gc->gf", squares, self._variance))
        self._noise = weights.values.shape[3] / 12 / weights.largest_integer(half_range) ** 2
        self.importance: Array = np.einsum("gfc,gf->gc", squares, self._inverse_variances).ravel()
        self.reach: Array = self._sizes.max(1).ravel()

    def noise(self, widths: Array) -> float:
        """From rounding the weights, once they have taken these scales."""
        scales = (widths[self.channels] / widths.max()).reshape(self._variance.shape)
        reach = (self._sizes * scales[:, None].astype(np.float32)).max(2)
        by_filter = np.square(reach, dtype=np.float64) * (self._variance / scales**2).sum(1, keepdims=True)
        return float((by_filter * self._inverse_variances).sum() * self._noise)


def _inverse_variances(variances: Array) -> Array:
    """What noise counts in each channel: against its own signal, or one outlier would hide that the rest are lost."""
    live = variances[variances > 0]
    return np.asarray(1 / (variances + (0.1 * np.median(live) if live.size else 1)) / variances.size)


class RangeChooser:
    def __init__(self, wiring: Wiring, statistics: Mapping[Activation, Statistics], config: QuantizationConfig) -> None:
        self._parts, self._config = [statistics[key] for key in wiring.quantizers.values()], config
        self._ends = np.cumsum([len(part.mean) for part in self._parts])[:-1]
        variance = np.concatenate([part.variance for part in self._parts])
        dense = [row for row in wiring.weights if not row[0].is_depthwise]
        self._readers = [
            _Reader(weights, statistics[source], channels, config.half_range)
            for weights, source, channels in dense
            if channels is not None
        ]
        # The noise in the weights of layers whose channels are not the quantizer's, which no range changes.
        self._fixed_noise = sum(
            _Reader(weights, part, np.arange(len(part.mean)), config.half_range).noise(np.ones(len(part.mean)))
            for weights, part in ((weights, statistics[source]) for weights, source, read in dense if read is None)
        )
        is_all_dense = len(self._readers) == len(wiring.layers) and not wiring.others and wiring.by_channel
        self._importance = np.zeros(len(variance)) if is_all_dense else _inverse_variances(variance)
        for reader in self._readers:
            np.add.at(self._importance, reader.channels, reader.importance)
        # The NPU's rules allow only one symmetric range for an operator without weights.
        is_free = config.target != "NPU"
        self._by_channel = wiring.by_channel and (is_free or not wiring.others)
        # Where a shape is free and an INT8 convolution gives a 1×1 map, the CPU drops a scale for each channel.
        least = 2 if wiring.weights and not dense else _LEAST_PIXELS
        self._by_channel &= not wiring.may_be_one_pixel or all(part.pixels >= least for part in self._parts)
        self._is_per_channel = self._by_channel and not dense
        self._is_symmetric = wiring.is_multiplied or not config.asymmetric
        self._is_shifted = is_free and is_all_dense and all(weights.absorbs_offsets for weights, *_ in dense)
        self._is_dense, self._is_token_wise = bool(dense), wiring.is_token_wise
        self._lows, self._highs = (
            np.concatenate([getattr(part, side) for part in self._parts], 1).astype(np.float64)
            for side in ("lows", "highs")
        )
        self._shares = np.concatenate([np.tile(part.shares[:, None], len(part.mean)) for part in self._parts], 1)
        self._count = np.concatenate([np.full(len(part.mean), part.counts.sum()) for part in self._parts])

    def choose(self) -> Ranges:
        ranges = self._static()
        if not self._is_token_wise:
            return ranges
        part = self._parts[0]
        centres = ((part.mean if self._is_shifted else 0) - ranges.offsets) / ranges.scales
        reach = np.abs((part.rows - ranges.offsets) / ranges.scales - centres).max(-1)
        rounding = self._rounding(ranges.scales * 2 * np.sqrt(np.square(reach).mean())).sum()
        gain = (ranges.clipping + ranges.rounding - rounding) / max(ranges.noise, _TINY)
        return dataclasses.replace(ranges, dynamic_gain=max(float(gain), 0.0), centres=centres)

    def _static(self) -> Ranges:
        low, high = self._extent()
        if self._is_per_channel:
            share = self._negative_share(low, high) if self._is_symmetric else _share_of(low, high)
            widths = _floored(_widths(low, high, share), _LEAST_PER_CHANNEL)
            return self._clipped(-share * widths, widths, np.zeros_like(widths))
        share = _share_of(low.min(), high.max()) if self._is_shifted else self._negative_share(low, high)
        widest = _floored(_widths(low, high, share), 0).max()
        choices: list[tuple[Array, Array | None]] = [(np.full(len(low), widest), share)]
        if self._by_channel:
            choices = choices * (self._config.smoothing is None) + list(self._smoothed(low, high))
        costs = [self._rounding(widths).sum() + self._weight_noise(widths) for widths, _ in choices]
        best = int(np.argmin([costs[0] * _WORTH_SMOOTHING, *costs[1:]]))
        widths, below_zero = choices[best]
        if below_zero is not None:
            return self._clipped(-below_zero * widths, widths, np.zeros_like(widths))
        # Spare room goes to each side as far as the values reach from their mean; none below a ReLU's zero.
        mean = np.concatenate([part.mean for part in self._parts]).clip(low, high)
        centres = np.where(low == 0, 0, mean)
        return self._clipped(centres - _share_of(low - centres, high - centres) * widths, widths, centres)

    def _extent(self) -> tuple[Array, Array]:
        if self._config.ranges != "MEAN_QUANTILE":
            return self._lows.min(0), np.maximum(self._highs.max(0), self._unseen_peak())
        ends = [np.quantile(part.rows, [_QUANTILE, 1 - _QUANTILE], (0, 1)) for part in self._parts]
        low, high = np.concatenate(ends, 1).astype(np.float64)
        # A channel that is seldom active has no quantile above zero.
        return np.where(high > low, low, self._lows.mean(0)), np.where(high > low, high, self._highs.mean(0))

    def _unseen_peak(self) -> float:
        """Return how high any channel must reach, where many are loud on one sample alone.

        Such channels stand for classes or rare patterns. Those that no calibration sample woke look quiet, and a
        range that fitted them would cut off just what marks the other classes.
        """
        if len(self._highs) < _LEAST_FOR_PEAKS:
            return -np.inf
        second, first = np.partition(self._highs * np.sqrt(self._shares), -2, 0)[-2:]
        peaks = first[(first > _LONE_PEAK * second) & (second >= 0)]
        if len(peaks) < max(_LEAST_FOR_PEAKS, _SHARE_WITH_PEAKS * len(first)):
            return -np.inf
        return _LONE_PEAK * float(np.quantile(peaks, 0.9))

    def _negative_share(self, low: Array, high: Array) -> Array:
        """The part of the range that lies below zero, where all channels must agree on it."""
        return (
            np.array(0 if low.min() >= 0 else 128 / STEPS) if self._is_symmetric else _share_of(low.min(), high.max())
        )

    def _smoothed(self, low: Array, high: Array) -> Iterator[tuple[Array, Array | None]]:
        share = None if self._is_shifted else self._negative_share(low, high)
        if share and not self._is_symmetric:
            shares = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192]) / STEPS
            share = min(shares, key=lambda share: self._rounding(_widths(low, high, share)).sum())
        needed = _floored(high - low if share is None else _widths(low, high, share), _LEAST_SMOOTHED)
        reach = np.zeros(len(low))
        for reader in self._readers:
            np.maximum.at(reach, reader.channels, reader.reach / max(reader.reach.mean(), _TINY))
        reach, strength = _floored(reach, _LEAST_PER_CHANNEL), self._config.smoothing
        for own, weights in _POWERS if strength is None else [(strength, 1 - strength)]:
            widths = needed**own / reach**weights
            yield widths * (needed / widths).max(), share
        if strength is None:
            yield np.maximum(needed, np.median(needed)), share

    def _rounding(self, widths: Array) -> Array:
        return np.asarray(self._importance * np.square(widths / STEPS) / 12)

    def _weight_noise(self, widths: Array) -> float:
        return sum(reader.noise(widths) for reader in self._readers)

    def _clipped(self, low: Array, widths: Array, centres: Array) -> Ranges:
        """The ranges, grown or shrunk around `centres` to where clipping and rounding together do the least harm."""
        factors = {"MINMAX": _FACTORS[:4], "MEAN_QUANTILE": (1.0,)}.get(self._config.ranges, _FACTORS)
        clipping, costs = list[Array](), list[Array]()
        # Where channels hardly vary, rounding looks worse than any clipping. So a channel's usual value is never cut.
        usual = np.concatenate([np.median(part.means, 0) for part in self._parts])
        is_silent = (self._lows.min(0) == 0) & (self._highs.max(0) == 0)
        is_unknown = is_silent if self._is_per_channel else is_silent.all()
        for factor in factors:
            bottom, narrowed = centres + (low - centres) * factor, widths * factor
            cuts_usual = (abs(usual - usual.clip(bottom, bottom + narrowed)) > widths / STEPS) & (factor < 1)
            clipping.append(self._clipping(bottom, narrowed, self._importance * ~cuts_usual))
            cost = (_TRANSFORMER_CLIPPING if self._config.transformer else 1) * clipping[-1] + self._rounding(narrowed)
            costs.append(np.where(cuts_usual | (is_unknown & (factor < 1)), np.inf, cost))
            if factor < 1 and np.sum(cost) > 2 * min(one.sum() for one in costs):
                break
        best = np.argmin(costs, 0) if self._is_per_channel else np.full(len(low), np.argmin(np.sum(costs, 1)))
        chosen = np.array(factors)[best]
        steps = widths * chosen / STEPS
        zeros = np.rint(-(centres + (low - centres) * chosen) / steps)
        scales, offsets = np.ones(len(steps)), np.zeros(len(steps))
        if self._is_dense:
            # A layer reads integers with one scale; and with no zero point, where its bias can take that.
            scales, offsets = steps / np.median(steps), -zeros * steps * self._is_shifted
        return Ranges(
            steps,
            zeros,
            scales,
            offsets,
            float(np.array(clipping)[best, np.arange(len(low))].sum()),
            float(self._rounding(widths * chosen).sum()),
            self._weight_noise(widths) + self._fixed_noise,
            any(map(_mostly_rounds_to_zero, self._parts, np.split(steps, self._ends))),
        )

    def _clipping(self, low: Array, widths: Array, importance: Array) -> Array:
        """By channel, on the samples seen and on one more."""
        limits = zip(self._parts, np.split(low, self._ends), np.split(low + widths, self._ends), strict=True)
        errors = np.concatenate([part.clipping(bottom, top) for part, bottom, top in limits], 1) * importance
        # Each sample's error is capped at 1, so that an outlier cannot set the range.
        seen = (errors / np.maximum(errors.sum(1, keepdims=True), 1)).mean(0)
        if len(self._lows) < 2:
            return np.asarray(seen)
        # A new sample may pass the greatest one by as much as that passed the second.
        unseen = np.zeros(len(low))
        for values, limit in ((self._highs, low + widths), (-self._lows, -low)):
            second, first = np.partition(values, -2, 0)[-2:]
            share = np.take_along_axis(self._shares, values.argmax(0)[None], 0)[0]
            unseen += np.square(np.maximum(2 * first - second - np.maximum(limit, first), 0)) * share
        return np.asarray(seen + np.minimum(unseen * importance / self._count, 1 / len(self._lows)))


def _mostly_rounds_to_zero(part: Statistics, steps: Array) -> bool:
    sizes, peaks = np.abs(part.rows), np.maximum(part.highs.max(0), -part.lows.min(0))
    if np.count_nonzero(sizes > steps / 2) * 2 >= np.count_nonzero(sizes):
        return False
    return bool(np.median(peaks) > _SPIKE * np.median(sizes[sizes > 0]))


def _share_of(low: Array, high: Array) -> Array:
    """The part of a range that lies below zero, in whole steps, and at least one for each sign that occurs."""
    below, above = np.maximum(-low, 0), np.maximum(high, 0)
    return np.asarray(
        np.rint(STEPS * below / np.maximum(below + above, 1e-300)).clip(below > 0, STEPS - (above > 0)) / STEPS
    )


def _widths(low: Array, high: Array, share: Array) -> Array:
    """The narrowest ranges that hold the values, with this share of them below zero."""
    return np.asarray(np.maximum(np.maximum(-low, 0) / np.maximum(share, _TINY), high / np.maximum(1 - share, _TINY)))


def _floored(widths: Array, share: float) -> Array:
    """Nothing is known of a channel that never varied, so it gets the median."""
    median = float(np.median(widths[widths > _TINY])) if (widths > _TINY).any() else 1.0
    return np.where(widths > _TINY, np.maximum(widths, median * share), median)
