"""Accuracy-aware training: after each epoch the exported IR is scored, since simulated and real INT8 differ."""

from __future__ import annotations

import dataclasses
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.calibration.judging import Judged, Screening, Shipped
from ovdeploy.calibration.trials import Trials
from ovdeploy.evaluation.budget import format_drop
from ovdeploy.training.controller import AccuracyAwareController
from ovdeploy.training.loop import Loop
from ovdeploy.training.run_folder import Epoch, RunFolder
from ovdeploy.training.trainee import Trainee


@dataclass(frozen=True)
class Examiner:
    """Turns weights into the file that would ship."""

    trials: Trials
    new_folder: Callable[[], Path]

    def ship(self, trainee: Trainee) -> Shipped:
        return trainee.ship(self.new_folder(), self.trials.settings)


class Run:
    def __init__(self, loop: Loop, examiner: Examiner, folder: RunFolder | None, earlier: Sequence[Epoch] = ()) -> None:
        """`earlier` is the history of the steps that led here."""
        self._earlier = earlier
        self.loop, self._examiner, self._folder = loop, examiner, folder
        self._team, self._plan = loop.course.team, loop.course.plan
        self._controller = AccuracyAwareController(loop.trainee.module, loop.updater, patience=self._plan.patience)
        self.history: list[Epoch] = []
        self.stopped = f"--epochs {self._plan.epochs} was reached"
        self.best: Screening | None = None
        self.best_epoch = self._judged_epoch = -1
        self._shipped: Shipped | None = None
        self._screening_seconds = 0.0

    def epochs(self) -> Iterator[Epoch]:
        """The state before any training, or that resumed from, and then each epoch's."""
        yield self.history[-1] if self.history else self._assess(0, math.nan, time.monotonic(), is_whole=True)
        for epoch in range(self.history[-1].epoch, self._plan.epochs):
            # Room is left for scoring the last epoch, and for the verdict.
            started, deadline = time.monotonic(), self._examiner.trials.limits.deadline - 3 * self._screening_seconds
            loss, is_whole = None, not self._team.agree(started > deadline)
            if is_whole:
                loss, is_whole = self.loop.run_epoch(epoch, deadline)
            if not is_whole:
                self.stopped = f"--timeout {self._examiner.trials.limits.timeout:g} was reached"
            if loss is not None:
                yield self._assess(epoch + 1, loss, started, is_whole=is_whole)
            if not is_whole:
                return

    @property
    def whole_history(self) -> list[Epoch]:
        before = self._earlier[-1].epoch if self._earlier else 0
        return [*self._earlier, *(dataclasses.replace(row, epoch=before + row.epoch) for row in self.history)]

    @property
    def may_stop(self) -> bool:
        """Whether the best weights are safely inside the budget on the search samples."""
        return self.best is not None and self.best.is_safe and self.history[-1].epoch >= self._plan.min_epochs

    def until_met(self, method: str) -> Judged | None:
        """Train until the held-out samples pass the best weights, or time is up. Only the leader gets a verdict."""
        trials, judged = self._examiner.trials, None
        for _ in self.epochs():
            # The last look is kept for the end.
            if self._team.agree(self.may_stop and self.best_epoch != self._judged_epoch and trials.looks_left > 1):
                judged = self._judge(method)
                if self._team.agree(bool(judged and judged.verdict.met is not False)):
                    return judged
        if judged is None and self.best_epoch == self._judged_epoch >= 0:
            # A resumed run repeats a look that was counted already.
            trials.looks -= 1
        return judged if judged and self.best_epoch == self._judged_epoch else self._judge(method)

    def best_trainee(self) -> Trainee:
        """A copy with the best weights."""
        trainee = self.loop.trainee.copy()
        trainee.module.load_state_dict(trainee.module.state_dict() | self._controller.best_weights)
        trainee.module.to("cpu")
        return trainee

    def best_shipped(self) -> Shipped:
        self._shipped = self._shipped or self._examiner.ship(self.best_trainee())
        return self._shipped

    def _judge(self, method: str) -> Judged | None:
        self._judged_epoch = self.best_epoch
        if not self._team.leads:
            return None
        epochs = f"{self.best_epoch} epoch{'s' * (self.best_epoch != 1)}" if self.best_epoch > 0 else "no epoch"
        judged = self._examiner.trials.verdict(f"{method}, {epochs} of training", self.best_shipped())
        if self.best_epoch >= 0:
            return judged
        self.stopped += " before the policies had made the model what was asked for"
        return dataclasses.replace(
            judged, title="an unfinished model", verdict=dataclasses.replace(judged.verdict, met=False)
        )

    def _assess(self, epoch: int, loss: float, started: float, *, is_whole: bool) -> Epoch:
        trials, trained = self._examiner.trials, time.monotonic()
        shipped = self._examiner.ship(self.loop.trainee) if self._team.leads else None
        screening = self._team.agree(trials.screening(shipped.engine) if shipped else None)
        assert screening is not None
        rate, self._screening_seconds = self.loop.learning_rate, time.monotonic() - trained
        is_best = self.loop.compression.is_settled and self._controller.observe(screening.drop, screening.divergence)
        if is_best:
            self.best, self.best_epoch, (self._shipped, shipped) = screening, epoch, (shipped, self._shipped)
        # A file that has had its verdict may yet be published.
        if shipped and not trials.has_judged(shipped.bundle):
            shutil.rmtree(shipped.bundle.path, ignore_errors=True)
        seconds = round(time.monotonic() - started, 2)
        self.history.append(Epoch(epoch, loss, rate, screening.achieved, screening.drop, is_best, seconds))
        drop, aim = (format_drop(value, trials.referee.metric.is_share) for value in (screening.drop, screening.aim))
        when = f"Epoch {epoch}{' (cut short)' * (not is_whole)}, loss {loss:.4g}" if epoch else "Before training"
        journal.note(f"{when}: drop {drop}" + f", aiming at {aim}" * math.isfinite(screening.aim))
        if self._folder and self._team.leads:
            # An epoch that was cut short could not be continued exactly.
            state = self.state_dict() if is_whole else None
            self._folder.write(self.loop.trainee.model, self.whole_history, state, is_best=is_best)
        return self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.loop.state_dict(),
            "controller": self._controller.state_dict(),
            "history": [vars(epoch) for epoch in self.history],
            "best_epoch": self.best_epoch,
            "judged_epoch": self._judged_epoch,
            "looks": self._examiner.trials.looks,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loop.load_state_dict(state)
        self._controller.load_state_dict(state["controller"])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_epoch, self._judged_epoch = state["best_epoch"], state["judged_epoch"]
        self._examiner.trials.looks = state["looks"]
        if self.best_epoch >= 0:
            # Scored again, as the budget may be another now.
            leads, trials = self._team.leads, self._examiner.trials
            self.best = self._team.agree(trials.screening(self.best_shipped().engine) if leads else None)
