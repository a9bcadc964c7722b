"""The drop between two models on the same samples, and how far chance could have moved it."""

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
    # What the two answered, where the referee kept that.
    answers: Sequence[tuple[Answer, Answer]] = ()

    def __len__(self) -> int:
        return len(self.before)

    @functools.cached_property
    def baseline(self) -> float:
        return self.metric.value(self.before)

    @functools.cached_property
    def achieved(self) -> float:
        return self.metric.value(self.after)

    @property
    def drop(self) -> float:
        """Positive is worse, whichever way the metric runs."""
        return self._sign * (self.baseline - self.achieved) + 0.0

    @property
    def standard_error(self) -> float:
        return self._spread[0]

    def interval(self, tail: float) -> tuple[float, float]:
        """Bounds on the true drop, each of which is wrong with probability `tail`."""
        z = NormalDist().inv_cdf(1 - tail)
        if self.metric.value is mean and all(isinstance(record, bool) for record in self.before):
            before, after = np.array(self.before), np.array(self.after)
            return _tango(int((before & ~after).sum()), int((after & ~before).sum()), len(self), z)
        from scipy.special import stdtrit

        error, freedom = self._spread
        margin = error * float(stdtrit(freedom, 1 - tail)) if freedom else math.inf
        # Damage that is rare has little spread in a sample, or none, yet may be there. As in Wilson's
        # interval, leave room for a few more of the worst samples.
        room = z * z * self._step / 2
        margin = room + math.hypot(room, margin)
        return self.drop - margin, self.drop + margin

    @property
    def _step(self) -> float:
        """The most that one sample can be expected to move the drop."""
        if self.metric.step:
            return self.metric.step(self.before)
        if self.metric.is_share:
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
        count = len(self)
        if count < 2:
            return math.inf, 0
        if self.metric.value is mean:
            return float(self._differences.std(ddof=1) / math.sqrt(count)), count - 1
        # Pooled metrics such as mAP have no value for one sample: leave out one group at a time.
        groups = min(_JACKKNIFE_GROUPS, count)
        drops = []
        for group in range(groups):
            kept = [index for index in range(count) if index % groups != group]
            before, after = (value_on_part(self.metric, [side[i] for i in kept]) for side in (self.before, self.after))
            drops.append(before - after)
        if not np.isfinite(drops).all():
            # The value hangs on a single group of samples, so nothing can be said of its spread.
            return math.inf, 0
        return math.sqrt((groups - 1) * float(np.var(drops))), groups - 1


def value_on_part(metric: Metric, records: Sequence[Any]) -> float:
    """NaN where a part of the data is too little for the metric, as when it lacks a class."""
    try:
        return metric.value(records)
    except InputError:
        return math.nan


def _tango(lost: int, gained: int, count: int, z: float) -> tuple[float, float]:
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
