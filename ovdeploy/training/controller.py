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

_PROGRESS = 0.98
_STORED = ("best_drop", "best_error", "least_error", "stale", "lowerings", "best_weights")


class AccuracyAwareController:
    """Call `observe` with the drop in accuracy after each epoch. It is `done` once that is at most `aim`.

    Given the `compression`, it ignores the epochs before that has reached its final sparsity and precision.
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
        self.model, self.updater, self.aim, self.patience, self.factor = model, updater, aim, patience, factor
        self._compression = compression
        self.best_drop = self.best_error = self.least_error = math.inf
        self.stale = self.lowerings = 0
        self.best_weights: dict[str, Tensor] = {}

    @property
    def done(self) -> bool:
        return self.best_drop <= self.aim

    def observe(self, drop: float, error: float = math.inf) -> bool:
        """Whether these are the best weights so far.

        `error` is any smoother measure, such as a loss. It breaks ties, and while it falls there is no plateau:
        accuracy on a few thousand samples can stand still by chance.
        """
        if self._compression and not self._compression.is_settled:
            return False
        drop, error = (math.inf if math.isnan(value) else value for value in (drop, error))
        is_best = not self.best_weights or (drop, error) < (self.best_drop, self.best_error)
        self.stale = 0 if is_best or error < _PROGRESS * self.least_error else self.stale + 1
        self.least_error = min(self.least_error, error)
        if is_best:
            self.best_drop, self.best_error = drop, error
            tensors = self.model.state_dict().items()
            self.best_weights = {name: t.to("cpu", copy=True) for name, t in tensors if isinstance(t, Tensor)}
        elif self.stale >= self.patience:
            journal.note(f"No progress in {self.stale} epoch(s): back to the best weights, at a lower learning rate")
            self.restore_best()
            self.updater.disable_warmup()
            self.updater.base_lrs = [rate * self.factor for rate in self.updater.base_lrs]
            self.stale, self.lowerings = 0, self.lowerings + 1
        return is_best

    def restore_best(self) -> None:
        self.model.load_state_dict(self.model.state_dict() | self.best_weights)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the optimizer's and the scheduler's state first."""
        vars(self).update({name: state[name] for name in _STORED})
        if self.lowerings:
            self.updater.disable_warmup()
