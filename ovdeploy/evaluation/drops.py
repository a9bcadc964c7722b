"""The drop between two models on the same samples, and how far chance could have moved it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ovdeploy.evaluation.metric import Metric, mean

_JACKKNIFE_GROUPS = 20


@dataclass(frozen=True)
class PairedScores:
    """Records of the float model and of a candidate, sample by sample, in random order."""

    metric: Metric
    before: Sequence[Any]
    after: Sequence[Any]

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
        if self.metric.is_share:
            # Models that happen to agree on every sample have no spread, yet are not known to be equal.
            margin = max(margin, z * z / (len(self) + z * z))
        return self.drop - margin, self.drop + margin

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
            with np.errstate(invalid="ignore"):
                differences = np.array(self.before, float) - np.array(self.after, float)
                return float(differences.std(ddof=1) / math.sqrt(count)), count - 1
        # Pooled metrics such as mAP have no value for one sample: leave out one group at a time.
        groups = min(_JACKKNIFE_GROUPS, count)
        drops = []
        for group in range(groups):
            kept = [index for index in range(count) if index % groups != group]
            before, after = (self.metric.value([side[i] for i in kept]) for side in (self.before, self.after))
            drops.append(before - after)
        return math.sqrt((groups - 1) * float(np.var(drops))), groups - 1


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
