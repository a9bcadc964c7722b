"""Runs a search: the fixed candidates, then rounds of trials."""

from __future__ import annotations

import dataclasses
import functools
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.select import Candidate
from ovdeploy.errors import gist
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.search.study.cascade_planner import MIDDLING_SHARE, CascadePlan, CascadePlanner, is_cascade
from ovdeploy.search.study.fixed import (
    FIXED_RECIPES,
    FLOAT,
    INT8_WEIGHTS,
    ONNX_BASELINE,
    PLAIN_INT8,
    REPAIRED_INT8,
    in_float_arithmetic,
    make_fixed,
)
from ovdeploy.search.study.options import SearchOptions
from ovdeploy.search.study.planner import Planner
from ovdeploy.search.study.records import Outlook, StudyTrial
from ovdeploy.search.study.rewrite_planner import RewritePlanner
from ovdeploy.search.study.standings import TIMING_SECONDS, Standings
from ovdeploy.search.study.steering import Steering, is_steered
from ovdeploy.search.study.storage import Study, record_of, save_record
from ovdeploy.search.study.time_estimator import TimeEstimator, step_seconds
from ovdeploy.search.study.trial_runner import WEIGHTS, TrialModel, TrialRunner
from ovdeploy.search.study.worker import run_trial
from ovdeploy.training.workers import Workers, open_workers, packed
from ovdeploy.transforms.int8 import source_backend

# The number of trials where the user sets no limit on trials or time, with training data.
_TRAINING_TRIALS = 8
# The same, without training data.
_CALIBRATION_TRIALS = 4
# The trials that are added to either where rewrites are tried.
_REWRITE_TRIALS = 4
# Where INT8 is this much faster than FP32, 16-bit arithmetic will not beat it.
_BEYOND_16_BITS = 2.2
# The same, for INT8 weights.
_BEYOND_INT8_WEIGHTS = 1.4
# A larger budget is worth a mention if it would buy this much more speed.
_NOTABLE_GAIN = 1.05
# The time kept for the last timings, tuning and the report, beside that for a verdict.
_CLOSING_SECONDS = 25
# A model that is made for a cascade aims a little under the share that a base may use, since forecasts move.
_BASE_SHARE = 0.8 * MIDDLING_SHARE

# Opens the next trial, given those that run beside it and the seconds that are left.
Ask = Callable[[Sequence[optuna.Trial], float], optuna.Trial | None]


