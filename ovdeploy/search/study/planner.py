"""Decides what the next trial is, and whether the time is enough for one."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.compression.reductions.reducer import Reduction
from ovdeploy.search.study.fixed import ONNX_BASELINE, PLAIN_INT8
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.reduction_planner import ReductionPlanner
from ovdeploy.search.study.space import Space, TrainingRanges
from ovdeploy.search.study.storage import GUIDED_TRIALS, Study, record_of, save_record
from ovdeploy.search.study.trial_runner import LEAST_MACS, TrialRunner, is_only_reduced, quantized_epochs, title_of
from ovdeploy.training.loop import Loop
from ovdeploy.training.optimizers import RECOVERY_LR_SCALE, usual_rate
from ovdeploy.training.setup import TrainingSetup

_TIMED_STEPS = 4
# A step with quantizers against one without.
_QUANTIZED_COST = 1.7
# Fewer steps than this are not worth a trial.
_LEAST_STEPS = 20
_FIRST_MACS, _FURTHER_MACS = 0.25, 0.1
_MOST_MACS = 0.8
_MOST_IN_A_ROW = 5
_UNPRUNED = {"macs": 0.0, "quantization": "calibrate"}


@dataclass(frozen=True)
class TimeEstimator:
    """What things take on this machine, in seconds."""

    # To make, score and time a candidate that needs no training.
    candidate: float
    # To export and score once, and to train on one batch.
    validation: float
    step: float = 0.0

    def length(self, setup: TrainingSetup, parameters: Mapping[str, Any], seconds: float) -> dict[str, int] | None:
        """The epochs that fit a trial into `seconds`; None if too few do. Nothing is set that the user has set."""
        if "epochs" in parameters or math.isinf(seconds):
            return {}
        is_pruned, batches = parameters["macs"] >= LEAST_MACS, setup.batches
        extra = quantized_epochs(4, is_pruned=is_pruned) / 4 * _QUANTIZED_COST * (parameters["quantization"] == "train")
        # Pruning saves less time than multiply-adds, and the teacher stays as it was.
        is_for_size = bool(parameters.get("input_size")) and parameters["quantization"] != "train"
        weight = (is_pruned or is_for_size) * (1 - parameters["macs"] / 3) + extra
        if not weight:
            return {}
        # Wrapping or calibrating comes on top, as does each step of pruning.
        spare = seconds - 2 * self.candidate - (6 + 40 * parameters["macs"]) * self.validation / 4
        fitting = spare / (weight * (self.step * len(batches) + self.validation))
        if fitting >= 1:
            usual = setup.config.epochs
            # What is left after this trial may be too little for another.
            return {"epochs": int(fitting) if fitting < 1.6 * usual else usual}
        steps = int((spare / weight - self.validation) / self.step)
        return {"epochs": 1, "epoch_size": steps * batches.size} if steps >= _LEAST_STEPS else None


def step_seconds(setup: TrainingSetup) -> float:
    """Measured on a few batches, after as many to warm up."""
    brief = setup.with_config(dataclasses.replace(setup.config, epoch_size=_TIMED_STEPS * setup.batches.size))
    loop = Loop(brief, setup.trainable.copy(), recovering=True)
    with journal.muted():
        loop.run_epoch(0, math.inf)
        started = time.monotonic()
        loop.run_epoch(0, math.inf)
    return (time.monotonic() - started) / _TIMED_STEPS


def next_guess(
    done: Sequence[StudyTrial], pending: Sequence[float], most_macs: float, *, calibrates: bool
) -> dict[str, Any]:
    """Bisect the share of MACs removed, between the most that passed and the least that did not.

    Training with quantizers comes last in each, since it ends at once where it is not needed.
    """
    tried = [(c.parameters["macs"], c.accepted) for c in done if c.state in ("complete", "stopped")]
    if not calibrates and not tried and not pending:
        return {"macs": 0.0, "quantization": "train"}
    low = max((share for share, accepted in tried if accepted), default=0.0)
    high = min((share for share, accepted in tried if not accepted and share > low), default=None)
    edges = sorted({low, *(share for share in pending if low < share < (high or 1)), high or most_macs})
    below, above = max(itertools.pairwise(edges), key=lambda gap: gap[1] - gap[0], default=(low, low))
    share = (below + above) / 2
    if high is None and above == most_macs:
        # Accuracy falls quickly, so steps beyond what has passed are short.
        share = min(below + _FURTHER_MACS, share) if below else min(_FIRST_MACS, above)
    return {"macs": round(share, 2), "quantization": "train"}


class Planner:
    def __init__(
        self, runner: TrialRunner, study: Study, estimator: TimeEstimator, reductions: ReductionPlanner | None
    ) -> None:
        self._reductions = reductions
        self._setup, self._study, self._estimator = runner.setup, study, estimator
        self._given = sorted(runner.job.request.training)
        self._most_macs, training = 0.0, None
        if setup := runner.setup:
            iterative = runner.iterative_pruner(setup)
            most = round(min(0.9 * iterative.most_macs, _MOST_MACS), 2) if iterative else 0.0
            self._most_macs = most * (most > LEAST_MACS)
            rate = setup.config.lr or usual_rate(setup.trainable.module, setup.config, RECOVERY_LR_SCALE)
            training = TrainingRanges(setup.config, self._given, float(f"{rate:.3g}"), self._most_macs)
        self._space = Space.of(runner.job.search, training=training)

    def ask(self, pending: Sequence[optuna.Trial], seconds: float) -> optuna.Trial | None:
        """None where no further trial fits in `seconds`, or none is new."""
        space, waiting = self._space, [record_of(trial) for trial in pending]
        if seconds < self._estimator.candidate or self._keeps_failing():
            return None
        if self._reductions:
            if reduced := self._reduced(self._reductions, waiting, seconds):
                return reduced
            # What follows builds on their outcome.
            if any(is_only_reduced(c.parameters) for c in waiting) or self._reductions.is_final:
                return None
            space = dataclasses.replace(space, fixed={**space.fixed, **self._reductions.carried.parameters})
        taken = [c.parameters for c in (*self._study.trials, *waiting) if not self._is_planned(c)]
        guess = self._guess([c for c in waiting if not self._is_planned(c)], taken)
        cheapest = {"macs": _MOST_MACS, "quantization": "calibrate"} | dict(space.fixed) | space.within(guess or {})
        if (taken and not space.ranges) or self._completed(cheapest, seconds) is None:
            return None
        for _ in range(_MOST_IN_A_ROW):
            trial, guess = self._study.ask("trial", space, guess), None
            drawn = record_of(trial, title=title_of(record_of(trial).parameters))
            if not _is_among(drawn.parameters, taken) and (whole := self._completed(drawn.parameters, seconds)):
                save_record(trial, dataclasses.replace(drawn, parameters=whole))
                return trial
            self._study.discard(trial)
        return None

    def _reduced(
        self, reductions: ReductionPlanner, waiting: Sequence[StudyTrial], seconds: float
    ) -> optuna.Trial | None:
        """The next on the path of reductions; once those miss, the first that missed, with training."""
        if reduction := reductions.untrained(waiting):
            return self._untrained(reduction)
        if waiting or not (reduction := reductions.to_train()):
            return None
        # Half of the time is kept for pruning.
        parameters = self._completed({**reduction.parameters, **_UNPRUNED}, seconds / 2)
        return None if parameters is None else self._study.ask(title_of(parameters), Space({}, parameters, {}))

    def ask_milder(self, rejected: StudyTrial, seconds: float) -> optuna.Trial | None:
        if not (self._reductions and is_only_reduced(rejected.parameters)) or seconds < self._estimator.candidate:
            return None
        reduction = self._reductions.milder_than(Reduction.of(rejected.parameters))
        return self._untrained(reduction) if reduction else None

    def _untrained(self, reduction: Reduction) -> optuna.Trial:
        parameters = {**reduction.parameters, **({**_UNPRUNED, "epochs": 0} if self._setup else {})}
        return self._study.ask(title_of(parameters), Space({}, parameters, {}))

    def _is_planned(self, trial: StudyTrial) -> bool:
        """Whether it came from `_reduced`. Only the sampler's trials have calibration settings."""
        return bool(self._reductions and Reduction.of(trial.parameters) and "ranges" not in trial.parameters)

    def _keeps_failing(self) -> bool:
        last = self._study.trials[-_MOST_IN_A_ROW:]
        if is_stuck := len(last) == _MOST_IN_A_ROW and all(c.state == "failed" for c in last):
            journal.warn(f"The search ended early, as {len(last)} trials in a row failed; each candidate says why.")
        return is_stuck

    def _guess(self, waiting: Sequence[StudyTrial], taken: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        everything = [c for c in self._study.candidates if not self._is_planned(c)]
        done = [c for c in self._study.trials if not self._is_planned(c)]
        interrupted = [c.parameters for c in everything if c.kind == "searched" and c.state == "interrupted"]
        # Once only, since it may be what killed the process.
        guesses = [parameters for parameters in interrupted if interrupted.count(parameters) == 1]
        if self._setup and len(taken) < GUIDED_TRIALS:
            whole = min((len(c.float_layers) for c in everything if c.title == PLAIN_INT8), default=0)
            passed = (c for c in everything if c.accepted and "INT8" in c.title and c.title != ONNX_BASELINE)
            calibrates = any(len(c.float_layers) <= whole for c in passed)
            shares = [c.parameters["macs"] for c in waiting]
            guesses.append(next_guess(done, shares, self._most_macs, calibrates=calibrates))
        return next((guess for guess in guesses if not _is_among(self._space.within(guess), taken)), None)

    def _completed(self, parameters: Mapping[str, Any], seconds: float) -> dict[str, Any] | None:
        """With the length of its training, so that its recipe is whole; None if it does not fit."""
        if self._setup is None:
            return dict(parameters)
        fitted = {} if "epochs" in self._given else self._estimator.length(self._setup, parameters, seconds)
        if fitted is None or ("epoch_size" in fitted and "epoch_size" in (*self._given, *parameters)):
            return None
        return {"epochs": self._setup.config.epochs, **parameters, **fitted}


def _is_among(parameters: Mapping[str, Any], taken: Sequence[Mapping[str, Any]]) -> bool:
    return any(parameters.items() <= other.items() for other in taken)
