"""Two models' scores on the same samples, and the drop with its interval. docs/internals.md has the method."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.evaluation.margin_evidence import MarginEvidence
from ovdeploy.signature import Array
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.margins import TopClasses
from ovdeploy.tasks.metrics import Metric, mean

_JACKKNIFE_GROUPS = 20
# The chance that a normal value lies more than one standard error above its mean.
_ONE_ERROR_TAIL = 0.16
# A range that clips a long tail gives squared errors of which the next may be this many times the worst so far.
_NEXT_OUTLIER = 10
# The true drops by a metric and by its steadier form are taken to differ by about this share.
_STEADIER_BIAS = 0.5
# One more sample is taken to lose at most this share of its score by the steadier form.
_STEADIER_STEP = 0.1


@dataclass(frozen=True)
class PairedScores:
    """The metric's per-sample records for the float model (`before`) and a candidate (`after`) on the same samples.

    It computes both models' scores from them, and the drop with its confidence interval.
    """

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
    # Each sample's top classes under both models, where the metric has them.
    top_classes: Sequence[tuple[TopClasses, TopClasses]] = ()
    # The same samples by the metric of the outputs that this one does not read.
    unscored: PairedScores | None = None
    # A harmful change in the answers that the metric hardly shows.
    hidden_change: str | None = None

    def __len__(self) -> int:
        return len(self.before)

    @functools.cached_property
    def baseline(self) -> float:
        return self.metric.value(self.before)

    @functools.cached_property
    def achieved(self) -> float:
        """The candidate's value of the metric. It is NaN if the outputs are not finite, so that no budget passes it."""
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
        """How much worse the candidate's value is than the float model's. Positive is worse for every metric."""
        return self._sign * (self.baseline - self.achieved) + 0.0

    @property
    def standard_error(self) -> float:
        return self._spread[0]

    @functools.cached_property
    def margins(self) -> MarginEvidence | None:
        """A less noisy estimate of a classifier's drop, from its logit margins.

        It is None if the metric has no top classes, the candidate's score is not finite, or the labels contradict it.
        """
        if not self.top_classes or self.fault:
            return None
        evidence = MarginEvidence(self.top_classes, self.group_index)
        return None if evidence.is_contradicted else evidence

    @property
    def estimate(self) -> float:
        """The drop as a classifier's margins or the metric's steadier form estimate it; or else the measured drop.

        It has less noise, and steers searches among models that were not trained on labels.
        """
        if self.margins:
            return self.margins.estimate
        return self._steadied[0] if self._steadied else self.drop

    @functools.cached_property
    def _steadied(self) -> tuple[float, float] | None:
        """An estimate of the drop by the metric's steadier form, and its standard error; None if there is no such form.

        The measured drop counts for more as its own noise falls below the bias that the steadier form may have.
        """
        if self.metric.steadier is None or self.fault:
            return None
        steady = replace(self, metric=replace(self.metric, value=self.metric.steadier, steadier=None))
        if not math.isfinite(steady.standard_error + self.standard_error):
            return None
        error = math.hypot(steady.standard_error, _STEADIER_STEP * abs(self.baseline) / len(self))
        own_error = math.hypot(self.standard_error, self._gradual_step)
        bias = _STEADIER_BIAS * max(abs(steady.drop), error)
        weight = bias**2 / (bias**2 + own_error**2) if bias else 0.0
        return steady.drop + weight * (self.drop - steady.drop), error + weight * (own_error - error)

    @property
    def tightest(self) -> PairedScores:
        """These scores, or those by a further metric that shares their budget and has lost more."""
        other = self.unscored.tightest if self.unscored and self.metric.is_share else None
        return other if other and other.estimate > self.estimate else self

    @property
    def error_of_estimate(self) -> float:
        """The standard error of `estimate`. It is above zero even where no sample has changed."""
        if self.margins:
            low, high = self.margins.interval(_ONE_ERROR_TAIL)
            return (high - low) / 2
        return self._steadied[1] if self._steadied else math.hypot(self.standard_error, self._gradual_step)

    @functools.cached_property
    def unseen_step(self) -> float:
        """How far the drop could move if one more group of samples, on which the candidate fails badly, were added."""
        step = self._step
        if self.metric.largest_change and not self.fault:
            step = max(step, _NEXT_OUTLIER * self.metric.largest_change(self.before, self.after))
        return step / self._independence

    def interval(self, tail: float, *, expects_ruin: bool = True) -> tuple[float, float]:
        """Return bounds on the true drop, each of which is wrong with probability `tail`.

        With `expects_ruin`, the upper one allows for rare samples that are wholly lost, even if the metric moves by
        degrees on all that were seen.
        """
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
        gradual_step = self._gradual_step / self._independence
        below = with_room(margin, z, gradual_step)
        above = with_room(margin, z, self.unseen_step if expects_ruin else gradual_step)
        return self.drop - below, self.drop + above

    def is_clearly_better(self, tail: float) -> bool:
        """Return whether the candidate beats the float model, with a chance of `tail` to say so wrongly."""
        return self.interval(tail, expects_ruin=False)[1] < 0

    @property
    def _gradual_step(self) -> float:
        """The most that one more sample could move the drop, if it is like those seen and not ruined."""
        if self.metric.is_share and not self.metric.is_gradual:
            return self._step
        return self._largest_difference if self.metric.value is mean else abs(self.baseline) / len(self)

    @functools.cached_property
    def _step(self) -> float:
        """The most that one more sample could move the drop, if the candidate ruins it."""
        whole = abs(self.baseline) / len(self)
        if self.metric.step:
            return max(self.metric.step(self.before), whole)
        if self.metric.is_share:
            return 1 / len(self)
        if self.metric.value is not mean:
            return whole
        # An error may double. A score such as PSNR has no level at which a sample is wholly lost.
        return max(self._largest_difference, 0.0 if self.metric.higher_is_better else whole)

    @property
    def _largest_difference(self) -> float:
        """The most that any one of these samples moves the drop, for a metric that is a mean."""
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
    """Widen an interval's margin to allow for a few more samples that each move the value by `step`.

    A rare error shows little spread, or none. Wilson's interval allows for that in the same way.
    """
    room = z * z * step / 2
    return room + math.hypot(room, margin)


def value_on_part(metric: Metric, records: Sequence[Any]) -> float:
    """Return the metric's value on some of the samples, or NaN if they are too few, as when a class is missing."""
    try:
        return metric.value(records)
    except InputError:
        return math.nan


def _tango(lost: float, gained: float, count: float, z: float) -> tuple[float, float]:
    """Return Tango's score interval for a difference of paired shares. It holds even when no sample changed."""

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
