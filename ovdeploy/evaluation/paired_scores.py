"""Two models' scores on the same samples, and the drop with its interval. docs/quantization.md has the method."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric, mean

_JACKKNIFE_GROUPS = 20


@dataclass(frozen=True)
class PairedScores:
    """Records of the float model and of a candidate, sample by sample, in random order."""

    metric: Metric
    before: Sequence[Any]
    after: Sequence[Any]
    # What the two answered, where the evaluator kept that.
    answers: Sequence[tuple[Answer, Answer]] = ()
    # Each sample's group, where some are related. A group counts as one draw, however many samples it has.
    groups: Array | None = None
    # For each of the metric's checks, the float model's records and the candidate's.
    checked: Sequence[tuple[Sequence[Any], Sequence[Any]]] = ()
    # The samples on which only the candidate gives NaN or infinity.
    not_finite: int = 0
    # Each sample's place in the data.
    indices: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.before)

    @functools.cached_property
    def baseline(self) -> float:
        return self.metric.value(self.before)

    @functools.cached_property
    def achieved(self) -> float:
        """NaN where the outputs or the value are not finite, so that no comparison can pass it."""
        value = math.nan if self.not_finite else self.metric.value(self.after)
        return value if math.isfinite(value) else math.nan

    @property
    def fault(self) -> str | None:
        if self.not_finite:
            return f"its outputs hold NaN or infinity on {self.not_finite:,} of {len(self):,} samples"
        return f"its {self.metric.name} is NaN or infinite" if math.isnan(self.achieved) else None

    @functools.cached_property
    def group_index(self) -> Array:
        """Each sample's group, counted from 0."""
        return np.arange(len(self)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @property
    def group_count(self) -> int:
        return int(self.group_index.max(initial=-1)) + 1

    @functools.cached_property
    def _independence(self) -> float:
        """The share of the samples that count as independent, if those of a group all change together (Kish)."""
        return len(self) / float(np.square(np.bincount(self.group_index)).sum())

    @property
    def drop(self) -> float:
        """Positive is worse, whichever way the metric runs."""
        return self._sign * (self.baseline - self.achieved) + 0.0

    @property
    def standard_error(self) -> float:
        return self._spread[0]

    def interval(self, tail: float) -> tuple[float, float]:
        """Bounds on the true drop, each of which is wrong with probability `tail`."""
        if self.fault:
            return math.nan, math.nan
        z = NormalDist().inv_cdf(1 - tail)
        if self.metric.value is mean and all(isinstance(record, bool) for record in self.before):
            before, after = np.array(self.before), np.array(self.after)
            counts = (before & ~after).sum(), (after & ~before).sum(), len(self)
            lost, gained, count = (float(count) * self._independence for count in counts)
            return _tango(lost, gained, count, z)
        from scipy.special import stdtrit

        error, freedom = self._spread
        margin = error * float(stdtrit(freedom, 1 - tail)) if freedom else math.inf
        margin = with_room(margin, z, self._step / self._independence)
        return self.drop - margin, self.drop + margin

    @property
    def _step(self) -> float:
        """The most that one sample can be expected to move the drop."""
        if self.metric.step:
            return self.metric.step(self.before)
        if self.metric.is_share and not self.metric.is_gradual:
            return 1 / len(self)
        if self.metric.value is not mean:
            return abs(self.baseline) / len(self)
        return float(np.abs(self._differences - self._differences.mean()).max()) / len(self)

    @functools.cached_property
    def _differences(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(np.array(self.before, float) - np.array(self.after, float))

    @property
    def _sign(self) -> int:
        return 1 if self.metric.higher_is_better else -1

    @functools.cached_property
    def _spread(self) -> tuple[float, int]:
        """The drop's standard error, and its degrees of freedom."""
        count = self.group_count
        if count < 2:
            return math.inf, 0
        if self.metric.value is mean:
            sums = np.bincount(self.group_index, self._differences - self._differences.mean())
            return math.sqrt(float(sums @ sums) * count / (count - 1)) / len(self), count - 1
        # Pooled metrics such as mAP have no value for one sample: leave out one group at a time.
        groups = min(_JACKKNIFE_GROUPS, count)
        drops = []
        for group in range(groups):
            kept = np.flatnonzero(self.group_index % groups != group).tolist()
            before, after = (value_on_part(self.metric, [side[i] for i in kept]) for side in (self.before, self.after))
            drops.append(before - after)
        if not np.isfinite(drops).all():
            # The value hangs on a single group of samples, so nothing can be said of its spread.
            return math.inf, 0
        return math.sqrt((groups - 1) * float(np.var(drops))), groups - 1


def with_room(margin: float, z: float, step: float) -> float:
    """A rare error shows little spread, or none. As in Wilson's interval, leave room for a few more such steps."""
    room = z * z * step / 2
    return room + math.hypot(room, margin)


def value_on_part(metric: Metric, records: Sequence[Any]) -> float:
    """NaN where a part of the data is too little for the metric, as when it lacks a class."""
    try:
        return metric.value(records)
    except InputError:
        return math.nan


def _tango(lost: float, gained: float, count: float, z: float) -> tuple[float, float]:
    """Tango's score interval for paired proportions, which holds when few samples changed or none did."""

    def score(drop: float) -> float:
        linear = (2 * count - lost + gained) * drop - lost - gained
        root = math.sqrt(max(linear**2 + 8 * count * gained * drop * (1 - drop), 0))
        variance = count * (2 * (root - linear) / (4 * count) + drop * (1 - drop))
        return (lost - gained - count * drop) / math.sqrt(max(variance, 1e-300))

    def solve(target: float, low: float, high: float) -> float:
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if score(middle) > target else (low, middle)
        return (low + high) / 2

    measured = (lost - gained) / count
    return solve(z, -1, measured), solve(-z, measured, 1)
