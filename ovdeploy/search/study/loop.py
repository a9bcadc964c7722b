"""Runs a search: the fixed candidates, then rounds of trials.

Candidates are ranked by their estimated cost. Their timings are only reported, and are taken when no trial runs.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import pickle
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import gist
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.runtime.timing import Timing, time_for_a_choice
from ovdeploy.search.study.fixed import FLOAT, ONNX_BASELINE, PLAIN_INT8, REPAIRED_INT8, fixed_candidates
from ovdeploy.search.study.planner import Planner, TimeEstimator, step_seconds
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.reduction_planner import ReductionPlanner
from ovdeploy.search.study.storage import Study, quiet_optuna, record_of, save_record
from ovdeploy.search.study.trial_runner import BUNDLE, Job, TrialRunner
from ovdeploy.training.workers import Workers, open_workers, packed

_TIMING_SECONDS = 0.5
# Without a limit on trials or time.
_USUAL_TRIALS, _CALIBRATION_TRIALS, _REDUCTION_TRIALS = 8, 4, 4
# Where INT8 is this much faster than float, 16-bit arithmetic and INT8 weights will not beat it.
_BEYOND_FLOAT_ARITHMETIC = 2.5
# Any candidate outside the budget is worth less than any inside it.
_OUTSIDE = -1e4


@dataclass(frozen=True)
class SearchOptions:
    mode: str
    objective: str
    max_trials: int | None
    parallel: int
    launcher: str
    shows_onnx_runtime: bool


class SearchLoop:
    def __init__(self, runner: TrialRunner, study: Study, options: SearchOptions) -> None:
        self.runner, self.study, self.options = runner, study, options
        self._session, self._limits = runner.session, runner.session.request.limits
        self._reserve = 0.0
        self._planner: Planner | None = None
        # Each candidate's estimated speed-up, by its number.
        self._estimates: dict[int, float] = {}
        # Now, so that a job that cannot be pickled is refused before any search.
        self._packed = packed(runner.job) if options.parallel > 1 or options.launcher != "local" else None

    def run(self) -> None:
        scoring = self._session.evaluator.baseline_seconds
        # For a verdict or two, the last timings, tuning and the report.
        self._reserve = min(scoring + 25, (self._limits.timeout or 0) / 2)
        for candidate in self.study.unfinished():
            self._record(candidate)
        self._fixed()
        self._searched(TimeEstimator(self._usual_seconds + 2 * _TIMING_SECONDS, scoring * 0.4 + 1))

    def milder_than(self, rejected: StudyTrial) -> list[StudyTrial]:
        """One more trial, if it may win: the search samples had let a reduction go too far."""
        has_room = self.options.max_trials is None or len(self.study.trials) < self.options.max_trials
        if not (self._planner and has_room and (trial := self._planner.ask_milder(rejected, self.seconds_left))):
            return []
        self._record(*self._run([trial], None, self.seconds_left))
        return [candidate for candidate in self.ranked() if candidate.number == trial.number]

    @property
    def seconds_left(self) -> float:
        return self._limits.deadline - self._reserve - time.monotonic()

    def bundle_of(self, candidate: StudyTrial) -> Bundle:
        return Bundle(self.study.models_of(candidate.number) / BUNDLE)

    def ranked(self) -> list[StudyTrial]:
        """Return the candidates that can win, best first. Of equals, a fixed one comes first, and then the earliest."""
        accepted = (c for c in self.study.candidates if (c.accepted or c.borderline) and c.title != ONNX_BASELINE)
        return sorted(accepted, key=lambda c: (-self.score(c), c.kind != "fixed", c.number))

    def score(self, candidate: StudyTrial) -> float:
        """Return the objective's value for a candidate that can win. Higher is better."""
        if self.options.objective == "speed":
            return self._estimated_speedup(candidate)
        return candidate.score(self.options.objective)

    def _estimated_speedup(self, candidate: StudyTrial) -> float:
        if candidate.number not in self._estimates:
            # Rounded, so that a gain too small to measure is a tie, which the simpler candidate wins.
            self._estimates[candidate.number] = round(self._float_cost / self._cost(self.bundle_of(candidate)), 2)
        return self._estimates[candidate.number]

    @functools.cached_property
    def _float_cost(self) -> float:
        return self._cost(self._session.source)

    def _cost(self, bundle: Bundle) -> float:
        return bundle_cost(bundle, self._session.feed_for(bundle), self._session.settings.device)

    def _timed(self, candidate: StudyTrial) -> StudyTrial:
        """Return the candidate with its speed, measured in turns with the float model's."""
        session, mode = self._session, self.options.mode
        bundles = [session.source, self.bundle_of(candidate)]
        (reference, timing), _ = time_for_a_choice(lambda: session.timings(bundles, _TIMING_SECONDS, mode), mode)
        # The float model is the reference itself.
        return dataclasses.replace(candidate, **speed_of(timing, timing if is_float(candidate) else reference, mode))

    def _fixed(self) -> None:
        budget, trains = self._session.request.budget, self.runner.setup is not None

        def named(name: str) -> list[StudyTrial]:
            return [c for c in self.study.candidates if c.parameters.get("name") == name]

        def is_well_inside(name: str) -> bool:
            return any(c.accepted and c.drop <= budget.allowed(c.achieved + c.drop) / 2 for c in named(name))

        def is_far_ahead(name: str) -> bool:
            if self.options.objective != "speed" or not is_well_inside(name):
                return False
            return any(c.accepted and self._estimated_speedup(c) > _BEYOND_FLOAT_ARITHMETIC for c in named(name))

        def seconds_to_repair() -> float:
            # Repairs must leave most of the time to training, which recovers more accuracy, or half to reductions.
            shares = 4 if trains else 2 if any(c.accepted for c in named(PLAIN_INT8)) else 1
            return (self.seconds_left - self._usual_seconds) / shares

        for name, make in fixed_candidates(
            self.runner, is_well_inside, is_far_ahead, seconds_to_repair, baseline=self.options.shows_onnx_runtime
        ):
            # One that was interrupted twice may be what kills the process.
            if len(named(name)) > (name == FLOAT) + 1 or any(c.state != "interrupted" for c in named(name)):
                continue
            if name != FLOAT and self.seconds_left < self._usual_seconds * (1 if name == REPAIRED_INT8 else 0.5):
                journal.note(f"No time is left for {name}")
                continue
            trial = self.study.ask(name)
            save_record(trial, record_of(trial, parameters={"name": name}))
            self._record(self.runner.attempt(trial, self.study.models_of(trial.number), make))

    @property
    def _usual_seconds(self) -> float:
        """What one calibration and its scoring take."""
        fixed = (c for c in self.study.candidates if c.parameters.get("name") in (FLOAT, PLAIN_INT8))
        return max((candidate.seconds for candidate in fixed), default=0.0)

    def _searched(self, estimator: TimeEstimator) -> None:
        options, setup = self.options, self.runner.setup
        usual = _CALIBRATION_TRIALS if setup is None else math.inf if self._limits.timeout else _USUAL_TRIALS
        reductions = ReductionPlanner.of(
            self.runner, self.study, options.objective, lambda: self.seconds_left > estimator.candidate
        )
        usual += _REDUCTION_TRIALS if reductions else 0
        most = usual if options.max_trials is None else options.max_trials
        if len(self.study.trials) >= most or self.seconds_left < estimator.candidate:
            return
        if setup and self._limits.timeout:
            estimator = dataclasses.replace(estimator, step=step_seconds(setup) * options.parallel)
        planner = self._planner = Planner(self.runner, self.study, estimator, reductions)
        workers = (
            self._session.enter_context(open_workers(options.launcher, options.parallel)) if self._packed else None
        )
        while (room := most - len(self.study.trials)) > 0:
            trials: list[optuna.Trial] = []
            while len(trials) < min(room, options.parallel) and (trial := planner.ask(trials, self.seconds_left)):
                trials.append(trial)
            if not trials:
                break
            for candidate in self._run(trials, workers, self.seconds_left - estimator.candidate):
                self._record(candidate)

    def _run(self, trials: list[optuna.Trial], workers: Workers | None, seconds: float) -> list[StudyTrial]:
        results, futures = [], {}
        for slot, trial in enumerate(trials):
            folder = self.study.models_of(trial.number).absolute()
            journal.note(f"Trying candidate {trial.number}: {record_of(trial).title}")
            if workers:
                order = (self._packed, trial, folder, time.time() + seconds, self.options.parallel)
                futures[trial] = workers.submit(slot, _run_in_worker, *order)
            else:
                results.append(
                    self.runner.attempt(trial, folder, functools.partial(self.runner.searched, trial, seconds))
                )
        for trial, future in journal.track(futures.items(), "Waiting for the trials"):
            try:
                results.append(
                    future.result(None if math.isinf(seconds) else max(self.seconds_left + self._reserve / 4, 0))
                )
            except Exception as error:
                told = (
                    "the time ran out" if isinstance(error, TimeoutError) else f"its process died: {gist(error, 120)}"
                )
                results.append(record_of(trial, state="failed", error=told))
                assert workers is not None
                workers.stop(trials.index(trial))
        return results

    def _record(self, candidate: StudyTrial) -> None:
        value = math.nan
        if candidate.state == "complete":
            candidate = self._timed(candidate)
            drop = math.inf if math.isnan(candidate.drop) else candidate.drop
            value = self.score(candidate) if candidate.accepted else _OUTSIDE - min(drop, -_OUTSIDE)
            where = "inside" if candidate.accepted else "not safely inside"
            lost = format_drop(candidate.drop, self._session.evaluator.metric.is_share)
            told = f"drop {lost}, {where} the budget; {candidate.speedup:.2f}×"
        else:
            told = f"{candidate.state}{f' ({candidate.error})' if candidate.error else ''}"
        self.study.tell(candidate, value)
        is_best = [c.number for c in self.ranked() if c.accepted][:1] == [candidate.number]
        journal.note(f"Candidate {candidate.number}, {candidate.title}: {told}{', the best so far' * is_best}")


