"""The pass of `optimize`: it secures a model in INT8, runs the study, and offers the trials that beat that model."""

from __future__ import annotations

import dataclasses
import itertools
import time
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.benchmarking.results import Tuning
from ovdeploy.benchmarking.tuning import tune
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.lengths import with_lengths_that_pay
from ovdeploy.compression.select import Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings
from ovdeploy.search.study.cascade_planner import is_cascade
from ovdeploy.search.study.fixed import FLOAT, INT8_WEIGHTS, PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.loop import SearchLoop
from ovdeploy.search.study.records import OptimizeResult, StudyTrial
from ovdeploy.search.study.securing import secure
from ovdeploy.training.run_folder import Epoch

# How long the winner is timed for.
FINAL_SECONDS = 1.0
# Tuning takes up to this many such timings.
_TUNING_TIMINGS = 12
# The best so many candidates may get a held-out test.
_FINALISTS = 4
# So may the best so many fixed candidates, wherever they rank.
_FIXED_FINALISTS = 2
# A trial with this share of another's output error is the more accurate one.
_LESS_ERROR = 0.9
# After two rejections, the last test goes to a trial with at most this share of the first one's expected drop.
_DROP_FOR_THE_LAST_TEST = 0.4
# The settings that steer a search, and that the winner's recipe file therefore leaves out.
_STEERING = ("timeout", "search", "sampler", "parallel", "launcher", "study", "baseline")


@dataclass(frozen=True)
class StudySearch:
    """The pass that runs a `SearchLoop`, and offers the best of its candidates for held-out tests."""

    loop: SearchLoop

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Secure a model in INT8, search for better ones, and yield those until one is confirmed.

        The float model comes last, if nothing better has passed. It needs no test, since it cannot pass by luck.
        """
        loop = self.loop
        loop.begin()
        passed = yield from secure(loop)
        loop.run()
        ranked = loop.standings.ranked()
        fallback = self._float_model(ranked)
        settled = [tested.details.number for tested in passed if is_settled(tested, session)]
        ahead = itertools.takewhile(lambda trial: trial.number not in (fallback.number, *settled), ranked)
        untested = [trial for trial in ahead if trial.fixed_name not in (PLAIN_INT8, REPAIRED_INT8)]
        waiting = _finalists(untested)
        safest = _safest(waiting)
        rejected: list[StudyTrial] = []
        while waiting:
            trial = waiting.pop(0)
            # Until something has passed, one test is kept for the safest candidate.
            tests_left = session.evaluator.tests_left - (not passed and safest in waiting)
            if tests_left <= 0 or not _has_a_chance(trial, rejected[-1] if rejected else None):
                continue
            tested = yield loop.offer(trial)
            if tested.passed:
                passed.append(tested)
            else:
                loop.reject(trial, tested.verdict)
            if is_settled(tested, session):
                break
            rejected.append(trial)
            if trial.accepted and tests_left > 1:
                milder = [one for one in loop.milder_than(trial) if self._beats(one, passed, session)]
                waiting = sorted([*milder, *waiting], key=loop.standings.cost)
            if tests_left == 2 and len(rejected) > 1:
                # Two misses show that the forecast is off, so the last test is no place for a third near relative.
                safe = _far_safer([*waiting, *untested], rejected)
                waiting = sorted(safe, key=loop.standings.cost) + [one for one in waiting if one not in safe]
        if any(loop.standings.cost(tested.details) < loop.standings.cost(fallback) for tested in passed):
            return None
        if passed and loop.options.objective != "accuracy":
            journal.note("The float model wins, since no model that passed is estimated to be better")
        elif loop.options.objective != "accuracy":
            journal.warn(
                "Nothing better than the float model came safely inside the budget. "
                "Try --train-data, or a larger --drop."
            )
        yield dataclasses.replace(loop.offer(fallback), is_repeat=not session.evaluator.tests_left)
        return None

    def _beats(self, trial: StudyTrial, passed: list[EvaluatedModel], session: CompressionSession) -> bool:
        """Return whether the objective prefers a trial to each model at which the search could stop."""
        settled = [tested.details for tested in passed if is_settled(tested, session)]
        return all(self.loop.standings.cost(trial) < self.loop.standings.cost(other) for other in settled)

    def _float_model(self, ranked: list[StudyTrial]) -> StudyTrial:
        """Return the float model's record among the candidates that can win, or raise InputError if it is not there."""
        for candidate in ranked:
            if candidate.fixed_name == FLOAT:
                return candidate
        problem = next((one.error for one in self.loop.study.candidates if one.fixed_name == FLOAT), None)
        raise InputError(f"Even the float model could not be scored: {problem or 'its metric is not a number'}.")


