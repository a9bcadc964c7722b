"""The budget, and the verdict on a drop. docs/quantization.md has the method."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ovdeploy.errors import InputError
from ovdeploy.evaluation.harm import find_harm, summary_of
from ovdeploy.evaluation.paired_scores import PairedScores

# Each test on the held-out samples is another chance to pass by luck, so the tests share one error
# rate. The first has half of it: at 95%, that is one tail of the usual two-sided interval.
TEST_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
_ROUNDING = 1e-12
# One class or column may lose five points, or five times the budget. A loss of 25 points is always named.
_PART_TOLERANCE, _PART_BUDGETS, _ALWAYS_NAMED = 0.05, 5, 0.25


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of testing a model on held-out samples. The defaults describe a model that was not judged."""

    # True if `drop_bound` fits the budget, and False if the measured drop does not or there is a fault.
    # None if the samples cannot confirm the budget, or if there were no samples.
    met: bool | None = None
    metric: str | None = None
    baseline: float = math.nan
    achieved: float = math.nan
    # As measured on the samples. Positive is worse, whichever way the metric runs.
    drop: float = math.nan
    # The 95% interval of the true drop.
    drop_interval: tuple[float, float] = (math.nan, math.nan)
    # The most that the true drop could be, at `confidence`.
    drop_bound: float = math.nan
    confidence: float = math.nan
    # What the interval and the bound rest on: one of the names in `evidence.py`.
    evidence: str | None = None
    allowed_drop: float = math.nan
    samples: int = 0
    # The number of held-out tests so far, this one included.
    looks: int = 0
    # Whether the whole interval lies on one side of the budget; if not, about how many samples are needed.
    certain: bool = False
    samples_needed: int | None = None
    is_share: bool = False
    # The drop as a share of the baseline.
    relative_drop: float = math.nan
    # How many independent groups the samples form, and the interval rests on.
    groups: int = 0
    # Why it is a miss whatever the drop, such as a class that is lost.
    faults: tuple[str, ...] = ()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the measured drop fits the budget, but the samples cannot show that the true drop does."""
        return self.met is None and self.metric is not None and math.isfinite(self.allowed_drop)


@dataclass(frozen=True)
class Budget:
    """The most that the metric may drop, and how sure of that a verdict must be."""

    drop: float = 0.01
    relative: bool = False
    # At 0.5, the measured drop alone decides.
    confidence: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.drop < math.inf:
            raise InputError(f"The budget is {self.drop}; it must be zero or more. 0.01 is one point.")
        if not 0.5 <= self.confidence < 1:
            raise InputError(f"The confidence is {self.confidence}; it must be from 0.5 to below 1, such as 0.95.")

    @property
    def needs_bound(self) -> bool:
        """Whether the drop's upper bound must fit, and not only the measured drop."""
        return self.confidence > 0.5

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
        low, high = scores.interval((1 - self.confidence) * TEST_SHARES[test]) if self.needs_bound else interval
        # NaN compares false, so it is a certain miss.
        certain = not low <= allowed < high
        margin, gap = (high if scores.drop <= allowed else low) - scores.drop, allowed - scores.drop
        needed = len(scores) * (margin / gap) ** 2 if not certain and abs(gap) > _ROUNDING else math.inf
        faults = self.faults(scores)
        bound = high if self.needs_bound else scores.drop
        met: bool | None = scores.drop <= allowed + _ROUNDING and not faults
        if met and not bound <= allowed + _ROUNDING:
            met = None
        return Verdict(
            met=met,
            drop_bound=bound,
            confidence=self.confidence,
            evidence="metric",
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
        return summary_of([harm for harm in find_harm(scores, self._part_tolerance(scores)) if harm.is_clear])

    def harm_to_report(self, scores: PairedScores) -> tuple[str, ...]:
        """Harm that the samples only suggest, or that a wide budget lets pass."""
        return summary_of(find_harm(scores, min(self._part_tolerance(scores), _ALWAYS_NAMED)))

    def harm_to_avoid(self, scores: PairedScores) -> tuple[str, ...]:
        """What a search should avoid. It has fewer samples and can try again, so suggested harm counts too."""
        return (scores.fault,) if scores.fault else summary_of(find_harm(scores, self._part_tolerance(scores)))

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
