"""Runs the trials of the precision search, and decides which graphs the search samples accept."""

from __future__ import annotations

import math
from typing import Any

from ovdeploy import journal
from ovdeploy.calibration.backend import Backend
from ovdeploy.compression.results import Trial
from ovdeploy.evaluation.distance import Distance
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.evaluation.limits import Limits
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.search.precision.quantized_graph import QuantizedGraph

# After a miss, only luck would pass a graph with the same output error. The next must cut it to this share.
_AFTER_A_MISS = 0.85
# The same, after each miss on the held-out samples.
_AFTER_A_REJECTION = (0.7, 0.5, 0.25, 0.25)
# After a miss, the next graph aims to keep a share of the output error that lies between these two.
_LEAST_ERROR_KEPT = 0.3
_MOST_ERROR_KEPT = 0.7


class Judge:
    """Scores graphs on the search samples, accepts or refuses each, and keeps a record of these trials.

    It gives no verdict: an accepted graph is only worth a test on the held-out samples.

    Attributes:
        backend: Compiles the graphs.
        evaluator: Holds the samples and the budget.
        limits: The most time and trials that the search may take.
        trials: The trials so far, in order.
        closest: The graph with the smallest output error so far.
    """

    def __init__(self, backend: Backend[Any], evaluator: Evaluator, limits: Limits) -> None:
        self.backend = backend
        self.evaluator = evaluator
        self.limits = limits
        self.trials: list[Trial] = []
        self.closest: QuantizedGraph | None = None
        # Only a graph whose output error is below this is scored.
        self._ceiling = math.inf
        # The allowed drop as a share of the last one that missed.
        self._allowed_share = 1.0
        # The most drop that a unit of output error is taken to cause, from the first trial.
        self._drop_per_error = math.inf

    def check_limits(self) -> None:
        """Raise `LimitReached` if the search has used up its time or its trials."""
        self.limits.check(len(self.trials))

    def error_to_keep(self) -> float:
        """Return the share of the last miss's output error that the next graph may keep and still meet the budget.

        This takes the drop to be roughly in step with the output error.
        """
        return min(max(self._allowed_share / 2, _LEAST_ERROR_KEPT), _MOST_ERROR_KEPT)

    def run(self, graph: QuantizedGraph, *, ignore_limits: bool = False) -> Trial:
        """Build and score `graph`, and return the record of that trial.

        `ignore_limits` is for a graph whose calibration may just have used up the time.
        """
        if not ignore_limits:
            self.check_limits()
        evaluator = self.evaluator
        engine = self.backend.compile(graph.build())
        distance = evaluator.distance(engine)
        if distance.divergence > self._ceiling:
            return self.record(graph, distance, None, accepted=False)
        scores = evaluator.screen(engine, graph.title)
        faults = evaluator.budget.harm_to_avoid(scores)
        is_whole = len(scores) == len(evaluator.search_samples)
        accepted = is_whole and not faults and self._is_safe(distance, scores)
        if not accepted:
            self.note_miss(distance, scores)
        return self.record(graph, distance, scores, faults, accepted=accepted)

    def _is_safe(self, distance: Distance, scores: PairedScores) -> bool:
        """Return whether a graph's drop on the search samples is small enough to accept it.

        It is if it lies within the evaluator's aim. A few answers flip under any noise at all, so a drop of up to one
        standard error over the budget also passes, if the graph's output error predicts a drop within the aim.
        """
        budget = self.evaluator.budget
        aim = self.evaluator.aim(scores)
        is_near = scores.estimate <= budget.allowed(scores.baseline) + scores.standard_error
        return scores.estimate <= aim or (is_near and self._drop_per_error * distance.divergence <= aim)

    def note_miss(self, distance: Distance, scores: PairedScores) -> None:
        """Remember how far a graph missed the budget, from which `error_to_keep` and later acceptances are worked out.

        `scores` must be on search samples only, since they steer the search.
        """
        allowed = self._budget_for(scores)
        self._allowed_share = allowed / scores.estimate if scores.estimate > 0 else math.inf
        if not self.trials and distance.divergence > 0:
            self._drop_per_error = (max(scores.estimate, allowed) + scores.standard_error) / distance.divergence

    def record(
        self,
        graph: QuantizedGraph,
        distance: Distance,
        scores: PairedScores | None,
        faults: tuple[str, ...] = (),
        *,
        accepted: bool,
    ) -> Trial:
        """Add a trial of `graph` to the record, report it, and return it. `scores` is None if it was not scored."""
        if all(distance.divergence < trial.divergence for trial in self.trials):
            self.closest = graph
        trial = Trial(
            title=graph.title,
            divergence=distance.divergence,
            offset_share=distance.offset_share,
            drop=scores.drop if scores else None,
            samples=len(scores or ()),
            accepted=accepted,
            faults=faults,
        )
        self.trials.append(trial)
        heading = f"Trial {len(self.trials)}, {graph.title}"
        if scores is None:
            # These come in long runs, and tell the user nothing.
            journal.log.info("%s: not scored, as its output error is too close to that of a refused trial", heading)
            return trial
        if not accepted:
            self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_MISS)
        drop, allowed = (format_drop(one, scores.metric.is_share) for one in (scores.drop, self._budget_for(scores)))
        journal.note("; ".join([f"{heading}: drop {drop} on {len(scores):,} samples, budget {allowed}", *faults[:1]]))
        return trial

    def note_rejection(self, distance: Distance, earlier_tests: int) -> None:
        """Require a smaller output error of later graphs, because the held-out samples rejected one with `distance`."""
        self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_REJECTION[earlier_tests])

    def _budget_for(self, scores: PairedScores) -> float:
        """Return the drop that the budget allows, in the metric's own units."""
        budget = self.evaluator.budget
        return budget.drop * (abs(scores.baseline) if budget.relative else 1)
