"""Statistics of a tensor's values over many runs, in one pass and in constant memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ovdeploy.signature import Array

# A channel is an outlier if its peak is this many times that of the median channel.
OUTLIER_RATIO = 10
_FINE_BINS = 8192
_SHOWN_BINS = 64


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values lie from `edges[i]` up to `edges[i + 1]`."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class OutlierChannel:
    channel: int
    peak: float
    # Over the median channel's peak.
    ratio: float


@dataclass(frozen=True)
class Statistics:
    """NaN and infinite values are counted in `not_finite`, and left out of the rest."""

    min: float
    max: float
    mean: float
    std: float
    sparsity: float
    not_finite: int
    outlier_channels: tuple[OutlierChannel, ...]
    histogram: Histogram = field(repr=False)


class Tally:
    def __init__(self, channel_axis: int | None) -> None:
        self._axis = channel_axis
        self._count = self._zeros = self._not_finite = 0
        self._low, self._high, self._mean, self._squares = math.inf, -math.inf, 0.0, 0.0
        self._peaks: Array | None = None
        # The bins cover -reach to reach. It is a power of two, so that widening merges whole bins.
        self._reach, self._bins = 2.0**-100, np.zeros(_FINE_BINS, np.int64)

    def add(self, tensor: Array) -> None:
        tensor = tensor.astype(np.float32, copy=False)
        values, finite = tensor.ravel(), np.isfinite(tensor)
        if not finite.all():
            values, tensor = tensor[finite], np.where(finite, tensor, 0)
            self._not_finite += tensor.size - values.size
        if not values.size:
            return
        self._low, self._high = min(self._low, float(values.min())), max(self._high, float(values.max()))
        self._zeros += int(np.count_nonzero(values == 0))
        self._add_moments(values)
        self._add_to_bins(values)
        if self._axis is not None:
            others = tuple(axis for axis in range(tensor.ndim) if axis != self._axis % tensor.ndim)
            peaks = np.abs(tensor).max(others)
            self._peaks = peaks if self._peaks is None else np.maximum(self._peaks, peaks)

    def _add_moments(self, values: Array) -> None:
        # Chan's merge: a running sum of squares would cancel out where the mean is large.
        centred = values.astype(np.float64)
        mean, total = float(centred.mean()), self._count + values.size
        centred -= mean
        shift = mean - self._mean
        self._squares += float(np.einsum("i,i", centred, centred)) + shift**2 * self._count * values.size / total
        self._mean, self._count = self._mean + shift * values.size / total, total

    def _add_to_bins(self, values: Array) -> None:
        half, peak = _FINE_BINS // 2, max(-self._low, self._high)
        if peak >= self._reach:
            reach = math.ldexp(1, math.frexp(peak)[1])
            merged = np.floor(np.arange(-half, half) * (self._reach / reach)).astype(np.int64) + half
            self._reach, self._bins = reach, np.bincount(merged, self._bins, _FINE_BINS).astype(np.int64)
        places = np.floor(values * np.float32(half / self._reach)).astype(np.intp) + half
        self._bins += np.bincount(places, minlength=_FINE_BINS)

    def statistics(self) -> Statistics:
        if not self._count:
            return Statistics(math.nan, math.nan, math.nan, math.nan, math.nan, self._not_finite, (), Histogram((), ()))
        return Statistics(
            min=self._low,
            max=self._high,
            mean=self._mean,
            std=math.sqrt(self._squares / self._count),
            sparsity=self._zeros / self._count,
            not_finite=self._not_finite,
            outlier_channels=self._outliers(),
            histogram=self._histogram(),
        )

    def _outliers(self) -> tuple[OutlierChannel, ...]:
        peaks = self._peaks
        if peaks is None or not peaks.any():
            return ()
        # Dead channels would make every live one an outlier.
        ratios = peaks / np.quantile(peaks[peaks > 0], 0.5, method="lower")
        largest = np.argsort(-ratios, kind="stable")[: np.count_nonzero(ratios >= OUTLIER_RATIO)]
        return tuple(OutlierChannel(int(index), float(peaks[index]), float(ratios[index])) for index in largest)

    def _histogram(self) -> Histogram:
        first, last = np.flatnonzero(self._bins)[[0, -1]]
        width = -(-(last - first + 1) // _SHOWN_BINS)
        counts = np.add.reduceat(self._bins[first : last + 1], np.arange(0, last - first + 1, width))
        edges = (first - _FINE_BINS // 2 + width * np.arange(len(counts) + 1)) * (2 * self._reach / _FINE_BINS)
        return Histogram(tuple(edges.tolist()), tuple(counts.tolist()))
