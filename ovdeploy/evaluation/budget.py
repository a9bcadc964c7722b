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
from ovdeploy.tasks.metrics import Metric, Parts, mean

_JACKKNIFE_GROUPS = 20
# Each test on the held-out samples is another chance to pass by luck, so the tests share one error
# rate. The first has half of it: at 95%, that is one tail of the usual two-sided interval.
TEST_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
_ROUNDING = 1e-12
# One class or column may lose five points, or five times the budget. A loss of 25 points is always named.
_PART_TOLERANCE, _PART_BUDGETS, _ALWAYS_NAMED = 0.05, 5, 0.25
# The share of a class's samples that chance is taken to flip, where it has too few for an interval.
_CHANCE_OF_A_FLIP = 0.1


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
        margin = _with_room(margin, z, self._step / self._independence)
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


@dataclass(frozen=True)
class Harm:
    description: str
    loss: float
    is_clear: bool


def find_harm(scores: PairedScores, tolerance: float) -> list[Harm]:
    """The classes or columns that lose more than `tolerance` of their score, worst first.

    Each is tested at a level divided by their number, so that many classes do not mean many false alarms.
    """
    found = []
    for check, records in zip(scores.metric.checks, scores.checked, strict=False):
        sides = [check.parts(side) for side in records]
        size = max(int(side.part.max(initial=0)) for side in sides) + 1
        sums = [
            [np.bincount(side.part, values, size) for values in (side.numerator, side.denominator)] for side in sides
        ]
        with np.errstate(all="ignore"):
            before, after = (np.where(wholes > 0, parts / wholes, 0) for parts, wholes in sums)
        count = np.count_nonzero(sums[0][1])
        for part in np.flatnonzero((before - after > tolerance) & (sums[0][1] > 0)).tolist():
            old, new = (_by_group(side, part, scores) for side in sides)
            by_flips = _chance_of_flips(old[0], new[0]) * count if check.is_of_classes else 1.0
            is_clear = by_flips < 0.002 or _least_loss(old, new, 0.025 / count) > tolerance
            if is_clear or by_flips < 0.02:
                samples = len(np.unique(sides[0].sample[sides[0].part == part]))
                told = (
                    f"the {check.score_name} of {check.part_name(part)} falls from {before[part]:.0%} to "
                    f"{max(after[part], 0):.0%}"
                )
                found.append(Harm(f"{told}, on {samples:,} samples", before[part] - after[part], is_clear))
    return sorted(found, key=lambda harm: -harm.loss)


def _by_group(side: Parts, part: int, scores: PairedScores) -> Array:
    """One part's numerators and denominators, summed over each group."""
    rows = side.part == part
    groups = scores.group_index[side.sample[rows]]
    return np.stack(
        [np.bincount(groups, values[rows], scores.group_count) for values in (side.numerator, side.denominator)]
    )


def _least_loss(old: Array, new: Array, tail: float) -> float:
    """A lower bound on the fall of a ratio of sums, by the delta method."""
    from scipy.special import stdtrit

    loss, influence = 0.0, np.zeros(old.shape[1])
    for sign, (parts, wholes) in ((1, old), (-1, new)):
        if total := wholes.sum():
            loss += sign * parts.sum() / total
            influence += sign * (parts - wholes * parts.sum() / total) / total
    if (count := np.count_nonzero(old[1] + new[1])) < 2:
        return -math.inf
    margin = math.sqrt(float(influence @ influence) * count / (count - 1)) * float(stdtrit(count - 1, 1 - tail))
    return loss - _with_room(margin, NormalDist().inv_cdf(1 - tail), 1 / np.count_nonzero(old[1]))


def _chance_of_flips(old_hits: Array, new_hits: Array) -> float:
    """How likely chance is to take most of a class's hits from so many more groups than it gives them to."""
    from scipy.special import bdtrc

    flips = np.count_nonzero(new_hits < old_hits / 2) - np.count_nonzero(old_hits < new_hits / 2)
    return float(bdtrc(flips - 1, np.count_nonzero(old_hits), _CHANCE_OF_A_FLIP)) if flips > 0 else 1.0


def _summary(harms: Sequence[Harm]) -> tuple[str, ...]:
    more = [f"{len(harms) - 3} more classes or columns are harmed"] * (len(harms) > 3)
    return (*(harm.description for harm in harms[:3]), *more)


