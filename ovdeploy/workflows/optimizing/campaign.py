"""Runs a search: the fixed candidates, then rounds of trials. Timing happens between rounds, when nothing else runs."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
import pickle
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.trials import Limits
from ovdeploy.errors import gist
from ovdeploy.evaluation.budget import format_drop
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.runtime.timing import Timing
from ovdeploy.training.optimizers import RECOVERING, usual_rate
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.optimizing.fixed import FLOAT, PEER, PLAIN_INT8, REPAIRED_INT8, fixed_candidates
from ovdeploy.workflows.optimizing.pacing import Pacer, next_guess, step_seconds
from ovdeploy.workflows.optimizing.records import Candidate
from ovdeploy.workflows.optimizing.space import Space, Training
from ovdeploy.workflows.optimizing.study import GUIDED_TRIALS, Study, note, noted, quiet_optuna
from ovdeploy.workflows.optimizing.workshop import BUNDLE, LEAST_MACS, Job, Workshop, title_of
from ovdeploy.workflows.workers import Workers, open_workers, packed

_TIMING_SECONDS = 0.5
_MOST_MACS = 0.8
# Without a limit on trials or time.
_USUAL_TRIALS, _CALIBRATION_TRIALS = 8, 4
_MOST_FAILURES_IN_A_ROW = 5
# Any candidate outside the budget is worth less than any inside it.
_OUTSIDE = -1e4


@dataclass(frozen=True)
class Goals:
    mode: str
    objective: str
    max_trials: int | None
    parallel: int
    launcher: str
    # The user's ranges, and the training options that they set.
    search: Mapping[str, Any]
    given: Sequence[str]
    shows_onnx_runtime: bool


class Campaign:
    def __init__(self, shop: Workshop, study: Study, goals: Goals) -> None:
        self.shop, self.study, self.goals = shop, study, goals
        self._assignment, self._limits = shop.assignment, shop.assignment.terms.limits
        self._reserve = 0.0

    def run(self) -> None:
        trials, started = self._assignment.trials, time.monotonic()
        trials.referee.baseline(trials.split.outside_calibration)
        scoring = time.monotonic() - started
        # For a verdict or two, the last timings, tuning and the report.
        self._reserve = min(scoring + 15, (self._limits.timeout or 0) / 2)
        for candidate in self.study.unfinished():
            self._record(candidate)
        self._fixed()
        seconds = [c.seconds for c in self.study.candidates if c.kind == "fixed"]
        self._searched(Pacer(max(seconds) + 2 * _TIMING_SECONDS, scoring * 0.4 + 1))

    @property
    def seconds_left(self) -> float:
        return self._limits.deadline - self._reserve - time.monotonic()

    def bundle_of(self, candidate: Candidate) -> Bundle:
        return Bundle(self.study.models_of(candidate.number) / BUNDLE)

    def ranked(self) -> list[Candidate]:
        accepted = (candidate for candidate in self.study.candidates if candidate.accepted and candidate.title != PEER)
        return sorted(accepted, key=lambda candidate: -candidate.merit(self.goals.objective))

    def _fixed(self) -> None:
        def named(name: str) -> list[Candidate]:
            return [c for c in self.study.candidates if c.parameters.get("name") == name and c.state != "interrupted"]

        for name, make in fixed_candidates(
            self.shop, lambda name: any(c.accepted for c in named(name)), peer=self.goals.shows_onnx_runtime
        ):
            longest = max((c.seconds for c in self.study.candidates if c.kind == "fixed"), default=0)
            if named(name):
                continue
            if name != FLOAT and self.seconds_left < longest * (1 if name == REPAIRED_INT8 else 0.5):
                journal.note(f"No time is left for {name}")
                continue
            self._assignment.trials.limits = Limits(max(self.seconds_left - longest, 1e-3))
            trial = self.study.ask(name)
            note(trial, noted(trial, parameters={"name": name}))
            self._record(self.shop.attempt(trial, self.study.models_of(trial.number), make))

    def _searched(self, pacer: Pacer) -> None:
        goals, school = self.goals, self.shop.school
        usual = _CALIBRATION_TRIALS if school is None else math.inf if self._limits.timeout else _USUAL_TRIALS
        most = usual if goals.max_trials is None else goals.max_trials
        if len(self._trials()) >= most or self.seconds_left < pacer.candidate:
            return
        space, most_macs = self._space()
        if school and self._limits.timeout:
            pacer = dataclasses.replace(
                pacer, step=step_seconds(school) * (goals.parallel if goals.launcher == "local" else 1)
            )
        is_alone = goals.parallel == 1 and goals.launcher == "local"
        workers = None if is_alone else self._assignment.enter_context(open_workers(goals.launcher, goals.parallel))
        while (room := most - len(self._trials())) > 0 and not self._keeps_failing():
            trials: list[optuna.Trial] = []
            while len(trials) < min(room, goals.parallel) and (trial := self._ask(space, most_macs, pacer, trials)):
                trials.append(trial)
            if not trials:
                break
            for candidate in self._run(trials, workers, self.seconds_left - pacer.candidate):
                self._record(candidate)

    def _trials(self) -> list[Candidate]:
        return [c for c in self.study.candidates if c.kind == "searched" and c.state != "interrupted"]

    def _keeps_failing(self) -> bool:
        last = self._trials()[-_MOST_FAILURES_IN_A_ROW:]
        if is_stuck := len(last) == _MOST_FAILURES_IN_A_ROW and all(c.state == "failed" for c in last):
            journal.warn(f"The search ended early, as {len(last)} trials in a row failed: {last[-1].error}.")
        return is_stuck

    def _space(self) -> tuple[Space, float]:
        shop, school, training, most_macs = self.shop, self.shop.school, None, 0.0
        if school:
            narrowing = shop.narrowing(school)
            most_macs = round(min(0.9 * narrowing.most_macs, _MOST_MACS), 2) if narrowing else 0.0
            most_macs *= most_macs > LEAST_MACS
            rate = school.plan.lr or usual_rate(school.trainee.module, school.plan, RECOVERING)
            training = Training(school.plan, self.goals.given, float(f"{rate:.3g}"), most_macs)
        return Space.of(self.goals.search, is_transformer=shop.recipe.transformer, training=training), most_macs

    def _ask(self, space: Space, most_macs: float, pacer: Pacer, pending: list[optuna.Trial]) -> optuna.Trial | None:
        """None where no further trial fits in the time, or none is new."""
        school, done, guess = self.shop.school, self._trials(), None
        last = self.study.candidates[-2:]
        if last[-1].state == "interrupted" and last[-1].parameters != last[0].parameters and not pending:
            # Once only, since it may be what killed the process.
            guess = dict(last[-1].parameters)
        elif school and len(done) + len(pending) < GUIDED_TRIALS:
            whole = min((len(c.float_layers) for c in self.study.candidates if c.title == PLAIN_INT8), default=0)
            calibrates = any("INT8" in c.title and len(c.float_layers) <= whole for c in self.ranked())
            guess = next_guess(done, [noted(t).parameters["macs"] for t in pending], most_macs, calibrates=calibrates)
        if self.seconds_left < pacer.candidate:
            return None
        # The cheapest trial that trains decides, so that the study is not left with one that never ran.
        cheapest = {"macs": _MOST_MACS, "quantization": "calibrate"} | dict(space.fixed) | space.within(guess or {})
        if school and pacer.length(school, cheapest, self.seconds_left) is None:
            return None
        known = [dict(c.parameters) for c in (*done, *map(noted, pending))]
        if not space.ranges and any(dict(space.fixed).items() <= parameters.items() for parameters in known):
            return None
        trial = self.study.ask("trial", space, guess)
        parameters = dict(noted(trial).parameters)
        if school and "epochs" not in self.goals.given:
            parameters |= pacer.length(school, parameters, self.seconds_left) or {}
        note(trial, noted(trial, title=title_of(parameters), parameters=parameters))
        return trial

    def _run(self, trials: list[optuna.Trial], workers: Workers | None, seconds: float) -> list[Candidate]:
        known, results, futures = [c.parameters for c in self._trials() if c.state == "complete"], [], {}
        for slot, trial in enumerate(trials):
            candidate, folder = noted(trial), self.study.models_of(trial.number).absolute()
            if candidate.parameters in known:
                results.append(dataclasses.replace(candidate, state="stopped", error="the same as an earlier trial"))
                continue
            known.append(candidate.parameters)
            journal.note(f"Trying candidate {trial.number}: {candidate.title}")
            if workers:
                threads = self.goals.parallel if workers.are_local else 1
                futures[trial] = workers.submit(
                    slot, _elsewhere, self._packed, trial, folder, time.time() + seconds, threads
                )
            else:
                results.append(self.shop.attempt(trial, folder, functools.partial(self.shop.searched, trial, seconds)))
        for trial, future in journal.track(futures.items(), "Waiting for the trials"):
            try:
                results.append(
                    future.result(None if math.isinf(seconds) else max(self.seconds_left + self._reserve / 4, 0))
                )
            except Exception as error:
                told = (
                    "the time ran out" if isinstance(error, TimeoutError) else f"its process died: {gist(error, 120)}"
                )
                results.append(noted(trial, state="failed", error=told))
                assert workers is not None
                workers.stop(trials.index(trial))
        return results

    @functools.cached_property
    def _packed(self) -> bytes:
        return packed(self.shop.job)

    def _record(self, candidate: Candidate) -> None:
        value, trials, assignment = math.nan, self._assignment.trials, self._assignment
        if candidate.state == "complete":
            before, after = assignment.timings(
                [assignment.source, self.bundle_of(candidate)], _TIMING_SECONDS, self.goals.mode
            )
            # The float model is the yardstick itself.
            before = after if candidate.title == FLOAT and candidate.kind == "fixed" else before
            candidate = dataclasses.replace(candidate, **speed_of(after, before, self.goals.mode))
            drop = math.inf if math.isnan(candidate.drop) else candidate.drop
            value = candidate.merit(self.goals.objective) if candidate.accepted else _OUTSIDE - min(drop, -_OUTSIDE)
            where = "inside" if candidate.accepted else "not safely inside"
            lost = format_drop(candidate.drop, trials.referee.metric.is_share)
            told = f"drop {lost}, {where} the budget; {candidate.speedup:.2f}×"
        else:
            told = f"{candidate.state}{f' ({candidate.error})' if candidate.error else ''}"
        self.study.tell(candidate, value)
        is_best = [c.number for c in self.ranked()[:1]] == [candidate.number]
        journal.note(f"Candidate {candidate.number}, {candidate.title}: {told}{', the best so far' * is_best}")


def speed_of(timing: Timing, reference: Timing, mode: str) -> dict[str, Any]:
    by_latency = reference.latency_ms.p50 / timing.latency_ms.p50
    speedup = by_latency if mode == "latency" else timing.calls_per_second / reference.calls_per_second
    return {"speedup": speedup, "latency_ms": timing.latency_ms.p50, "throughput": timing.calls_per_second}


@functools.lru_cache(maxsize=1)
def _workshop(content: bytes) -> Workshop:
    """Kept for the process's next trial. Its work folder is cleared by the process that publishes."""
    # Only what the leader of this very search pickled is ever unpickled.
    job: Job = pickle.loads(content)
    return Workshop(job, Assignment(job.terms, job.destination).__enter__())


def _elsewhere(content: bytes, trial: optuna.Trial, folder: Path, until: float, sharing: int) -> Candidate:
    import torch

    torch.set_num_threads(max(usable_cpus() // sharing, 1))
    with journal.muted(), quiet_optuna():
        shop = contextvars.copy_context().run(_workshop, content)
        return shop.attempt(trial, folder, functools.partial(shop.searched, trial, until - time.time()))
