"""Accuracy-aware training: after each epoch the exported IR is scored, since simulated and real INT8 differ."""

from __future__ import annotations

import dataclasses
import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.evaluation.evaluator import ValidationScore
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.evaluation.limits import Limit, StopReason
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.training.controller import AccuracyAwareController
from ovdeploy.training.loop import Loop
from ovdeploy.training.policies import Policy
from ovdeploy.training.run_folder import Epoch, RunFolder
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel

# The loss counts as falling if an epoch cuts it to this share.
_FALLING_LOSS = 0.9
# After a miss on the held-out samples, only luck would pass the same output error. It must fall to this share.
_AFTER_A_REJECTION = 0.7


class Trainer:
    """Trains a model epoch by epoch, scores its exported IR after each, and keeps the best weights.

    Args:
        setup: The data, loss, teacher and settings.
        student: The model, which is trained in place.
        policies: The policies to use beside the default ones.
        folder: Where checkpoints and the history are written, if anywhere.
        recovering: Whether the model has been pruned, and so needs a higher learning rate.
        earlier: The history of the steps that led here.

    Attributes:
        history: One row for the start and for each epoch so far.
        stopped: The limit that ends this training, unless the caller stops it first.
        best: The score of the best weights on the search samples, or None if no epoch has counted yet.
        best_epoch: The epoch of those weights, or -1.
        tested_epoch: The epoch whose weights were last tested on the held-out samples, or -1.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        student: TrainableModel,
        policies: Sequence[Policy],
        folder: RunFolder | None = None,
        *,
        recovering: bool,
        earlier: Sequence[Epoch] = (),
    ) -> None:
        self.setup = setup
        self._folder = folder
        self._earlier = earlier
        self._group = setup.group
        self._config = setup.config
        self._evaluator = setup.evaluator
        loop = self.loop = Loop(setup, student, policies, recovering=recovering)
        for policy in loop.policies:
            if policy.epochs_needed > self._config.epochs:
                name = type(policy).__name__
                raise InputError(f"{name} needs {policy.epochs_needed} epochs, and --epochs is {self._config.epochs}.")
        self._controller = AccuracyAwareController(loop.trainable.module, loop.updater, patience=self._config.patience)
        self.history: list[Epoch] = []
        self.stopped = StopReason.reached(Limit.EPOCHS, self._config.epochs)
        self.best: ValidationScore | None = None
        self.best_epoch = self.tested_epoch = -1
        self._loaded: LoadedModel | None = None
        self._scoring_seconds = 0.0
        self._error_to_beat = math.inf

    def epochs(self) -> Iterator[Epoch]:
        """Train, and yield a row of history for the starting point and then after each epoch."""
        yield self.history[-1] if self.history else self._assess(0, math.nan, time.monotonic(), is_whole=True)
        for epoch in range(self.history[-1].epoch, self._config.epochs):
            # Room is left for scoring the last epoch, and for the verdict.
            started = time.monotonic()
            deadline = self.setup.limits.deadline - 3 * self._scoring_seconds
            loss = None
            is_whole = not self._group.broadcast(started > deadline)
            if is_whole:
                loss, is_whole = self.loop.run_epoch(epoch, deadline)
            if not is_whole:
                self.stopped = StopReason.reached(Limit.TIMEOUT, self.setup.limits.timeout)
            if loss is not None:
                yield self._assess(epoch + 1, loss, started, is_whole=is_whole)
            if not is_whole:
                return

    @property
    def timed_out(self) -> bool:
        """Whether the time limit cut the training short."""
        return self.stopped.limit is Limit.TIMEOUT

    @property
    def whole_history(self) -> list[Epoch]:
        """The rows of the `earlier` training followed by those of this one, whose epoch numbers go on from theirs."""
        before = self._earlier[-1].epoch if self._earlier else 0
        return [*self._earlier, *(dataclasses.replace(row, epoch=before + row.epoch) for row in self.history)]

    @property
    def may_stop(self) -> bool:
        """Whether training may end, because `min_epochs` have run and the best weights are safely inside the budget.

        That is judged on the search samples. After `reject_best`, their output error must also have fallen enough.
        """
        is_safe = self.best is not None and self.best.is_safe and self._controller.best_error <= self._error_to_beat
        return is_safe and self.history[-1].epoch >= self._config.min_epochs

    def reject_best(self) -> None:
        """Record that the best weights missed the budget on the held-out samples.

        `may_stop` then stays false until the error against the float model's outputs has fallen to 70% of theirs. The
        next epoch replaces them as the best whatever its drop, so that a plateau never leads back to them.
        """
        self._error_to_beat = self._controller.best_error * _AFTER_A_REJECTION
        self._controller.best_drop = math.inf

    def best_model(self) -> TrainableModel:
        """Return a copy of the model, on the CPU, with the best weights so far."""
        trainable = self.loop.trainable.copy()
        trainable.module.load_state_dict(trainable.module.state_dict() | self._controller.best_weights)
        trainable.module.to("cpu")
        return trainable

    def best_loaded(self) -> LoadedModel:
        """Return the best weights as an exported and loaded bundle, exporting them only if that was not done yet."""
        self._loaded = self._loaded or self.setup.export(self.best_model())
        return self._loaded

    def _assess(self, epoch: int, loss: float, started: float, *, is_whole: bool) -> Epoch:
        """Export and score the present weights, keep them if they are the best, and add and return a row of history.

        It also writes the checkpoints, if the run has a folder. `started` is when the epoch began, and `is_whole` is
        false if the time limit cut it short.
        """
        trained = time.monotonic()
        loaded = self.setup.export(self.loop.trainable) if self._group.is_main else None
        evaluator = self._evaluator
        measured = self._group.broadcast(
            (evaluator.validate(loaded.engine), evaluator.disagreement(loaded.engine)) if loaded else None
        )
        assert measured is not None
        score, error = measured
        rate = self.loop.learning_rate
        self._scoring_seconds = time.monotonic() - trained
        # The averaged weights trail the last steps, so progress may show in the loss an epoch before the score.
        if self.loop.average and self.history and loss < _FALLING_LOSS * self.history[-1].loss:
            self._controller.stale = 0
        lowerings = self._controller.lowerings
        # Drops below half the budget are noise, so those epochs are ranked by their output error.
        only_for_budget = self.loop.average and not self._config.min_epochs
        drop = max(score.drop, self._evaluator.budget.allowed(score.baseline) / 2) if only_for_budget else score.drop
        is_best = self.loop.compression.is_settled and self._controller.observe(drop, error)
        if self.loop.average and self._controller.lowerings > lowerings:
            # Training goes on from the best weights themselves.
            self.loop.average.lead = []
        # A file that has had its verdict may yet be published.
        is_tested = is_best and self.best_epoch == self.tested_epoch
        if is_best:
            self.best = score
            self.best_epoch = epoch
            # The new files are kept, and those of the earlier best are removed instead.
            self._loaded, loaded = loaded, self._loaded
        if loaded and not is_tested:
            shutil.rmtree(loaded.bundle.path, ignore_errors=True)
        seconds = round(time.monotonic() - started, 2)
        self.history.append(
            Epoch(
                epoch=epoch,
                loss=loss,
                learning_rate=rate,
                metric=score.achieved,
                drop=score.drop,
                best=is_best,
                seconds=seconds,
            )
        )
        lost, aim = (format_drop(value, self._evaluator.metric.is_share) for value in (score.drop, score.aim))
        cut_short = "" if is_whole else " (cut short)"
        when = f"Epoch {epoch}{cut_short}, loss {loss:.4g}" if epoch else "Before training"
        journal.note(f"{when}: drop {lost}, aiming at {aim}")
        if self._folder and self._group.is_main:
            # An epoch that was cut short could not be continued exactly.
            state = self.state_dict() if is_whole else None
            self._folder.write(self.loop.trainable.model, self.whole_history, state, is_best=is_best)
        return self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume this training exactly."""
        return {
            **self.loop.state_dict(),
            "controller": self._controller.state_dict(),
            "history": [vars(epoch) for epoch in self.history],
            "best_epoch": self.best_epoch,
            "error_to_beat": self._error_to_beat,
            "budget": vars(self._evaluator.budget),
            # The stored names of the epoch last tested, and of the number of held-out tests.
            "judged_epoch": self.tested_epoch,
            "looks": self._evaluator.tests_used,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, and score the best weights again."""
        self.loop.load_state_dict(state)
        self._controller.load_state_dict(state["controller"])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_epoch = state["best_epoch"]
        self.tested_epoch = state["judged_epoch"]
        if "budget" not in state:
            # Earlier checkpoints measured the output error in another way.
            self._controller.best_error = self._controller.least_error = math.inf
        elif state["budget"] == vars(self._evaluator.budget):
            self._error_to_beat = state["error_to_beat"]
        self._evaluator.resume(state["looks"])
        if self.best_epoch >= 0:
            # Scored again, as the budget may have changed.
            self.best = self._group.broadcast(
                self._evaluator.validate(self.best_loaded().engine) if self._group.is_main else None
            )
