"""Runs compression and the accuracy-aware controller as a Lightning callback."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ovdeploy.errors import InputError, first_few
from ovdeploy.imports import import_extra
from ovdeploy.training.controller import AccuracyAwareController
from ovdeploy.training.lr_updater import AccuracyAwareLrUpdater
from ovdeploy.training.policies import Compression

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = import_extra("lightning.pytorch", "lightning", "The Lightning callback").Callback

__all__ = ["CompressionCallback"]


class CompressionCallback(Callback):
    """A Lightning callback that calls the hooks of a `Compression`, and can steer training by its accuracy.

    Args:
        compression: The model's policies.
        monitor: The name of a logged drop in accuracy. With it, the callback also keeps the best weights, and lowers
            the learning rate on a plateau.
        aim: Training stops once the monitored drop is at most this.
        patience: How many epochs without progress make a plateau.
    """

    def __init__(
        self, compression: Compression, *, monitor: str | None = None, aim: float = -math.inf, patience: int = 3
    ) -> None:
        self.compression = compression
        self.monitor = monitor
        self.aim = aim
        self.patience = patience
        self.controller: AccuracyAwareController | None = None
        self._resumed: dict[str, Any] | None = None
        self._is_in_epoch = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = self.compression.step
        step.optimizer = step.optimizer or trainer.optimizers[0]
        if self.monitor:
            updater = AccuracyAwareLrUpdater(trainer)
            self.controller = AccuracyAwareController(step.model, updater, aim=self.aim, patience=self.patience)
            if self._resumed:
                self.controller.load_state_dict(self._resumed)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # Not on_train_epoch_start, which a run that resumes within an epoch never gets.
        if not self._is_in_epoch:
            self.compression.epoch_begin(trainer.current_epoch)
            self._is_in_epoch = True
        self.compression.batch_begin()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        # Lightning has scaled the loss already, and keeps this very tensor, so it is changed in place.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        scale = (scaler.get_scale() if scaler else 1.0) / trainer.accumulate_grad_batches
        loss.copy_(self.compression.before_backward(loss / scale) * scale)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.compression.before_step()

    def on_train_batch_end(self, *_: Any) -> None:
        self.compression.batch_end()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning validates before it ends the epoch, and must see the model as it will be exported.
        self._end_epoch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch()
        if self.controller is None or not self.compression.is_settled:
            return
        if self.monitor not in trainer.callback_metrics:
            logged = first_few(trainer.callback_metrics) or "nothing"
            raise InputError(f"'{self.monitor}' was not logged in this epoch; the module logs {logged}.")
        drop = trainer.strategy.broadcast(float(trainer.callback_metrics[self.monitor]))
        self.controller.observe(drop)
        trainer.should_stop = trainer.should_stop or self.controller.done

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.controller:
            self.controller.restore_best()

    def state_dict(self) -> dict[str, Any]:
        controller = self.controller.state_dict() if self.controller else None
        return {"compression": self.compression.state_dict(), "controller": controller}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.compression.load_state_dict(state_dict["compression"])
        self._resumed = state_dict["controller"]

    def _end_epoch(self) -> None:
        """End the policies' epoch, unless that has been done already."""
        if self._is_in_epoch:
            self.compression.epoch_end()
            self._is_in_epoch = False
