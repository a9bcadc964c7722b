"""Chooses one quantizer's ranges by the noise that they would put in the outputs of the layers that read it.

A range for each channel suits the activations. But an INT8 product has one scale, so the channels' scales move into
the weights, as in SmoothQuant (Xiao et al., 2023), and make those harder to round. Each layer has its own best balance.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ovdeploy.calibration.corrections import smoothing_scales
from ovdeploy.calibration.noise import STEPS, TINY, NoiseModel
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.range_rules import RangeRules, range_rules
from ovdeploy.calibration.statistics import Activation, Statistics
from ovdeploy.calibration.wiring import Wiring
from ovdeploy.signature import Array

# The powers of a channel's activations and of its weights that set its range. SmoothQuant's add up to one.
_POWERS = ((0.5, 0.0), (0.75, 0.0), (1.0, 0.0), (0.5, 0.5), (0.75, 0.25), (0.9, 0.1))
# Multiples of the range that just holds the calibration samples.
_FACTORS = (2.0, 1.5, 1.2, 1.0, 0.85, 0.7, 0.55, 0.4, 0.25, 0.12, 0.05, 0.02)
# One range for all channels is the safest on new data, and is kept unless another choice cuts the noise to this share.
_WORTH_SMOOTHING = 0.8
# A channel that is small in calibration may be larger on other data, so none gets less of the median range than this.
_LEAST_SMOOTHED = 1 / 8
# The same, where each channel's range is chosen by itself.
_LEAST_PER_CHANNEL = 1 / 64
# A transformer's largest values steer its attention, so their loss counts for more than its size.
_TRANSFORMER_CLIPPING = 8
# A channel has a lone peak where one sample reaches this multiple of all others.
_LONE_PEAK = 2
# Lone peaks matter if this share of the channels have one.
_SHARE_WITH_PEAKS = 0.05
# It takes so many samples, and so many channels with a lone peak, to tell.
_LEAST_FOR_PEAKS = 8
# MEAN_QUANTILE clips this share of the values at each end.
_QUANTILE = 1e-3
# A peak is a spike if it is this multiple of the usual value.
_SPIKE = 100


@dataclass(frozen=True)
class Ranges:
    """The ranges that were chosen for one group's channels, and the noise that they are expected to cause.

    Attributes:
        steps: Each channel's distance between two neighbouring integers.
        zeros: Each channel's integer that stands for zero, which may lie outside 0 to 255.
        scales: The layers read `(x - offsets) / scales`, which has one step for all channels.
        offsets: What is taken from each channel before it is scaled.
        clipping: The noise from values outside the ranges, as a share of the signal.
        rounding: The noise from rounding the activations, as a share of the signal.
        weight_noise: The noise from rounding the readers' weights, as a share of the signal.
        is_heavy_tailed: Whether spikes within the channels, which no smoothing reaches, make most values round to zero.
        dynamic_gain: The share of the noise that a range for each token would remove.
        centres: Each channel's centre for such a range, or None if the group cannot have one.
    """

    steps: Array
    zeros: Array
    scales: Array
    offsets: Array
    clipping: float
    rounding: float
    weight_noise: float
    is_heavy_tailed: bool
    dynamic_gain: float = 0.0
    centres: Array | None = None

    @property
    def noise(self) -> float:
        """The noise from all three causes, as a share of the signal."""
        return self.clipping + self.rounding + self.weight_noise


def choose_ranges(wiring: Wiring, statistics: Mapping[Activation, Statistics], config: QuantizationConfig) -> Ranges:
    """Return the ranges for the quantizers in `wiring` that add the least error, of those the hardware allows."""
    noise = NoiseModel(wiring, statistics, half_range=config.half_range)
    return RangeOptimiser(noise, range_rules(wiring, statistics, config), config).choose()


class RangeOptimiser:
    """Finds the ranges that a noise model rates best, within given rules. It knows nothing of graphs or devices.

    Args:
        noise: Predicts the noise of any ranges.
        rules: The kinds of range that are allowed.
        config: Says how far to clip and how strongly to smooth.
    """

    def __init__(self, noise: NoiseModel, rules: RangeRules, config: QuantizationConfig) -> None:
        self._noise = noise
        self._rules = rules
        self._config = config

    def choose(self) -> Ranges:
        """Return the fixed ranges with the least expected error.

        If the group may run in dynamic INT8, the result also holds the share of that error which doing so would remove.
        """
        ranges = self._static()
        if not self._rules.may_be_dynamic:
            return ranges
        part = self._noise.parts[0]
        centres = ((part.mean if self._rules.may_shift else 0) - ranges.offsets) / ranges.scales
        reach = np.abs((part.rows - ranges.offsets) / ranges.scales - centres).max(-1)
        rounding = self._noise.rounding(ranges.scales * 2 * np.sqrt(np.square(reach).mean())).sum()
        gain = (ranges.clipping + ranges.rounding - rounding) / max(ranges.noise, TINY)
        return dataclasses.replace(ranges, dynamic_gain=max(float(gain), 0.0), centres=centres)

    def _static(self) -> Ranges:
        """Return the fixed ranges with the least noise: first each channel's width, then how far to clip."""
        low, high = self._extent()
        if self._rules.channels_are_independent:
            share = self._negative_share(low, high) if self._rules.is_symmetric else _share_of(low, high)
            widths = _floored(_widths(low, high, share), _LEAST_PER_CHANNEL)
            return self._clipped(-share * widths, widths, np.zeros_like(widths))
        share = _share_of(low.min(), high.max()) if self._rules.may_shift else self._negative_share(low, high)
        widest = _floored(_widths(low, high, share), 0).max()
        choices: list[tuple[Array, Array | None]] = [(np.full(len(low), widest), share)]
        if self._rules.by_channel:
            smoothed = list(self._smoothed(low, high))
            choices = [*choices, *smoothed] if self._config.smoothing is None else smoothed
        costs = [self._noise.rounding(widths).sum() + self._noise.weight_noise(widths) for widths, _ in choices]
        best = int(np.argmin([costs[0] * _WORTH_SMOOTHING, *costs[1:]]))
        widths, below_zero = choices[best]
        if below_zero is not None:
            return self._clipped(-below_zero * widths, widths, np.zeros_like(widths))
        # Spare room goes to each side as far as the values reach from their mean; none below a ReLU's zero.
        mean = np.concatenate([part.mean for part in self._noise.parts]).clip(low, high)
        centres = np.where(low == 0, 0, mean)
        return self._clipped(centres - _share_of(low - centres, high - centres) * widths, widths, centres)

    def _extent(self) -> tuple[Array, Array]:
        """Return the least and the greatest value that each channel's range is to hold, before clipping."""
        if self._config.ranges != "MEAN_QUANTILE":
            return self._noise.lows.min(0), np.maximum(self._noise.highs.max(0), self._unseen_peak())
        ends = [np.quantile(part.rows, [_QUANTILE, 1 - _QUANTILE], (0, 1)) for part in self._noise.parts]
        low, high = np.concatenate(ends, 1).astype(np.float64)
        # A channel that is seldom active has no quantile above zero.
        return np.where(high > low, low, self._noise.lows.mean(0)), np.where(
            high > low, high, self._noise.highs.mean(0)
        )

    def _unseen_peak(self) -> float:
        """Return the least upper limit that every channel's range must have, or -inf if there is no need for one.

        There is a need where many channels have a high peak on a single calibration sample. Such channels stand for
        classes or rare patterns. Others like them may look quiet only because no calibration sample set them off, and a
        range that fitted them would cut off just what marks the other classes.
        """
        if len(self._noise.highs) < _LEAST_FOR_PEAKS:
            return -np.inf
        second, first = np.partition(self._noise.highs * np.sqrt(self._noise.shares), -2, 0)[-2:]
        peaks = first[(first > _LONE_PEAK * second) & (second >= 0)]
        if len(peaks) < max(_LEAST_FOR_PEAKS, _SHARE_WITH_PEAKS * len(first)):
            return -np.inf
        return _LONE_PEAK * float(np.quantile(peaks, 0.9))

    def _negative_share(self, low: Array, high: Array) -> Array:
        """Return the share of a range that lies below zero, as one value for all channels, which span `low` to `high`.

        For a symmetric range it is about a half, or 0 if no value is negative.
        """
        if not self._rules.is_symmetric:
            return _share_of(low.min(), high.max())
        return np.array(0 if low.min() >= 0 else 128 / STEPS)

    def _smoothed(self, low: Array, high: Array) -> Iterator[tuple[Array, Array | None]]:
        """Yield one candidate for each strength of smoothing: each channel's range width, and the share below zero.

        Smoothing gives the channels different widths, and moves the differences into the weights. Each channel's values
        span `low` to `high`. The share is None where each channel may have its own offset.
        """
        share = None if self._rules.may_shift else self._negative_share(low, high)
        if share and not self._rules.is_symmetric:
            shares = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 160, 192]) / STEPS
            share = min(shares, key=lambda share: self._noise.rounding(_widths(low, high, share)).sum())
        needed = _floored(high - low if share is None else _widths(low, high, share), _LEAST_SMOOTHED)
        reach = _floored(self._noise.weight_reach(), _LEAST_PER_CHANNEL)
        strength = self._config.smoothing
        for powers in _POWERS if strength is None else [(strength, 1 - strength)]:
            widths = smoothing_scales(needed, reach, *powers)
            yield widths * (needed / widths).max(), share
        if strength is None:
            yield np.maximum(needed, np.median(needed)), share

    def _clipped(self, low: Array, widths: Array, centres: Array) -> Ranges:
        """Return the final `Ranges`, starting from ranges that run from `low` to `low + widths` in each channel.

        They are stretched or shrunk around `centres`, by the factor at which clipping and rounding add the least error.
        """
        factors = {"MINMAX": _FACTORS[:4], "MEAN_QUANTILE": (1.0,)}.get(self._config.ranges, _FACTORS)
        clipping = list[Array]()
        costs = list[Array]()
        # Where channels hardly vary, rounding looks worse than any clipping. So a channel's usual value is never cut.
        usual = np.concatenate([np.median(part.means, 0) for part in self._noise.parts])
        is_silent = (self._noise.lows.min(0) == 0) & (self._noise.highs.max(0) == 0)
        is_unknown = is_silent if self._rules.channels_are_independent else is_silent.all()
        for factor in factors:
            bottom = centres + (low - centres) * factor
            narrowed = widths * factor
            cuts_usual = (abs(usual - usual.clip(bottom, bottom + narrowed)) > widths / STEPS) & (factor < 1)
            clipping.append(self._noise.clipping(bottom, narrowed, ~cuts_usual))
            cost = (_TRANSFORMER_CLIPPING if self._config.transformer else 1) * clipping[-1] + self._noise.rounding(
                narrowed
            )
            costs.append(np.where(cuts_usual | (is_unknown & (factor < 1)), np.inf, cost))
            if factor < 1 and np.sum(cost) > 2 * min(one.sum() for one in costs):
                break
        best = (
            np.argmin(costs, 0)
            if self._rules.channels_are_independent
            else np.full(len(low), np.argmin(np.sum(costs, 1)))
        )
        chosen = np.array(factors)[best]
        steps = widths * chosen / STEPS
        zeros = np.rint(-(centres + (low - centres) * chosen) / steps)
        scales = np.ones(len(steps))
        offsets = np.zeros(len(steps))
        if self._rules.scales_move_to_weights:
            # A layer reads integers with one scale; and with no zero point, where its bias can take that.
            scales = steps / np.median(steps)
            offsets = -zeros * steps * self._rules.may_shift
        return Ranges(
            steps=steps,
            zeros=zeros,
            scales=scales,
            offsets=offsets,
            clipping=float(np.array(clipping)[best, np.arange(len(low))].sum()),
            rounding=float(self._noise.rounding(widths * chosen).sum()),
            weight_noise=self._noise.weight_noise(widths) + self._noise.fixed_noise,
            is_heavy_tailed=any(map(_mostly_rounds_to_zero, self._noise.parts, self._noise.by_part(steps))),
        )