def is_float(candidate: StudyTrial) -> bool:
    return candidate.title == FLOAT and candidate.kind == "fixed"


def speed_of(timing: Timing, reference: Timing, mode: str) -> dict[str, Any]:
    by_latency = reference.latency_ms.p50 / timing.latency_ms.p50
    speedup = by_latency if mode == "latency" else timing.calls_per_second / reference.calls_per_second
    return {"speedup": speedup, "latency_ms": timing.latency_ms.p50, "throughput": timing.calls_per_second}


@functools.lru_cache(maxsize=1)
def _runner(content: bytes) -> TrialRunner:
    """Kept for the process's next trial. Its work folder is cleared by the process that publishes."""
    # Only what the main process of this search pickled is ever unpickled.
    job: Job = pickle.loads(content)
    # This process ends by being killed, so its temporary files go there too.
    tempfile.tempdir = str(job.destination.parent)
    return TrialRunner(job, CompressionSession(job.request, job.destination).__enter__())


def _run_in_worker(content: bytes, trial: optuna.Trial, folder: Path, until: float, sharing: int) -> StudyTrial:
    import torch

    torch.set_num_threads(max(usable_cpus() // sharing, 1))
    with journal.muted(), quiet_optuna():
        runner = contextvars.copy_context().run(_runner, content)
        return runner.attempt(trial, folder, functools.partial(runner.searched, trial, until - time.time()))
