"""The drop with its interval, the budget, and the verdict between them. docs/quantization.md has the method."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric, mean

_JACKKNIFE_GROUPS = 20
# Each test on the held-out samples is another chance to pass by luck, so the tests share one error
# rate. The first has half of it: at 95%, that is one tail of the usual two-sided interval.
TEST_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
_ROUNDING = 1e-12


@dataclass(frozen=True)
class PairedScores:
    """Records of the float model and of a candidate, sample by sample, in random order."""

    metric: Metric
    before: Sequence[Any]
    after: Sequence[Any]
    # What the two answered, where the evaluator kept that.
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
        # A rare error has little spread in a sample, or none, yet may be there. As in Wilson's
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


@dataclass(frozen=True)
class Verdict:
    met: bool | None
    metric: str | None
    baseline: float
    achieved: float
    drop: float
    drop_interval: tuple[float, float]
    allowed_drop: float
    samples: int
    # The number of held-out tests so far, this one included.
    looks: int
    # Whether the whole interval lies on one side of the budget; if not, about how many samples are needed.
    certain: bool
    samples_needed: int | None
    is_share: bool

    @classmethod
    def unjudged(cls) -> Verdict:
        """For a result that needed no data, and had none."""
        return cls(None, None, math.nan, math.nan, math.nan, (math.nan, math.nan), math.nan, 0, 0, False, None, False)


@dataclass(frozen=True)
class Budget:
    drop: float = 0.01
    relative: bool = False
    confidence: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.drop < math.inf:
            raise InputError(f"The budget is {self.drop}; it must be zero or more. 0.01 is one point.")
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise InputError(f"The confidence is {self.confidence}; it must be from 0.5 to below 1, such as 0.95.")

    def allowed(self, baseline: float) -> float:
        if not math.isfinite(baseline):
            raise InputError(
                f"The float model's metric is {baseline}, so no drop can be measured. "
                "Look for NaN in the labels and the model's outputs, or for too few samples of some class."
            )
        if self.relative and baseline == 0:
            raise InputError("The float model's metric is 0, so a relative budget means nothing. Leave out --relative.")
        return self.drop * abs(baseline) if self.relative else self.drop

    def aim(self, scores: PairedScores) -> float:
        """What a search should reach: one that stops at the budget's edge misses half the time on new data."""
        allowed = self.allowed(scores.baseline)
        return allowed - min(allowed / 2, scores.standard_error) + _ROUNDING

    def judge(self, scores: PairedScores, test: int = 0) -> Verdict:
        allowed = self.allowed(scores.baseline)
        interval = scores.interval(0.05 * TEST_SHARES[test])
        low, high = scores.interval((1 - self.confidence) * TEST_SHARES[test]) if self.confidence else interval
        # NaN compares false, so it is a certain miss.
        certain = not low <= allowed < high
        margin, gap = (high if scores.drop <= allowed else low) - scores.drop, allowed - scores.drop
        needed = len(scores) * (margin / gap) ** 2 if not certain and abs(gap) > _ROUNDING else math.inf
        return Verdict(
            met=(high if self.confidence else scores.drop) <= allowed + _ROUNDING,
            metric=scores.metric.name,
            baseline=scores.baseline,
            achieved=scores.achieved,
            drop=scores.drop,
            drop_interval=interval,
            allowed_drop=allowed,
            samples=len(scores),
            looks=test + 1,
            certain=certain,
            samples_needed=_round_up(needed) if math.isfinite(needed) else None,
            is_share=scores.metric.is_share,
        )


@dataclass(frozen=True)
class NoBudget(Budget):
    """The drop is measured, and decides nothing."""

    drop: float = math.inf

    def __post_init__(self) -> None:
        pass

    def aim(self, scores: PairedScores) -> float:
        return math.inf

    def judge(self, scores: PairedScores, test: int = 0) -> Verdict:
        return dataclasses.replace(super().judge(scores, test), met=None, certain=True, samples_needed=None)


def _round_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)


def format_metric(name: str) -> str:
    return {"agreement": "agreement with the float model", "map": "mAP", "miou": "mIoU"}.get(name, name)


def format_value(value: float, is_share: bool) -> str:
    return f"{value:.2%}" if is_share else f"{value:.4g}"


def format_drop(drop: float, is_share: bool) -> str:
    if not is_share:
        return f"{drop:.3g}"
    return f"{drop * 100:.2g} points" if 0 < abs(drop) < 1e-4 else f"{drop * 100:.2f} points"


class LimitReached(Exception):
    """The limit on trials or on time is reached."""


@dataclass(frozen=True)
class Limits:
    """On the time and the trials that a search may take."""

    timeout: float | None = None
    max_trials: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, limit in (("timeout", self.timeout), ("max-trials", self.max_trials)):
            if limit is not None and not limit > 0:
                raise InputError(f"--{name} is {limit}; it must be above zero.")

    @property
    def deadline(self) -> float:
        return self.started + (self.timeout or math.inf)
