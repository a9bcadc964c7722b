"""Judges the trials that only rewrite the model, by what all of them together say of the drop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.search.study.fixed import PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.forecast import Forecast, Observation
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.transforms.registry import recipe_for
from ovdeploy.transforms.self_checking import checks_itself

# Where the measured drop alone decides, a search aims at this share of the budget.
_AIM = 0.8
# Where the samples are too few for any verdict, at this share.
_AIM_UNCONFIRMED = 0.5
# A trial cannot land exactly on the aim, and may pass it by this share of the budget.
_TOLERANCE = 0.12
# Without labels every changed answer is a loss, and the number of those grows more slowly than the error.
_POWER_WITHOUT_LABELS = 0.75


class Steering:
    """Says how much of the budget a model with a given output error is expected to use.

    Args:
        evaluator: The run's samples and budget.
        candidates: The study's candidates so far.
    """

    def __init__(self, evaluator: Evaluator, candidates: Sequence[StudyTrial]) -> None:
        self._evaluator = evaluator
        seen = [one for one in map(_observation, filter(is_steered, candidates)) if one.is_usable]
        power = _POWER_WITHOUT_LABELS if evaluator.metric.imitate else 1.0
        self.forecast = Forecast(seen, power) if seen else None
        self._is_bounded = evaluator.budget.needs_bound and evaluator.could_confirm()

    def excess(self, distance: float, allowed: float | None = None) -> float:
        """Return by what share of the budget a model with this output error is expected to exceed the aim.

        `allowed` stands in for the run's own budget.
        """
        assert self.forecast is not None
        allowed = allowed or self._allowed
        return (self.forecast.drop(distance) - self.aim(self.forecast.margin(distance), allowed)) / allowed

    def could_fit(self, distance: float) -> bool:
        """Return whether a model with this output error may well be within the aim, for all that the trials show."""
        assert self.forecast is not None
        return self.forecast.least_drop(distance) <= self.aim(self.forecast.margin(distance))

    def aim(self, margin: float, allowed: float | None = None) -> float:
        """Return the largest expected drop that is worth a held-out test, whose bound would lie `margin` above it."""
        allowed = allowed or self._allowed
        if self._is_bounded:
            return min(allowed - margin, _AIM * allowed)
        return allowed * (_AIM_UNCONFIRMED if self._evaluator.budget.needs_bound else _AIM)

    def judged(self, trial: StudyTrial, *, is_asked_for: bool = False) -> StudyTrial:
        """Return a scored trial with its expected drop, and accepted if that is near the aim or below it.

        The trial must be among the candidates that this was made from. One without an output error keeps its outcome.
        The forecast does not refuse one that `is_asked_for`, as by a recipe file: it lacks the trials that chose it.
        """
        if self.forecast is None or not _observation(trial).is_usable:
            return trial
        if checks_itself(recipe_for(trial.parameters)):
            # On a few samples its drop is mostly noise, so the held-out ones decide, as they do for plain INT8.
            is_near = trial.estimate - trial.standard_error <= self._allowed and not trial.error
            return dataclasses.replace(trial, accepted=is_near, borderline=False)
        # However the forecast went, a model must not be clearly over the budget on its own scores.
        is_plausible = trial.estimate - 2 * trial.standard_error <= self._allowed and not trial.error
        return dataclasses.replace(
            trial,
            expected_drop=self.forecast.drop(trial.distance),
            accepted=is_plausible and (is_asked_for or self.excess(trial.distance) <= _TOLERANCE),
            borderline=False,
        )

    @property
    def _allowed(self) -> float:
        return max(self._evaluator.allowed_drop, 1e-12)


def is_steered(candidate: StudyTrial) -> bool:
    """Return whether a candidate is the model in INT8, with no other change than rewrites."""
    if candidate.kind == "fixed":
        return candidate.fixed_name in (PLAIN_INT8, REPAIRED_INT8) and candidate.accepted
    return recipe_for(candidate.parameters).only_rewrites


def _observation(trial: StudyTrial) -> Observation:
    margin = trial.margin if math.isfinite(trial.margin) else 1e30
    return Observation(trial.distance, drop=trial.estimate, standard_error=trial.standard_error, margin=margin)
