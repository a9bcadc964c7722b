"""Gathers statistics of a tensor's values over many runs, in one pass and in constant memory."""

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
    """A histogram of a tensor's values.

    Attributes:
        edges: The edges of the bins, one more than there are bins.
        counts: The number of values from each edge up to the next.
    """

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class OutlierChannel:
    """A channel whose values are far larger than those of the other channels.

    Attributes:
        channel: Its index.
        peak: Its largest magnitude.
        ratio: How many times the median channel's peak that is.
    """

    channel: int
    peak: float
    ratio: float


@dataclass(frozen=True)
class Statistics:
    """The statistics of a tensor's finite values, over all samples.

    Attributes:
        min: The least value.
        max: The greatest value.
        mean: The mean.
        std: The standard deviation.
        sparsity: The share of the values that are zero.
        not_finite: The number of NaN and infinite values, which the other fields leave out.
        outlier_channels: The channels whose peak is ten times the median channel's or more, largest first.
        histogram: How the values are distributed.
    """

    min: float
    max: float
    mean: float
    std: float
    sparsity: float
    not_finite: int
    outlier_channels: tuple[OutlierChannel, ...]
    histogram: Histogram = field(repr=False)


class Tally:
    """Gathers the statistics of one tensor, batch by batch. With a `channel_axis`, it finds outlier channels too."""

    def __init__(self, channel_axis: int | None) -> None:
        self._axis = channel_axis
        self._count = 0
        self._zeros = 0
        self._not_finite = 0
        self._low = math.inf
        self._high = -math.inf
        self._mean = 0.0
        self._squares = 0.0
        self._peaks: Array | None = None
        # The bins cover -reach to reach. It is a power of two, so that widening merges whole bins.
        self._reach = 2.0**-100
        self._bins = np.zeros(_FINE_BINS, np.int64)

    def add(self, tensor: Array) -> None:
        """Count one more batch of the tensor's values."""
        tensor = tensor.astype(np.float32, copy=False)
        values = tensor.ravel()
        finite = np.isfinite(tensor)
        if not finite.all():
            values = tensor[finite]
            tensor = np.where(finite, tensor, 0)
            self._not_finite += tensor.size - values.size
        if not values.size:
            return
        self._low = min(self._low, float(values.min()))
        self._high = max(self._high, float(values.max()))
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
        mean = float(centred.mean())
        total = self._count + values.size
        centred -= mean
        shift = mean - self._mean
        self._squares += float(np.einsum("i,i", centred, centred)) + shift**2 * self._count * values.size / total
        self._mean = self._mean + shift * values.size / total
        self._count = total

    def _add_to_bins(self, values: Array) -> None:
        half = _FINE_BINS // 2
        peak = max(-self._low, self._high)
        if peak >= self._reach:
            reach = math.ldexp(1, math.frexp(peak)[1])
            merged = np.floor(np.arange(-half, half) * (self._reach / reach)).astype(np.int64) + half
            self._reach = reach
            self._bins = np.bincount(merged, self._bins, _FINE_BINS).astype(np.int64)
        places = np.floor(values * np.float32(half / self._reach)).astype(np.intp) + half
        self._bins += np.bincount(places, minlength=_FINE_BINS)

    def statistics(self) -> Statistics:
        """Return the statistics of all the values that were added so far."""
        if not self._count:
            return Statistics(
                min=math.nan,
                max=math.nan,
                mean=math.nan,
                std=math.nan,
                sparsity=math.nan,
                not_finite=self._not_finite,
                outlier_channels=(),
                histogram=Histogram((), ()),
            )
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
        width = math.ceil((last - first + 1) / _SHOWN_BINS)
        counts = np.add.reduceat(self._bins[first : last + 1], np.arange(0, last - first + 1, width))
        edges = (first - _FINE_BINS // 2 + width * np.arange(len(counts) + 1)) * (2 * self._reach / _FINE_BINS)
        return Histogram(tuple(edges.tolist()), tuple(counts.tolist()))