def _with_room(margin: float, z: float, step: float) -> float:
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
    # The drop as a share of the baseline.
    relative_drop: float
    # How many independent groups the samples form, and the interval rests on.
    groups: int
    # Why it is a miss whatever the drop, such as a class that is lost.
    faults: tuple[str, ...]

    @classmethod
    def unjudged(cls) -> Verdict:
        """For a result that needed no data, and had none."""
        return cls(
            None,
            None,
            math.nan,
            math.nan,
            math.nan,
            (math.nan, math.nan),
            math.nan,
            0,
            0,
            False,
            None,
            False,
            math.nan,
            0,
            (),
        )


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
        faults = self.faults(scores)
        return Verdict(
            met=(high if self.confidence else scores.drop) <= allowed + _ROUNDING and not faults,
            metric=scores.metric.name,
            baseline=scores.baseline,
            achieved=scores.achieved,
            drop=scores.drop,
            drop_interval=interval,
            allowed_drop=allowed,
            samples=len(scores),
            looks=test + 1,
            certain=certain or bool(faults),
            samples_needed=_round_up(needed) if math.isfinite(needed) and not faults else None,
            is_share=scores.metric.is_share,
            relative_drop=scores.drop / abs(scores.baseline) if scores.baseline else math.nan,
            groups=scores.group_count,
            faults=faults,
        )

    def faults(self, scores: PairedScores) -> tuple[str, ...]:
        """What is a miss whatever the drop: numbers that are not finite, or a clearly harmed class or column."""
        if scores.fault:
            return (scores.fault,)
        return _summary([harm for harm in find_harm(scores, self._part_tolerance(scores)) if harm.is_clear])

    def doubts(self, scores: PairedScores) -> tuple[str, ...]:
        """Harm that the samples only suggest, or that a wide budget lets pass."""
        return _summary(find_harm(scores, min(self._part_tolerance(scores), _ALWAYS_NAMED)))

    def concerns(self, scores: PairedScores) -> tuple[str, ...]:
        """What a search should avoid. It has fewer samples and can try again, so suggested harm counts too."""
        return (scores.fault,) if scores.fault else _summary(find_harm(scores, self._part_tolerance(scores)))

    def _part_tolerance(self, scores: PairedScores) -> float:
        """What one class or column may lose of its own score."""
        share = self.drop if self.relative or scores.metric.is_share else self.drop / max(abs(scores.baseline), 1e-300)
        # Agreement counts every change as a loss, so it moves twice as far.
        return max(_PART_BUDGETS * share, _PART_TOLERANCE * (2 if scores.metric.imitate else 1))


@dataclass(frozen=True)
class NoBudget(Budget):
    """The drop is measured, and decides nothing."""

    drop: float = math.inf

    def __post_init__(self) -> None:
        pass

    def aim(self, scores: PairedScores) -> float:
        return math.inf

    def judge(self, scores: PairedScores, test: int = 0) -> Verdict:
        return dataclasses.replace(
            super().judge(scores, test), met=False if scores.fault else None, certain=True, samples_needed=None
        )


def _round_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)


def format_metric(name: str) -> str:
    usual = {"map": "mAP", "miou": "mIoU", "r2": "R²", "psnr": "PSNR in dB", "ssim": "SSIM", "dice": "Dice"}
    usual |= {"map50": "mAP at IoU 0.5", "mask-map": "mask mAP"}
    usual |= {"spearman": "Spearman", "ndcg": "nDCG@10", "mrr": "MRR@10", "recall": "recall@10"}
    usual |= {"recall100": "recall@100", "wer": "WER", "cer": "CER", "exact-match": "exact match"}
    return "agreement with the float model" if name == "agreement" else usual.get(name, name)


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


def format_ratio(ratio: float) -> str:
    return f"{ratio:.0%} of" if ratio < 2 else f"{ratio:,.0f} times"


def format_change(baseline: float, achieved: float) -> str:
    """The relative change of a metric that has no fixed range."""
    if not baseline or not math.isfinite(achieved):
        return "no ratio"
    change = (achieved - baseline) / abs(baseline)
    return f"{change:+.1%}" if change < 9 else f"{change + 1:,.0f} times the baseline"
