"""The pass of `optimize`: it runs the study, and offers its best trials, best first, until one is confirmed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import shutil
import time
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.benchmarking.results import Tuning
from ovdeploy.benchmarking.tuning import tune
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.runtime.devices import Settings
from ovdeploy.search.study.fixed import FIXED_RECIPES, FLOAT
from ovdeploy.search.study.loop import SearchLoop
from ovdeploy.search.study.records import OptimizeResult, StudyTrial
from ovdeploy.search.study.trial_runner import WEIGHTS
from ovdeploy.training.run_folder import Epoch

# How long the winner is timed for.
FINAL_SECONDS = 1.0
# Tuning takes up to this many such timings.
_TUNING_TIMINGS = 12
# The best so many candidates may get a held-out test.
_FINALISTS = 4
# So may the best so many fixed candidates, wherever they rank.
_FIXED_FINALISTS = 2
# The settings that steer a search, and that the winner's recipe file therefore leaves out.
_STEERING = ("timeout", "search", "sampler", "parallel", "launcher", "study", "baseline")


@dataclass(frozen=True)
class StudySearch:
    """The pass that runs a `SearchLoop`, and offers the best of its candidates for held-out tests."""

    loop: SearchLoop

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Run the search, and yield its finalists until one is confirmed; or the float model if none passes.

        One held-out test is kept for a fixed candidate. The float model needs none, since it cannot pass by luck.
        """
        self.loop.run()
        ranked = self.loop.ranked()
        fallback = self._float_model(ranked)
        waiting = list(itertools.takewhile(lambda trial: trial.number != fallback.number, _finalists(ranked)))
        rejected = None
        has_passed = False
        while waiting:
            trial = waiting.pop(0)
            if not _is_worth_a_test(session, trial, rejected):
                continue
            candidate = self._candidate(session, trial)
            # After a verdict that is not confirmed, the search samples ask for what the next test could confirm.
            if (
                has_passed
                and not session.evaluator_for(candidate.model.bundle).validate(candidate.model.engine).is_safe
            ):
                continue
            tested = yield candidate
            if is_settled(tested, session):
                return None
            rejected = trial
            has_passed = has_passed or tested.passed
            if trial.accepted and session.evaluator.tests_left > 1:
                waiting = self.loop.milder_than(trial) + waiting
        if has_passed:
            return None
        if self.loop.options.objective != "accuracy":
            journal.warn(
                "Nothing better than the float model came safely inside the budget. "
                "Try --train-data, or a larger --drop."
            )
        yield dataclasses.replace(self._candidate(session, fallback), is_repeat=not session.evaluator.tests_left)
        return None

    def _float_model(self, ranked: list[StudyTrial]) -> StudyTrial:
        """Return the float model's record among the candidates that can win, or raise InputError if it is not there."""
        for candidate in ranked:
            if candidate.fixed_name == FLOAT:
                return candidate
        problem = next((one.error for one in self.loop.study.candidates if one.fixed_name == FLOAT), None)
        raise InputError(f"Even the float model could not be scored: {problem or 'its metric is not a number'}.")

    def _candidate(self, session: CompressionSession, trial: StudyTrial) -> Candidate:
        """Copy a trial's model from the study into the work folder, and return it as a candidate to test."""

        def objection(verdict: Verdict) -> str | None:
            # The bound allows for chance already, and says "not confirmed" where the margin is too small.
            if session.request.budget.needs_bound:
                return None
            has_margin = trial.has_margin(verdict, len(session.evaluator.search_samples))
            return None if has_margin else "its drop is too close to the budget"

        runner = self.loop.runner
        bundle = Bundle(shutil.copytree(self.loop.bundle_of(trial).path, session.stage.new_folder() / "winner"))
        weights = self.loop.study.models_of(trial.number) / WEIGHTS
        return Candidate(
            trial.title,
            session.load(bundle),
            recipe=FIXED_RECIPES[trial.fixed_name] if trial.fixed_name else runner.recipe_of(trial.parameters),
            objection=objection,
            save_weights=functools.partial(shutil.copy, weights) if weights.exists() and runner.setup else None,
            details=trial,
        )


def conclude_study(loop: SearchLoop, best: EvaluatedModel) -> OptimizeResult:
    """Time the winner, tune its runtime settings, and return the result of `optimize`, which is yet to be published."""
    session = loop.runner.session
    mode = loop.options.mode
    winner: StudyTrial = best.details
    speed, after, is_steady = session.speed_of(best.bundle, FINAL_SECONDS, mode)
    if loop.runner.setup:
        loop.runner.setup.warn_of_duplicates()
    tuning = _tuned(loop, best.bundle) if best.passed and is_steady else None
    return conclude(
        session,
        best,
        OptimizeResult,
        speed,
        throughput=after.calls_per_second,
        recipe=session.recipe(dict.fromkeys(_STEERING) | _pinned(loop, winner)),
        checkpoint=None,
        history=tuple(map(Epoch.from_json, winner.history)),
        mode=mode,
        objective=loop.options.objective,
        winner=winner.number,
        candidates=tuple(loop.study.candidates),
        tuning=tuning,
        study=loop.study.folder,
        recipe_file=None,
        input_size=best.bundle.manifest.modality.size if session.is_resized(best.bundle) else None,
    )


def _finalists(ranked: list[StudyTrial]) -> list[StudyTrial]:
    """Return the best few candidates and the best fixed ones, best first."""
    fixed = [candidate for candidate in ranked if candidate.kind == "fixed"][:_FIXED_FINALISTS]
    return [candidate for rank, candidate in enumerate(ranked) if rank < _FINALISTS or candidate in fixed]


def _is_worth_a_test(session: CompressionSession, trial: StudyTrial, rejected: StudyTrial | None) -> bool:
    """Return whether a held-out test is left for this trial, and it has a better chance than the last rejected one."""
    if trial.kind == "fixed":
        return session.evaluator.tests_left > 0
    # A trial that is no more accurate than the rejected one, and does no more work, could pass only by luck.
    has_a_chance = rejected is None or trial.drop < rejected.drop or trial.work > rejected.work
    return has_a_chance and session.evaluator.tests_left > 1


def _pinned(loop: SearchLoop, winner: StudyTrial) -> dict[str, Any]:
    """Return the settings with which `optimize` makes the winner again without searching.

    They ask for one trial with the winner's parameters, or for no trials if the winner is a fixed candidate.
    """
    if winner.kind == "fixed":
        return {"max_trials": 0}
    # A repeat would take a parameter that the trial drew, but did not use, for the user's own.
    return {"search": loop.runner.used_parameters(winner.parameters), "max_trials": 1}


def _tuned(loop: SearchLoop, bundle: Bundle) -> Tuning | None:
    """Return the fastest runtime settings for the winner; or None, with a note, if they cannot be tuned."""
    session = loop.runner.session
    if bundle.manifest.graphs:
        journal.note("The runtime settings were not tuned, as the model has several graphs")
        return None
    if session.request.limits.deadline - time.monotonic() < _TUNING_TIMINGS * FINAL_SECONDS:
        journal.note("No time is left to tune the runtime settings; 'ovdeploy benchmark --tune' does it")
        return None
    settings = Settings(session.settings.device, loop.options.mode, bundle.manifest.inference_precision)
    try:
        tuning = tune(bundle, settings, [session.feed_for(bundle)], seconds=FINAL_SECONDS)
    except (InputError, OSError) as error:
        journal.note(f"The runtime settings were not tuned: {error}")
        return None
    return dataclasses.replace(tuning, model=str(session.destination))