class SearchLoop:
    """Fills a study with scored candidates until the trials or the time run out. Its `standings` rank them."""

    def __init__(self, runner: TrialRunner, study: Study, options: SearchOptions) -> None:
        self.runner = runner
        self.study = study
        self.options = options
        self._session = runner.session
        self._limits = runner.session.request.limits
        # The seconds before the deadline that no trial may use.
        self._reserve = 0.0
        self._planner: Planner | None = None
        self._rewrites: RewritePlanner | None = None
        # The candidates that their held-out tests rejected, as the result shows them, by their numbers.
        self._rejected: dict[int, StudyTrial] = {}
        self.standings = Standings(runner.session, study, options)
        self._cascades = CascadePlanner(runner, study, self.standings.estimated_speedup)
        # Packed now, so that a job that cannot be pickled is refused before any search.
        self._packed = packed(runner.job) if options.parallel > 1 or options.launcher != "local" else None

    def begin(self) -> None:
        """Record what an earlier run left unfinished, and then the float model."""
        scoring = self._session.evaluator.baseline_seconds
        self._reserve = min(scoring + _CLOSING_SECONDS, (self._limits.timeout or 0) / 2)
        if finished := [str(one.number) for one in self.study.candidates if one.state != "interrupted"]:
            journal.note(f"Resuming the search, with these candidates finished: {', '.join(finished)}")
        for candidate in self.study.unfinished():
            self.record(candidate)
        self._try_fixed([FLOAT])

    def run(self) -> None:
        """Try the fixed candidates that could beat INT8, and then the planner's trials."""
        self._session.unload()
        # Its statistics and graphs take as much memory as the model. The few trials that need it make it again.
        self.runner.context.forget(source_backend)
        self._try_fixed(self._fixed_names())
        scoring = self._session.evaluator.baseline_seconds
        self._try_searched(
            TimeEstimator(candidate=self._usual_seconds + 2 * TIMING_SECONDS, validation=scoring * 0.4 + 1)
        )

    def attempt_fixed(self, name: str, make: Callable[[], TrialModel]) -> StudyTrial:
        """Make and score the fixed candidate of this name, and return its record, which is yet to go to `record`."""
        trial = self.study.ask(name)
        save_record(trial, record_of(trial, parameters={"name": name}))
        record = self.runner.attempt(trial, self.study.models_of(trial.number), make)
        if record.state == "complete":
            # Its files go if it is not accepted, and `select` may still ask for its cost.
            self.standings.estimated_speedup(record)
        return record

    def record(self, candidate: StudyTrial) -> None:
        """Judge a candidate that has ended by what the earlier ones showed, and add it to the standings."""
        if candidate.state == "complete" and candidate.kind == "searched" and is_steered(candidate):
            steering = Steering(self._session.evaluator, [*self.study.candidates, candidate])
            is_asked_for = self.options.max_trials == 1 and bool(self.runner.job.search)
            candidate = steering.judged(candidate, is_asked_for=is_asked_for)
        elif candidate.state == "complete" and is_cascade(candidate):
            candidate = self._cascades.judged(candidate)
        self.standings.add(candidate)

    def offer(self, trial: StudyTrial) -> Candidate:
        """Copy a trial's model from the study into the work folder, and return it as a candidate to test."""
        session = self._session

        def objection(verdict: Verdict) -> str | None:
            # The bound allows for chance already, and says "not confirmed" where the margin is too small.
            if session.request.budget.needs_bound or trial.kind == "fixed":
                return None
            has_margin = trial.has_margin(verdict, len(session.evaluator.search_samples))
            return None if has_margin else "its drop is too close to the budget"

        # Where accuracy ranks the candidates, the search samples have chosen even a fixed one.
        is_chosen_by_drop = self.options.objective == "accuracy" and trial.fixed_name != FLOAT
        bundle = Bundle(shutil.copytree(self.standings.bundle_of(trial).path, session.stage.new_folder() / "winner"))
        weights = self.study.models_of(trial.number) / WEIGHTS
        return Candidate(
            trial.title,
            session.load(bundle),
            recipe=FIXED_RECIPES[trial.fixed_name] if trial.fixed_name else self.runner.recipe_of(trial.parameters),
            is_unsearched=trial.fixed_name not in (None, REPAIRED_INT8) and not is_chosen_by_drop,
            objection=objection,
            save_weights=functools.partial(shutil.copy, weights) if weights.exists() and self.runner.setup else None,
            details=trial,
        )

    def reject(self, trial: StudyTrial, verdict: Verdict) -> None:
        """Note that a candidate has failed its held-out test. The study keeps only what the search samples said."""
        lost = format_drop(verdict.drop, verdict.is_share)
        error = "; ".join(verdict.faults) or f"its drop on the held-out samples is {lost}"
        self._rejected[trial.number] = dataclasses.replace(trial, accepted=False, borderline=False, error=error)

    @property
    def outcomes(self) -> tuple[StudyTrial, ...]:
        """The record of each candidate for the result, where none that failed its held-out test is accepted."""
        return tuple(self._rejected.get(one.number, one) for one in self.study.candidates)

    def milder_than(self, rejected: StudyTrial) -> list[StudyTrial]:
        """Run and record one more trial, with milder rewrites or a more cautious cascade than the `rejected` one.

        Return a list of that trial if it is inside the budget. The list is empty if it is not, or if none could be run.
        """
        if self._planner is None or not self._has_room():
            return []
        if is_cascade(rejected):
            plan = self._cascades.milder_than(rejected, self._seconds_to_fit())
            trial = self._try_cascade(self._planner, plan) if plan else None
        elif trial := self._planner.ask_milder(rejected, self.seconds_left):
            self.record(self._run_here(trial, self.seconds_left))
        if trial is None:
            return []
        return [candidate for candidate in self.standings.ranked() if candidate.number == trial.number]

    def outlook(self, winner: StudyTrial, speedup: float) -> Outlook | None:
        """Return what twice the budget would buy beyond a winner with this speed-up; None if little or unknown."""
        drop = 2 * self._session.evaluator.allowed_drop
        work = self._rewrites.work_within(drop) if self._rewrites and is_steered(winner) else None
        gain = winner.work / work if work else 1.0
        return Outlook(drop, speedup * gain) if gain > _NOTABLE_GAIN else None

    @property
    def seconds_left(self) -> float:
        """The time that trials may still take, after what is kept for the verdict and for publishing."""
        return self._limits.deadline - self._reserve - time.monotonic()

    def _try_fixed(self, names: Iterable[str]) -> None:
        """Make and record each of these fixed candidates, unless the study has it already or the time is up."""
        for name in names:
            earlier = self._named(name)
            # One that was interrupted twice may be what kills the process. The float model gets a third try.
            most_tries = 3 if name == FLOAT else 2
            if len(earlier) >= most_tries or any(one.state != "interrupted" for one in earlier):
                continue
            if name != FLOAT and self.seconds_left < self._usual_seconds / 2:
                journal.note(f"No time is left for {name}")
                continue
            self.record(self.attempt_fixed(name, functools.partial(make_fixed, name, self.runner)))

    def _fixed_names(self) -> Iterator[str]:
        """Yield the fixed candidates beside FP32 and INT8 that are worth a try, the most promising first."""
        in_int8 = [one for one in (*self._named(PLAIN_INT8), *self._named(REPAIRED_INT8)) if one.accepted]
        is_for_speed = self.options.objective == "speed"
        secured = max((self.standings.estimated_speedup(one) for one in in_int8 if is_for_speed), default=0.0)
        for name in in_float_arithmetic(self._session.settings.device):
            if secured <= (_BEYOND_INT8_WEIGHTS if name == INT8_WEIGHTS else _BEYOND_16_BITS):
                yield name
        if self.options.shows_onnx_runtime:
            yield ONNX_BASELINE

    def _named(self, name: str) -> list[StudyTrial]:
        """Return each of the study's tries at the fixed candidate of this name."""
        return [candidate for candidate in self.study.candidates if candidate.fixed_name == name]

    @property
    def _usual_seconds(self) -> float:
        """The time that one calibration and its scoring take, going by the float model's scoring."""
        scoring = max((one.seconds for one in (*self._named(FLOAT), *self._named(PLAIN_INT8))), default=0.0)
        return max(scoring, self._session.evaluator.baseline_seconds / 2)

    @property
    def _seconds_for_a_trial(self) -> float:
        """The time that the next trial without training should have, going by those so far."""
        untrained = [one.seconds for one in self.study.trials if not one.history]
        return max([self._usual_seconds, *untrained])

    def _try_searched(self, estimator: TimeEstimator) -> None:
        """Run the planner's trials in rounds of `parallel`, until there are enough or it has no more."""
        options = self.options
        rewrites = self._rewrites = RewritePlanner.of(
            self.runner, self.study, options.objective, lambda: self.seconds_left > estimator.candidate
        )
        most = self._most_trials(has_rewrites=rewrites is not None)
        if self._counted_trials >= most or self.seconds_left < estimator.candidate:
            return
        if self.runner.setup and self._limits.timeout:
            estimator = dataclasses.replace(estimator, step=step_seconds(self.runner.setup) * options.parallel)
        self._planner = Planner(self.runner, self.study, estimator, rewrites)
        workers = None
        if self._packed:
            workers = self._session.enter_context(open_workers(options.launcher, options.parallel))
        planner = self._planner

        def run_rounds(ask: Ask) -> None:
            while (room := most - self._counted_trials) > 0 and self.seconds_left > self._seconds_for_a_trial:
                trials = self._next_round(ask, min(room, options.parallel))
                if not trials:
                    break
                seconds = self.seconds_left - estimator.candidate
                if workers:
                    records = self._run_in(workers, trials, seconds)
                else:
                    records = [self._run_here(trial, seconds) for trial in trials]
                for record in records:
                    self.record(record)

        if rewrites and options.cascade and self._cascades.is_possible():
            run_rounds(planner.ask_untrained)
            self._try_cascades(planner, rewrites)
        run_rounds(planner.ask)

    def _try_cascades(self, planner: Planner, rewrites: RewritePlanner) -> None:
        """Try cascades on the models that the path of rewrites gave, unless an earlier run of the study did."""
        if any(map(is_cascade, self.study.trials)) or not self._has_room():
            return
        # The path ends with a model that uses the whole budget, and a cascade needs some of it.
        base = rewrites.using_at_most(_BASE_SHARE)
        if base and self._has_room(trials=3) and self._cascades.has_data(self._seconds_to_fit()):
            self.record(self._run_here(planner.untrained(base), self.seconds_left))
        for plan in self._cascades.plans(self._seconds_to_fit):
            self._try_cascade(planner, plan)
            if not self._has_room():
                break

    def _try_cascade(self, planner: Planner, plan: CascadePlan) -> optuna.Trial:
        """Build a planned cascade from its base's stored model, record it as a trial, and return that."""
        trial = planner.untrained(plan.recipe)
        record = self.runner.attempt(trial, self._begin(trial), plan.make)
        self.record(dataclasses.replace(record, expected_drop=plan.expected_drop))
        return trial

    def _seconds_to_fit(self) -> float:
        return self.seconds_left - self._usual_seconds

    def _has_room(self, trials: int = 1) -> bool:
        """Return whether the user's limits leave the trials and the time for so many more, without training."""
        most = self.options.max_trials
        is_allowed = most is None or len(self.study.trials) + trials <= most
        return is_allowed and self.seconds_left >= trials * self._seconds_for_a_trial

    @property
    def _counted_trials(self) -> int:
        """The trials so far. Cascades are tried on top of the usual number, and count only against --max-trials."""
        return sum(self.options.max_trials is not None or not is_cascade(one) for one in self.study.trials)

    def _most_trials(self, *, has_rewrites: bool) -> float:
        """Return how many trials may follow the fixed candidates. A search that trains under a timeout has no limit."""
        if self.options.max_trials is not None:
            return self.options.max_trials
        if self.runner.setup and self._limits.timeout:
            return math.inf
        usual = _TRAINING_TRIALS if self.runner.setup else _CALIBRATION_TRIALS
        return usual + _REWRITE_TRIALS if has_rewrites else usual

    def _next_round(self, ask: Ask, size: float) -> list[optuna.Trial]:
        """Return up to `size` trials to run side by side."""
        trials: list[optuna.Trial] = []
        while len(trials) < size:
            trial = ask(trials, self.seconds_left)
            if trial is None:
                break
            trials.append(trial)
        return trials

    def _begin(self, trial: optuna.Trial) -> Path:
        """Tell the user that a trial begins, and return the folder for its files."""
        self._session.unload()
        journal.note(f"Trying candidate {trial.number}: {record_of(trial).title}")
        return self.study.models_of(trial.number).absolute()

    def _run_here(self, trial: optuna.Trial, seconds: float) -> StudyTrial:
        return self.runner.attempt(trial, self._begin(trial), functools.partial(self.runner.searched, trial, seconds))

    def _run_in(self, workers: Workers, trials: list[optuna.Trial], seconds: float) -> list[StudyTrial]:
        """Run each trial in a process of its own, and return their records. A dead or late one fails its trial."""
        futures = [
            workers.submit(
                slot, run_trial, self._packed, trial, self._begin(trial), time.time() + seconds, self.options.parallel
            )
            for slot, trial in enumerate(trials)
        ]
        records = []
        for slot in journal.track(range(len(trials)), "Waiting for the trials"):
            timeout = None if math.isinf(seconds) else max(self.seconds_left + self._reserve / 4, 0)
            try:
                records.append(futures[slot].result(timeout))
            except Exception as error:
                told = (
                    "the time ran out" if isinstance(error, TimeoutError) else f"its process died: {gist(error, 120)}"
                )
                records.append(record_of(trials[slot], state="failed", error=told))
                workers.stop(slot)
        return records
