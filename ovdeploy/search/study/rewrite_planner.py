"""Decides which rewrites a study tries, from how its trials have gone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import gist
from ovdeploy.evaluation.limits import LimitReached
from ovdeploy.search.study.fixed import PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.rewrite_path import Point, RewritePath
from ovdeploy.search.study.steering import Steering, is_steered
from ovdeploy.search.study.storage import Study
from ovdeploy.search.study.trial_runner import TrialRunner, is_disk_failure
from ovdeploy.transforms.base import Context, Level, Recipe, Rewrite
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.registry import recipe_for, registered_rewrites

# After the held-out samples reject a trial, the next keeps this share of its output error.
_ERROR_AFTER_A_REJECTION = 0.55


class RewritePlanner:
    """Proposes recipes of rewrites along a `RewritePath`, built from each registered rewrite that may be used."""

    def __init__(self, runner: TrialRunner, study: Study, has_time: Callable[[], bool]) -> None:
        self._context = runner.context
        self._study = study
        job = runner.job
        kinds = [
            kind
            for kind in registered_rewrites()
            if job.search.keys().isdisjoint(kind.search_parameters()) and (job.allow_resize or not kind.changes_input)
        ]
        # Of two equal steps, the one that leaves the input as it is comes first.
        kinds.sort(key=lambda kind: kind.changes_input)
        usual = [_measured_levels(kind, self._context) for kind in kinds if not kind.is_last_resort]
        last_resorts = [_measured_levels(kind, self._context) for kind in kinds if kind.is_last_resort]
        self._path = RewritePath(usual, has_time, [] if self._context.training else last_resorts)

    @classmethod
    def of(
        cls, runner: TrialRunner, study: Study, objective: str, has_time: Callable[[], bool]
    ) -> RewritePlanner | None:
        """Return a planner if the study should try rewrites in their own order, and otherwise None.

        It should not where the objective is not speed, where the user chose what is searched, as a recipe does, or
        where INT8 alone leaves none of the budget.
        """
        job = runner.job
        is_free = _only_turns_off(job.search)
        if job.allow_resize and objective != "speed":
            journal.warn(f"--allow-resize does nothing for --objective {objective}.")
        resizing = [name for kind in registered_rewrites() if kind.changes_input for name in kind.search_parameters()]
        if job.allow_resize and not is_free and job.search.keys().isdisjoint(resizing):
            journal.warn("With your own --search, name the sizes too, such as --search input-size=160,192.")
        if objective != "speed" or not is_free:
            return None
        if not any(one.accepted and one.fixed_name in (PLAIN_INT8, REPAIRED_INT8) for one in study.candidates):
            reductions = ", ".join(kind.plural or kind.name for kind in registered_rewrites())
            journal.note(f"Skipping {reductions} and cascades, as INT8 alone is over the budget")
            return None
        return cls(runner, study, has_time)

    def untrained(self, waiting: Sequence[StudyTrial]) -> Recipe | None:
        """Return the next rewrites to try without training, counting the unfinished trials in `waiting` as passes."""
        recipes = [recipe_for(trial.parameters) for trial in waiting]
        running = {recipe.rewrites: True for recipe in recipes if recipe.only_rewrites}
        outcomes = self._outcomes(trained_too=False) | running
        if outcomes:
            self._path.reach(self._least_work)
        steering = self._steering
        distance_of = self._distances()
        if steering.forecast is None or distance_of is None:
            return self._path.next_point(outcomes)
        if all(outcomes.values()):
            # Mild trials say little on few labels. Until one misses, a bolder one is worth its time for what it shows.
            return self._path.forecast_point(outcomes, lambda point: steering.could_fit(distance_of(point)))
        return self._path.forecast_point(outcomes, lambda point: steering.excess(distance_of(point)) <= 0)

    def milder_than(self, rewrites: Recipe) -> Recipe | None:
        """Return untried rewrites that are milder than these, which the held-out samples rejected; or None."""
        outcomes = self._outcomes(trained_too=False)
        distance_of = self._distances()
        rejected = self._path.point_of(rewrites)
        if distance_of is None or rejected is None:
            return self._path.halfway_to(rewrites, outcomes)
        most = distance_of(rejected) * _ERROR_AFTER_A_REJECTION
        return self._path.strongest_fitting(outcomes, lambda point: distance_of(point) <= most)

    def errs_mostly_by_int8(self, trial: StudyTrial) -> bool:
        """Return whether plain INT8 alone has at least half of a trial's output error."""
        plain = (one.distance for one in self._study.candidates if one.fixed_name == PLAIN_INT8)
        return any(2 * distance >= trial.distance for distance in plain)

    def using_at_most(self, share: float) -> Recipe | None:
        """Return the strongest rewrites that are expected to use at most this share of the aim, to leave the rest.

        Return None if a trial that passed is about as fast, or if the trials cannot tell.
        """
        steering = self._steering
        forecast = steering.forecast
        distance_of = self._distances()
        if forecast is None or distance_of is None:
            return None

        def fits(point: Point) -> bool:
            return forecast.drop(distance_of(point)) <= share * steering.aim(forecast.margin(distance_of(point)))

        return self._path.strongest_fitting(self._outcomes(trained_too=False), fits)

    def work_within(self, allowed: float) -> float | None:
        """Return the share of the time that a search with this budget is expected to leave; None without a forecast."""
        steering = self._steering
        distance_of = self._distances()
        if steering.forecast is None or distance_of is None:
            return None
        point = self._path.furthest(lambda one: steering.excess(distance_of(one), allowed) <= 0, self._least_work / 1.5)
        return point.work if point else None

    @property
    def _steering(self) -> Steering:
        """What the trials so far say of the drop."""
        return Steering(self._context.session.evaluator, self._study.candidates)

    @property
    def _least_work(self) -> float:
        """The least share of the time that any trial so far leaves."""
        return min((trial.work for trial in self._study.trials), default=1.0)

    def _distances(self) -> Callable[[Point], float] | None:
        """Return a function that predicts a point's output error in INT8, or None before any trial has measured one.

        The path's own figures are for each rewrite alone and in float. The trials show how far off they are.
        """
        steered = [one for one in self._study.candidates if is_steered(one) and math.isfinite(one.distance)]
        of_int8 = min((one.distance for one in steered if one.kind == "fixed"), default=0.0)
        pairs = []
        for trial in steered:
            point = self._path.point_of(recipe_for(trial.parameters).rewrites)
            if point and point.distance > 0:
                added = max(trial.distance - of_int8, trial.distance / 10, 1e-30)
                pairs.append((math.log(point.distance), math.log(added / point.distance)))
        if not pairs:
            return None
        places, factors = zip(*sorted(pairs), strict=True)

        def distance_of(point: Point) -> float:
            factor = np.interp(math.log(max(point.distance, 1e-30)), places, factors)
            return of_int8 + point.distance * math.exp(factor)

        return distance_of

    def to_train(self) -> Recipe | None:
        """Return the mildest rewrites that missed the budget, so that a trial can train the model to cope with them.

        Return None if there is no training data, if training cannot help these rewrites, or if it was tried already.
        """
        if self._context.training is None:
            return None
        missed = self._path.first_miss(self._outcomes(trained_too=True))
        recipes = [recipe_for(trial.parameters) for trial in self._study.trials]
        trained = [recipe.rewrites for recipe in recipes if not recipe.only_rewrites]
        if missed is None or missed in trained or not missed.training_policies(self._context):
            return None
        return missed

    @property
    def carried(self) -> Recipe:
        """The strongest rewrites that are safely inside the budget, which the sampler's trials then all include."""
        passed = [trial for trial in self._study.trials if trial.accepted]
        strongest = min(passed, key=lambda trial: trial.work, default=None)
        return recipe_for(strongest.parameters).rewrites if strongest else Recipe()

    @property
    def is_final(self) -> bool:
        """Whether no sampler's trials follow the rewrites, since some were tried and there is no training data."""
        return self._context.training is None and bool(self._outcomes(trained_too=False))

    def _outcomes(self, *, trained_too: bool) -> dict[Recipe, bool]:
        """Return whether any trial passed, for each combination of rewrites that was tried.

        Trials that do more than rewrite count only with `trained_too`. A combination whose only trial was interrupted
        counts as untried.
        """
        outcomes: dict[Recipe, bool] = {}
        seen = set()
        for trial in self._study.candidates:
            recipe = recipe_for(trial.parameters)
            if not (trained_too or recipe.only_rewrites):
                continue
            # An interrupted trial is tried again; but one that was interrupted twice may be what kills the process.
            if trial.state != "interrupted" or recipe.rewrites in seen:
                outcomes[recipe.rewrites] = outcomes.get(recipe.rewrites) or trial.accepted
            seen.add(recipe.rewrites)
        return outcomes


def _only_turns_off(search: Mapping[str, Any]) -> bool:
    """Return whether the user's own `--search` does nothing but turn rewrites off, by giving their defaults."""
    defaults = {name: one.default for kind in registered_rewrites() for name, one in kind.search_parameters().items()}
    return all(name in defaults and value == defaults[name] for name, value in search.items())


def _measured_levels(kind: type[Rewrite], context: Context) -> Iterator[Level]:
    """Yield a rewrite's levels, measuring each when it is asked for. A failure ends them, and the search goes on."""
    try:
        reason = kind.applies_to(context.source, context)
        if reason:
            kind.report_skipped(reason)
            return
        yield from kind.measured_levels(context.source, context, context.once(Yardstick).level)
    except LimitReached:
        journal.note(f"No time is left for {kind.plural or kind.name}")
    except Exception as error:
        if is_disk_failure(error):
            raise
        journal.log.info("Measuring %s failed", kind.name, exc_info=True)
        names = ", ".join(declared.key for declared in kind.search_parameters().values())
        journal.note(f"Skipping further values of {names}: {gist(error)}")
