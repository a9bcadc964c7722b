"""Decides which models of a study become cascades, and at what risk their inputs leave early.

A cascade's few mistakes are too rare to measure on a few hundred samples. But its shortcuts say how many they expect,
and bolder cascades of the same model make enough of them to show what one costs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import gist
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.search.study.fixed import REPAIRED_INT8
from ovdeploy.search.study.forecast import Forecast, Observation
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.second_opinions import SecondOpinions
from ovdeploy.search.study.steering import Steering, is_steered
from ovdeploy.search.study.storage import Study
from ovdeploy.search.study.trial_runner import BUNDLE, LEAST_SECONDS, TrialModel, TrialRunner, is_disk_failure
from ovdeploy.transforms.base import Context, Recipe
from ovdeploy.transforms.cascading.shortcuts import Route, Shortcuts
from ovdeploy.transforms.cascading.transform import Cascade, has_data_for_shortcuts, shortcuts_of
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.registry import recipe_for

# The share of the aim that the first cascade's base may have used.
MIDDLING_SHARE = 0.5
# The risks that are tried, from cautious to bold.
_RISKS = tuple(float(f"{risk:.2g}") for risk in np.geomspace(0.001, 0.6, 36))
# The cost of a mistake is measured on every so-manyth of them, if it expects at least so many mistakes.
_MEASURED_STEP = 3
_LEAST_MISTAKES = 5
# A cascade must be so many times as fast as the best model so far, to be worth a trial.
_WORTHWHILE = 1.05
# After the held-out samples reject a cascade, the next keeps this share of its expected drop. A second rejection shows
# that the forecast is off, and leaves one test at most, so the share is then squared.
_DROP_AFTER_A_REJECTION = 0.6


@dataclass(frozen=True)
class CascadePlan:
    """A cascade that is ready to be built from a trial's stored model.

    Attributes:
        base: That trial.
        shortcuts: Its model's shortcuts.
        route: Those that the cascade takes.
        expected_drop: The drop of the whole cascade.
    """

    base: StudyTrial
    shortcuts: Shortcuts
    route: Route
    expected_drop: float

    @property
    def recipe(self) -> Recipe:
        """The transforms other than INT8 that make the cascade from the float model."""
        return Recipe((*recipe_for(self.base.parameters).rewrites, Cascade(self.route.risk)))

    def make(self) -> TrialModel:
        """Build the cascade in the work folder."""
        title = f"{self.base.title}, {Cascade(self.route.risk).title}"
        bundle = self.shortcuts.cascade(self.route).stored.bundle
        return TrialModel(bundle, title, work=self.base.work, removed=self.base.removal)


class CascadePlanner:
    """Plans cascades on the models that a study has made without training.

    Args:
        runner: The run's model and samples.
        study: Its trials so far.
        speed_of: Gives a trial's estimated speed-up.
    """

    def __init__(self, runner: TrialRunner, study: Study, speed_of: Callable[[StudyTrial], float]) -> None:
        self._context = runner.context
        self._evaluator = runner.session.evaluator
        self._study = study
        self._is_searched_by_user = isinstance(runner.job.search.get("exit_risk"), list | dict)
        self._speed_of = speed_of
        self._rejections = 0

    def is_possible(self) -> bool:
        """Return whether the model could have a cascade, as far as can be told without running it."""
        reason = Cascade.applies_to(self._context.source, self._context)
        if reason:
            journal.log.info("Skipping cascades: %s", reason)
        return reason is None

    def has_data(self, seconds: float) -> bool:
        """Return whether shortcuts could be fitted to the run's data. Finding out may take up to `seconds`."""
        try:
            return has_data_for_shortcuts(self._within(seconds))
        except LimitReached:
            return False

    def judged(self, trial: StudyTrial) -> StudyTrial:
        """Return a scored cascade as accepted, unless its own scores are clearly over the budget.

        They are too noisy to overrule the plan or the recipe that chose its risk. A drawn risk keeps its outcome.
        """
        if self._is_searched_by_user:
            return trial
        # The estimate by the float model's margins does not know that a draft may be the one that is right.
        is_plausible = (
            min(trial.estimate, trial.drop) - 2 * trial.standard_error <= self._evaluator.allowed_drop
            and not trial.error
        )
        return dataclasses.replace(trial, accepted=is_plausible, borderline=False)

    def plans(self, seconds_to_fit: Callable[[], float]) -> Iterator[CascadePlan]:
        """Yield the cascades that promise to beat the trials so far: on a middling base, and then on a milder one.

        `seconds_to_fit` gives the time that is left for fitting shortcuts.
        """
        middling = self._middling_base()
        plan = self._plan(middling, seconds_to_fit()) if middling else None
        if middling is None or plan is None:
            return
        yield from self._if_worthwhile(plan)
        # These shortcuts show what more of the budget would buy. A milder base has even more work for them to skip.
        milder = [one for one in self._bases() if self._drop_of(one) < self._drop_of(middling)]
        guesses = [self._boldest(one, plan.shortcuts, math.inf) for one in milder]
        best = max(guesses, key=self._speed_of_plan, default=None)
        if best and self._speed_of_plan(best) > self._best_speed:
            plan = self._plan(best.base, seconds_to_fit())
            yield from self._if_worthwhile(plan) if plan else ()

    def milder_than(self, rejected: StudyTrial, seconds: float) -> CascadePlan | None:
        """Return a more cautious cascade on the same base as one that the held-out samples rejected; or None."""
        rewrites = recipe_for(rejected.parameters).rewrites
        base = next((one for one in self._bases() if recipe_for(one.parameters).rewrites == rewrites), None)
        if base is None:
            return None
        added = rejected.likely_drop - self._drop_of(base)
        self._rejections += 1
        most = max(rejected.likely_drop * _DROP_AFTER_A_REJECTION**self._rejections, self._drop_of(base) + added / 3)
        plan = self._plan(base, seconds, most)
        if plan is None or plan.route.risk >= rejected.parameters["exit_risk"]:
            return None
        return plan if plan.route.cost * _WORTHWHILE <= 1 else None

    def _if_worthwhile(self, plan: CascadePlan) -> Iterator[CascadePlan]:
        if plan.route.taken and self._speed_of_plan(plan) >= self._best_speed * _WORTHWHILE:
            yield plan
        else:
            journal.note(f"Too few inputs could leave candidate {plan.base.number} early for a cascade to win")

    def _speed_of_plan(self, plan: CascadePlan) -> float:
        return self._speed_of(plan.base) / plan.route.cost

    @property
    def _best_speed(self) -> float:
        return max(self._speed_of(one) for one in self._study.candidates if one.accepted)

    def _bases(self) -> list[StudyTrial]:
        """Return the candidates inside the budget that a recipe without training makes again."""
        accepted = (one for one in self._study.candidates if one.accepted and is_steered(one))
        return [one for one in accepted if one.fixed_name != REPAIRED_INT8]

    def _middling_base(self) -> StudyTrial | None:
        """Return the fastest base that leaves enough of the aim for a cascade, or else the one that has used least."""
        steering = Steering(self._evaluator, self._study.candidates)
        bases = self._bases()
        within = [one for one in bases if self._drop_of(one) <= MIDDLING_SHARE * steering.aim(one.margin)]
        return max(within, key=self._speed_of) if within else min(bases, key=self._drop_of, default=None)

    def _drop_of(self, base: StudyTrial) -> float:
        forecast = Steering(self._evaluator, self._study.candidates).forecast
        return forecast.drop(base.distance) if forecast and math.isfinite(base.distance) else max(base.drop, 0.0)

    def _plan(self, base: StudyTrial, seconds: float, most: float = math.inf) -> CascadePlan | None:
        """Fit a base's shortcuts within `seconds`, and return the boldest cascade whose drop is within aim and `most`.

        Return None, with a note that says why, if the base can have no shortcuts.
        """
        context = self._within(seconds)
        try:
            shortcuts = shortcuts_of(Model.of(Bundle(self._study.models_of(base.number) / BUNDLE)), context)
        except LimitReached:
            journal.note("No time is left for a cascade")
            return None
        except Exception as error:
            if is_disk_failure(error):
                raise
            journal.log.info("Fitting shortcuts failed", exc_info=True)
            journal.note(f"Skipping a cascade of candidate {base.number}: {gist(error)}")
            return None
        return self._boldest(base, shortcuts, most)

    def _within(self, seconds: float) -> Context:
        return dataclasses.replace(self._context, limits=Limits(timeout=max(seconds, LEAST_SECONDS)))

    def _boldest(self, base: StudyTrial, shortcuts: Shortcuts, most: float) -> CascadePlan:
        """Return the cheapest cascade up to the first risk that is too high. It takes no shortcut if none is safe."""
        steering = Steering(self._evaluator, self._study.candidates)
        routes = [shortcuts.route(risk) for risk in _RISKS]
        without = shortcuts.route(-1)
        of_base = self._drop_of(base)
        expected_drop = self._drop_meter(shortcuts, routes, without, of_base)
        best = CascadePlan(base, shortcuts, without, of_base)
        for route in routes:
            if route.cost >= best.route.cost:
                continue
            scores = shortcuts.scores(route)
            expected = expected_drop(route, scores)
            journal.log.info("Risk %g, by %s: cost %.3f, drop %.4f", route.risk, route.taken, route.cost, expected)
            aim = steering.aim(self._evaluator.margin(scores))
            # The forecast gives drafts credit for mending answers, which a loss beyond the samples' noise refutes.
            is_refuted = shortcuts.has_second_opinion(route) and scores.drop - scores.standard_error > aim
            is_safe = expected <= min(aim, most) and not is_refuted
            if not is_safe or self._evaluator.budget.harm_to_avoid(scores):
                break
            best = CascadePlan(base, shortcuts, route, expected)
        return best

    def _drop_meter(
        self, shortcuts: Shortcuts, routes: list[Route], without: Route, of_base: float
    ) -> Callable[[Route, PairedScores], float]:
        """Return a function that gives a cascade's expected drop from its route and its scores; infinite if unknown."""
        forecast = self._forecast(shortcuts, routes, shortcuts.scores(without))
        # A held-out test that could confirm the budget goes by the float model's margins, as the forecast does.
        goes_by_labels = not (self._evaluator.budget.needs_bound and self._evaluator.could_confirm())

        @functools.cache
        def opinions_on(taken: tuple[int, ...]) -> SecondOpinions | None:
            bold = shortcuts.route_through(taken, _RISKS[-1])
            scores = shortcuts.scores(bold)
            return SecondOpinions(bold, scores) if SecondOpinions.can_judge(bold, scores) else None

        def expected_drop(route: Route, scores: PairedScores) -> float:
            if goes_by_labels and shortcuts.has_second_opinion(route) and (opinions := opinions_on(route.taken)):
                return opinions.drop(route, scores, of_base)
            return of_base + forecast.drop(route.mistakes) if forecast else math.inf

        return expected_drop

    def _forecast(self, shortcuts: Shortcuts, routes: list[Route], without: PairedScores) -> Forecast | None:
        """Return the drop that a cascade adds to its base's, by the mistakes that it expects. None if none can tell."""
        useful = [route for route in routes if route.taken][::-_MEASURED_STEP]
        telling = [route for route in useful if route.mistakes * len(without) >= _LEAST_MISTAKES] or useful[:1]
        seen = []
        for route in telling:
            drop, error = _added_drop(shortcuts.scores(route), without)
            seen.append(Observation(route.mistakes, drop, error, 0.0))
        usable = [one for one in seen if one.is_usable]
        return Forecast(usable, power=1.0) if usable else None


def _added_drop(scores: PairedScores, without: PairedScores) -> tuple[float, float]:
    """Return what a cascade adds to its base's drop, and the standard error, by the metric in which that is most."""
    own = scores.estimate - without.estimate, scores.error_of_estimate
    if scores.unscored and without.unscored and scores.metric.is_share:
        return max(own, _added_drop(scores.unscored, without.unscored))
    return own


def is_cascade(trial: StudyTrial) -> bool:
    """Return whether a trial's recipe ends in a cascade."""
    return any(isinstance(transform, Cascade) for transform in recipe_for(trial.parameters))
