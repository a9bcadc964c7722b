"""Decides what the next trial is, and whether there is one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.compression.study.fixed import PEER, PLAIN_INT8
from ovdeploy.compression.study.records import StudyTrial
from ovdeploy.compression.study.space import Space, TrainingRanges
from ovdeploy.compression.study.storage import GUIDED_TRIALS, Study, note, noted
from ovdeploy.compression.study.time_estimator import TimeEstimator, next_guess
from ovdeploy.compression.study.trial_runner import LEAST_MACS, TrialRunner, title_of
from ovdeploy.training.optimizers import RECOVERING, usual_rate

_MOST_MACS = 0.8
_MOST_IN_A_ROW = 5


class Planner:
    def __init__(self, runner: TrialRunner, study: Study, estimator: TimeEstimator) -> None:
        self._setup, self._study, self._estimator = runner.setup, study, estimator
        self._given = sorted(runner.job.request.training)
        self._most_macs, training = 0.0, None
        if setup := runner.setup:
            iterative = runner.iterative(setup)
            most = round(min(0.9 * iterative.most_macs, _MOST_MACS), 2) if iterative else 0.0
            self._most_macs = most * (most > LEAST_MACS)
            rate = setup.config.lr or usual_rate(setup.trainable.module, setup.config, RECOVERING)
            training = TrainingRanges(setup.config, self._given, float(f"{rate:.3g}"), self._most_macs)
        self._space = Space.of(runner.job.search, is_transformer=runner.search.config.transformer, training=training)

    def ask(self, pending: Sequence[optuna.Trial], seconds: float) -> optuna.Trial | None:
        """None where no further trial fits in `seconds`, or none is new."""
        space, waiting = self._space, [noted(trial) for trial in pending]
        if seconds < self._estimator.candidate or self._keeps_failing():
            return None
        taken = [c.parameters for c in (*self._study.trials, *waiting)]
        guess = self._guess(waiting, taken)
        cheapest = {"macs": _MOST_MACS, "quantization": "calibrate"} | dict(space.fixed) | space.within(guess or {})
        if (taken and not space.ranges) or self._completed(cheapest, seconds) is None:
            return None
        for _ in range(_MOST_IN_A_ROW):
            trial, guess = self._study.ask("trial", space, guess), None
            drawn = noted(trial, title=title_of(noted(trial).parameters))
            if not _is_among(drawn.parameters, taken) and (whole := self._completed(drawn.parameters, seconds)):
                note(trial, dataclasses.replace(drawn, parameters=whole))
                return trial
            self._study.discard(trial)
        return None

    def _keeps_failing(self) -> bool:
        last = self._study.trials[-_MOST_IN_A_ROW:]
        if is_stuck := len(last) == _MOST_IN_A_ROW and all(c.state == "failed" for c in last):
            journal.warn(f"The search ended early, as {len(last)} trials in a row failed: {last[-1].error}.")
        return is_stuck

    def _guess(self, waiting: Sequence[StudyTrial], taken: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        everything, done = self._study.candidates, self._study.trials
        interrupted = [c.parameters for c in everything if c.kind == "searched" and c.state == "interrupted"]
        # Once only, since it may be what killed the process.
        guesses = [parameters for parameters in interrupted if interrupted.count(parameters) == 1]
        if self._setup and len(taken) < GUIDED_TRIALS:
            whole = min((len(c.float_layers) for c in everything if c.title == PLAIN_INT8), default=0)
            passed = (c for c in everything if c.accepted and "INT8" in c.title and c.title != PEER)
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
