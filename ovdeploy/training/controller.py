"""Keeps the best weights, and answers a plateau by going back to them at a lower learning rate."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.training.lr_updater import AccuracyAwareLrUpdater
from ovdeploy.training.policies import Compression

# The error counts as falling if it gets below this share of the least so far.
_PROGRESS = 0.98
# The attributes that a checkpoint holds.
_STORED = ("best_drop", "best_error", "least_error", "stale", "lowerings", "best_weights")


class AccuracyAwareController:
    """Keeps the best weights of a training run, and goes back to them at a lower learning rate on a plateau.

    Call `observe` with the drop in accuracy after each epoch, and stop once `done` is true.

    Args:
        model: The model that is trained.
        updater: The learning-rate schedule to lower.
        compression: If given, the epochs before it has reached its final sparsity and precision are ignored.
        aim: The drop at or below which training is `done`.
        patience: How many epochs without progress make a plateau.
        factor: What the learning rate is multiplied by on a plateau.
    """

    def __init__(
        self,
        model: nn.Module,
        updater: AccuracyAwareLrUpdater,
        *,
        compression: Compression | None = None,
        aim: float = -math.inf,
        patience: int = 3,
        factor: float = 0.5,
    ) -> None:
        if patience < 1:
            raise InputError(f"The patience is {patience}; it must be 1 or more.")
        if not 0 < factor < 1:
            raise InputError(f"The factor is {factor}; it must lie between 0 and 1.")
        self.model = model
        self.updater = updater
        self.aim = aim
        self.patience = patience
        self.factor = factor
        self._compression = compression
        self.best_drop = self.best_error = self.least_error = math.inf
        self.stale = self.lowerings = 0
        self.best_weights: dict[str, Tensor] = {}

    @property
    def done(self) -> bool:
        """Whether the best drop so far is at most `aim`."""
        return self.best_drop <= self.aim

    def observe(self, drop: float, error: float = math.inf) -> bool:
        """Record an epoch's result, answer a plateau, and return whether the present weights are the best so far.

        Args:
            drop: The loss in accuracy against the float model.
            error: Any smoother measure, such as a loss. It breaks ties, and while it falls there is no plateau:
                accuracy on a few thousand samples can stand still by chance.
        """
        if self._compression and not self._compression.is_settled:
            return False
        drop, error = (math.inf if math.isnan(value) else value for value in (drop, error))
        is_best = not self.best_weights or (drop, error) < (self.best_drop, self.best_error)
        self.stale = 0 if is_best or error < _PROGRESS * self.least_error else self.stale + 1
        self.least_error = min(self.least_error, error)
        if is_best:
            self.best_drop = drop
            self.best_error = error
            tensors = self.model.state_dict().items()
            self.best_weights = {name: t.to("cpu", copy=True) for name, t in tensors if isinstance(t, Tensor)}
        elif self.stale >= self.patience:
            journal.note(f"No progress in {self.stale} epoch(s): back to the best weights, at a lower learning rate")
            self.restore_best()
            self.updater.disable_warmup()
            self.updater.base_lrs = [rate * self.factor for rate in self.updater.base_lrs]
            self.stale = 0
            self.lowerings = self.lowerings + 1
        return is_best

    def restore_best(self) -> None:
        """Load the best weights so far into the model."""
        self.model.load_state_dict(self.model.state_dict() | self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        """Return the best weights and the counters, for a checkpoint."""
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Load the optimizer's and the scheduler's state first."""
        vars(self).update({name: state[name] for name in _STORED})
        if self.lowerings:
            self.updater.disable_warmup()
