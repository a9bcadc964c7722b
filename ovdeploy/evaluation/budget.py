"""The budget, and the verdict on a drop. docs/internals.md has the method."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from ovdeploy.errors import InputError
from ovdeploy.evaluation.evidence import best_evidence, evidence_of
from ovdeploy.evaluation.harm import find_harm, summary_of
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.results import NOT_JSON
from ovdeploy.settings.budget import BudgetSettings

DEFAULT_DROP = BudgetSettings.drop
# Each test on the held-out samples is another chance to pass by luck, so the tests share one error
# rate. The first has half of it: at 95%, that is one tail of the usual two-sided interval.
TEST_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
_ROUNDING = 1e-12
# One class or column may lose five points, or five times the budget if that is more.
_PART_TOLERANCE = 0.05
_PART_BUDGETS = 5
# A loss of this much in one of them is named, however wide the budget is.
_ALWAYS_NAMED = 0.25
# A budget of this share or more lets pass the changes that a metric hardly shows.
_WIDE_BUDGET = 0.1
# The error rate of the interval that results show.
_SHOWN_TAIL = 0.05


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of testing a model on held-out samples. The defaults describe a model that was not judged.

    Attributes:
        met: True if `drop_bound` fits the budget. False if the measured drop does not, or there is a fault. None if the
            samples cannot confirm the budget, or if there were none.
        metric: The name of the metric that the budget is on.
        baseline: The original model's value of it.
        achieved: This model's value, on the same samples.
        drop: The measured loss. Positive is worse, whichever way the metric runs.
        drop_interval: The 95% interval of the true drop.
        drop_bound: The most that the true drop could be, at `confidence`.
        confidence: How sure the bound is. At 0.5 it is the measured drop.
        evidence: What the interval and the bound rest on: "metric", or a classifier's "margins".
        allowed_drop: The budget, in the metric's units.
        samples: How many samples the verdict is on.
        looks: The number of held-out tests so far, this one included.
        certain: Whether the whole interval lies on one side of the budget.
        samples_needed: If it does not, about how many held-out samples would settle that.
        is_share: Whether the metric runs from 0 to 1, so that its drops are shown in points.
        relative_drop: The drop as a share of the baseline.
        groups: How many independent groups the samples form.
        faults: Why it is a miss whatever the drop, such as a class that is lost.
        doubts: Why it is not confirmed whatever the bound, such as a class that the samples only suggest is lost.
    """

    met: bool | None = None
    metric: str | None = None
    baseline: float = math.nan
    achieved: float = math.nan
    drop: float = math.nan
    drop_interval: tuple[float, float] = (math.nan, math.nan)
    drop_bound: float = math.nan
    confidence: float = math.nan
    evidence: str | None = None
    allowed_drop: float = math.nan
    samples: int = 0
    looks: int = 0
    certain: bool = False
    samples_needed: int | None = None
    is_share: bool = False
    relative_drop: float = math.nan
    groups: int = 0
    faults: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the measured drop fits the budget, but the samples cannot show that the true drop does."""
        return self.met is None and self.metric is not None

    def without_chance(self) -> Verdict:
        """Return a copy that says the budget is certainly met, with bounds of zero on the drop.

        It is for a candidate that is the original model itself, which cannot lose anything on any sample.
        """
        return dataclasses.replace(
            self, met=True, drop_interval=(0.0, 0.0), drop_bound=0.0, certain=True, samples_needed=None, doubts=()
        )


@dataclass(frozen=True)
class Budget(BudgetSettings):
    """The most that the metric may drop, and how sure of that a verdict must be.

    Attributes:
        drop: The most that may be lost. For a metric from 0 to 1, 0.01 is one point.
        relative: Whether `drop` is a share of the original model's score.
        confidence: How sure "met" must be. At 0.5, the measured drop alone decides.
        spent: What earlier steps lost, in the metric's units, where the model before them is not at hand.
        spent_bound: The upper bound of `spent`.
    """

    spent: float = field(default=0.0, metadata=NOT_JSON)
    spent_bound: float = field(default=0.0, metadata=NOT_JSON)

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
        """Return the drop that a search should stay within.

        It lies below the budget, since a search that stops at the budget's edge misses half the time on new data.
        """
        allowed = self.allowed(scores.baseline)
        return allowed - min(allowed / 2, scores.standard_error) + _ROUNDING

    def confirmable_drop(self, scores: PairedScores, samples: int, test: int) -> float:
        """Return the largest measured drop that a held-out test on `samples` samples could still confirm.

        The model is taken to be as noisy as the one behind `scores`. `test` is the number of earlier held-out tests.
        """
        return max(self.allowed(scores.baseline) - self.margin(scores, samples, test), 0.0) + _ROUNDING

    def margin(self, scores: PairedScores, samples: int, test: int) -> float:
        """Return how far the bound of a held-out test would lie above the drop, for a model like that of `scores`."""
        return min(evidence.margin_on(samples) for evidence in evidence_of(scores, self._tail(test)))

    def judge(self, scores: PairedScores, test: int = 0) -> Verdict:
        """Return the verdict of a held-out test. `test` counts the earlier tests on the same samples."""
        allowed = self.allowed(scores.baseline)
        drop = scores.drop + self.spent
        most_spent = max(self.spent_bound, self.spent)
        left = allowed - most_spent
        kinds = evidence_of(scores, self._tail(test))
        evidence = best_evidence(kinds if self.needs_bound and drop <= allowed else kinds[:1], left)
        shown = next(one for one in evidence_of(scores, _SHOWN_TAIL * TEST_SHARES[test]) if one.name == evidence.name)
        bound = evidence.high + most_spent if self.needs_bound else drop
        faults = self.faults(scores)
        doubts = self._doubts(scores, test) if self.needs_bound and not faults else ()
        met: bool | None = drop <= allowed + _ROUNDING and not faults
        if met and (doubts or not bound <= allowed + _ROUNDING):
            met = None
        # NaN compares false, so it is a certain miss.
        certain = bool(faults) or not (doubts or evidence.low <= left < evidence.high)
        return Verdict(
            met=met,
            metric=scores.metric.name,
            baseline=scores.baseline,
            achieved=scores.achieved,
            drop=drop,
            drop_interval=(shown.low + self.spent, shown.high + most_spent),
            drop_bound=bound,
            confidence=self.confidence,
            evidence=evidence.name,
            allowed_drop=allowed,
            samples=len(scores),
            looks=test + 1,
            certain=certain,
            samples_needed=None if certain else evidence.samples_to_settle(left),
            is_share=scores.metric.is_share,
            relative_drop=drop / abs(scores.baseline) if scores.baseline else math.nan,
            groups=scores.group_count,
            faults=faults,
            doubts=doubts,
        )

    def faults(self, scores: PairedScores) -> tuple[str, ...]:
        """Return a description of each problem that fails the model however small its drop is.

        Examples are NaN outputs, a clearly harmed class, and too large a change in an output that the metric ignores.
        """
        return self._harms(scores, only_clear=True)

    def harm_to_avoid(self, scores: PairedScores) -> tuple[str, ...]:
        """Return a description of each problem, such as a harmed class, for which a search should reject the model.

        Unlike `faults`, this includes harm that the samples only suggest, since a search has few samples and can try
        again.
        """
        return self._harms(scores, only_clear=False)

    def harm_to_report(self, scores: PairedScores) -> tuple[str, ...]:
        """Return descriptions of harmed classes or columns and of changed answers, to warn of after a pass."""
        harms = summary_of(find_harm(scores, min(self._part_tolerance(scores), _ALWAYS_NAMED)))
        return (*harms, scores.hidden_change) if scores.hidden_change else harms

    def _harms(self, scores: PairedScores, *, only_clear: bool) -> tuple[str, ...]:
        if scores.fault:
            return (scores.fault,)
        harms = find_harm(scores, self._part_tolerance(scores))
        found = list(summary_of([harm for harm in harms if harm.is_clear or not only_clear]))
        # Training may change the answers for the better.
        if scores.hidden_change and self._share(scores) < _WIDE_BUDGET and not scores.is_clearly_better(0.025):
            found.append(scores.hidden_change)
        if other := scores.unscored:
            budget = self._for_unscored(scores)
            if other.drop > budget.drop + _ROUNDING:
                found.append(f"{other.metric.name}, which the metric does not read, lost {other.drop:.1%} of agreement")
            else:
                found += budget._harms(other, only_clear=only_clear)
        return tuple(found)

    def _doubts(self, scores: PairedScores, test: int) -> tuple[str, ...]:
        """Return descriptions of possible harm, such as to one class, that keeps a verdict from being confirmed."""
        doubts = self.harm_to_avoid(scores)
        if other := scores.unscored:
            most = other.interval(self._tail(test))[1]
            if not most <= self._for_unscored(scores).drop + _ROUNDING:
                doubts += (f"{other.metric.name} may have lost up to {min(most, 1):.1%} of agreement",)
        return doubts

    def _tail(self, test: int) -> float:
        """Return the probability that the drop's upper bound is wrong, in a test that follows `test` earlier ones."""
        return (1 - self.confidence if self.needs_bound else _SHOWN_TAIL) * TEST_SHARES[test]

    def _share(self, scores: PairedScores) -> float:
        """Return the allowed drop as a fraction: as it is if relative or on a 0-to-1 metric, else of the baseline."""
        return self.drop if self.relative or scores.metric.is_share else self.drop / max(abs(scores.baseline), 1e-300)

    def _for_unscored(self, scores: PairedScores) -> Budget:
        """Return the budget for lost agreement on the outputs that the metric does not read.

        It has the same drop as this one if that is a fraction, and the default drop if that is in the metric's own
        units.
        """
        is_comparable = self.relative or scores.metric.is_share
        return Budget(self.drop if is_comparable else DEFAULT_DROP, confidence=self.confidence)

    def _part_tolerance(self, scores: PairedScores) -> float:
        """Return how much of its own score one class or column may lose."""
        # Agreement counts every change as a loss, so it moves twice as far.
        return max(_PART_BUDGETS * self._share(scores), _PART_TOLERANCE * (2 if scores.metric.imitate else 1))
