"""The pass of `optimize`: it runs the study, and offers its best trials, best first, until one is confirmed."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import shutil
import time
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.benchmarking.results import Tuning
from ovdeploy.benchmarking.tuning import tune
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.results import Speed
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.timing import time_for_a_choice
from ovdeploy.search.study.loop import SearchLoop, is_float, speed_of
from ovdeploy.search.study.records import OptimizeResult, StudyTrial
from ovdeploy.search.study.trial_runner import LEAST_MACS, WEIGHTS
from ovdeploy.training.run_folder import Epoch

FINAL_SECONDS = 1.0
_FINALISTS = 4


@dataclass(frozen=True)
class StudySearch:
    loop: SearchLoop

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """One held-out test is kept for a fixed candidate. The float model, the last resort, cannot pass by luck."""
        self.loop.run()
        ranked, rejected = self.loop.ranked(), None
        if (fallback := next(filter(is_float, ranked), None)) is None:
            problem = next((c.error for c in self.loop.study.candidates if is_float(c)), None)
            raise InputError(f"Even the float model could not be scored: {problem or 'its metric is not a number'}.")
        waiting = list(itertools.takewhile(lambda trial: trial.number != fallback.number, self._finalists(ranked)))
        has_passed = False
        while waiting:
            trial = waiting.pop(0)
            if not self._is_worth_a_test(session, trial, rejected):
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
            rejected, has_passed = trial, has_passed or tested.passed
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

    @staticmethod
    def _is_worth_a_test(session: CompressionSession, trial: StudyTrial, rejected: StudyTrial | None) -> bool:
        if trial.kind == "fixed":
            return session.evaluator.tests_left > 0
        # A trial that is no better than one that was rejected, and no less reduced, could pass only by luck.
        has_a_chance = rejected is None or trial.drop < rejected.drop or trial.work > rejected.work
        return has_a_chance and session.evaluator.tests_left > 1

    def _finalists(self, ranked: list[StudyTrial]) -> list[StudyTrial]:
        """The best few and the two best fixed ones, best first."""
        fixed = [candidate for candidate in ranked if candidate.kind == "fixed"][:2]
        return [candidate for rank, candidate in enumerate(ranked) if rank < _FINALISTS or candidate in fixed]

    def _candidate(self, session: CompressionSession, trial: StudyTrial) -> Candidate:
        def objection(verdict: Verdict) -> str | None:
            # The bound allows for chance already, and says "not confirmed" where the margin is too small.
            if session.request.budget.needs_bound:
                return None
            has_margin = trial.has_margin(verdict, len(session.evaluator.search_samples))
            return None if has_margin else "its drop is too close to the budget"

        bundle = Bundle(shutil.copytree(self.loop.bundle_of(trial).path, session.stage.new_folder() / "winner"))
        weights = self.loop.study.models_of(trial.number) / WEIGHTS
        save_weights = functools.partial(shutil.copy, weights) if weights.exists() and self.loop.runner.setup else None
        return Candidate(
            trial.title, session.load(bundle), objection=objection, save_weights=save_weights, details=trial
        )


def conclude_study(loop: SearchLoop, best: EvaluatedModel) -> OptimizeResult:
    session, options, study, winner = loop.runner.session, loop.options, loop.study, best.details
    bundles, mode = [session.source, best.bundle], options.mode
    (before, after), is_steady = time_for_a_choice(lambda: session.timings(bundles, FINAL_SECONDS, mode), mode)
    if loop.runner.setup:
        loop.runner.setup.warn_of_duplicates()
    tuning = _tuned(loop, best.bundle) if best.passed and is_steady else None
    # Without pruning, a trial ignores the rate that was sampled for it, where a repeat would take it for the user's.
    uses_rate = winner.parameters.get("macs", 0) >= LEAST_MACS or "lr" in loop.runner.job.search
    parameters = {name: value for name, value in winner.parameters.items() if name != "lr" or uses_rate}
    # One trial with nothing left to choose, or none at all.
    pinned = {"search": parameters, "max_trials": 1} if winner.kind == "searched" else {"max_trials": 0}
    searching = ("timeout", "search", "sampler", "parallel", "launcher", "study", "baseline")
    return conclude(
        session,
        best,
        OptimizeResult,
        Speed(speed_of(after, before, options.mode)["speedup"], after.latency_ms.p50, before.latency_ms.p50),
        throughput=after.calls_per_second,
        recipe=session.recipe(dict.fromkeys(searching) | pinned),
        checkpoint=None,
        history=tuple(map(Epoch.from_json, winner.history)),
        mode=options.mode,
        objective=options.objective,
        winner=winner.number,
        candidates=tuple(study.candidates),
        tuning=tuning,
        study=study.folder,
        recipe_file=None,
        input_size=best.bundle.manifest.modality.size if session.is_resized(best.bundle) else None,
    )


def _tuned(loop: SearchLoop, bundle: Bundle) -> Tuning | None:
    session = loop.runner.session
    if session.request.limits.deadline - time.monotonic() < 12 * FINAL_SECONDS:
        journal.note("No time is left to tune the runtime settings; 'ovdeploy benchmark --tune' does it")
        return None
    settings = Settings(session.settings.device, loop.options.mode, bundle.manifest.inference_precision)
    try:
        tuning = tune(bundle, settings, [session.feed_for(bundle)], seconds=FINAL_SECONDS)
    except (InputError, OSError) as error:
        journal.note(f"The runtime settings were not tuned: {error}")
        return None
    return dataclasses.replace(tuning, model=str(session.destination))