def _mostly_rounds_to_zero(part: Statistics, steps: Array) -> bool:
    """Return whether spikes have made the steps so large that most nonzero values round to zero."""
    sizes = np.abs(part.rows)
    peaks = np.maximum(part.highs.max(0), -part.lows.min(0))
    if np.count_nonzero(sizes > steps / 2) * 2 >= np.count_nonzero(sizes):
        return False
    return bool(np.median(peaks) > _SPIKE * np.median(sizes[sizes > 0]))


def _share_of(low: Array, high: Array) -> Array:
    """Return the share of the range from `low` to `high` that lies below zero, as a multiple of 1/255.

    Each side of zero that has any values keeps at least 1/255.
    """
    below = np.maximum(-low, 0)
    above = np.maximum(high, 0)
    return np.asarray(
        np.rint(STEPS * below / np.maximum(below + above, 1e-300)).clip(below > 0, STEPS - (above > 0)) / STEPS
    )


def _widths(low: Array, high: Array, share: Array) -> Array:
    """Return the widths of the narrowest ranges that hold the values and have `share` of themselves below zero."""
    return np.asarray(np.maximum(np.maximum(-low, 0) / np.maximum(share, TINY), high / np.maximum(1 - share, TINY)))


def _floored(widths: Array, share: float) -> Array:
    """Return the widths, each raised to at least `share` of their median. A width of zero gets the median."""
    median = float(np.median(widths[widths > TINY])) if (widths > TINY).any() else 1.0
    return np.where(widths > TINY, np.maximum(widths, median * share), median)