def ready_to_run(loop: SearchLoop, best: EvaluatedModel) -> EvaluatedModel:
    """Return the winner with the lengths that it is to be compiled for, where the aim is the quickest single answer."""
    if not best.passed or (loop.options.objective, loop.options.mode) != ("speed", "latency"):
        return best
    return dataclasses.replace(best, bundle=with_lengths_that_pay(best.bundle, loop.runner.session))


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
        candidates=loop.outcomes,
        tuning=tuning,
        study=loop.study.folder,
        recipe_file=None,
        removed=winner.removal,
        outlook=loop.outlook(winner, speed.speedup),
        lengths=best.bundle.manifest.lengths,
        input_size=best.bundle.manifest.modality.size if session.is_resized(best.bundle) else None,
    )


def _finalists(ranked: list[StudyTrial]) -> list[StudyTrial]:
    """Return the best few candidates and the best fixed ones, best first."""
    fixed = [candidate for candidate in ranked if candidate.kind == "fixed"][:_FIXED_FINALISTS]
    return [candidate for rank, candidate in enumerate(ranked) if rank < _FINALISTS or candidate in fixed]


def _safest(finalists: list[StudyTrial]) -> StudyTrial | None:
    """Return the fixed candidate that is likeliest to pass, if there is one: 16-bit arithmetic before INT8 weights."""
    fixed = [candidate for candidate in finalists if candidate.kind == "fixed"]
    return min(fixed, key=lambda candidate: candidate.fixed_name == INT8_WEIGHTS, default=None)


def _far_safer(trials: list[StudyTrial], rejected: list[StudyTrial]) -> list[StudyTrial]:
    """Return, once each, the searched trials that are expected to lose far less than the first rejected one."""
    most = _DROP_FOR_THE_LAST_TEST * rejected[0].likely_drop
    tested = {one.number for one in rejected}
    safe = (one for one in trials if one.kind == "searched" and one.likely_drop <= most and one.number not in tested)
    return list({one.number: one for one in safe}.values())


def _has_a_chance(trial: StudyTrial, rejected: StudyTrial | None) -> bool:
    """Return whether a trial has a better chance than the last rejected one.

    One that is no more accurate, and does no more work, could pass only by luck.
    """
    if trial.kind == "fixed" or rejected is None:
        return True
    if is_cascade(trial) and is_cascade(rejected):
        # Their mistakes are on whole inputs, which the output error and the base's work do not tell.
        return trial.likely_drop < _LESS_ERROR * rejected.likely_drop
    # The forecast moves with each trial, so two expected drops may hide that one model has less error.
    errs_less = trial.distance < _LESS_ERROR * rejected.distance
    return errs_less or trial.likely_drop < rejected.likely_drop or trial.work > rejected.work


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
    device = session.settings.device
    settings = Settings(device, loop.options.mode, judged_precision(bundle.manifest, device))
    try:
        tuning = tune(bundle, settings, [session.feed_for(bundle)], seconds=FINAL_SECONDS)
    except (InputError, OSError) as error:
        journal.note(f"The runtime settings were not tuned: {error}")
        return None
    return dataclasses.replace(tuning, model=str(session.destination))
