"""Magnitude pruning as a policy: the smallest weights are zeroed, more of them each time, and held at zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ovdeploy.errors import InputError, choose, nearest
from ovdeploy.pruning.magnitude import GRANULARITIES, magnitude_mask
from ovdeploy.training.layers import is_named, layers_of
from ovdeploy.training.policies import HeldZeros, Step


class MagnitudePruning(HeldZeros):
    """Reaches `sparsity` in its last scheduled epoch, quickly at first; without an `end_epoch`, at once.

    `layers` are module names or globs. By default it is every convolution and linear layer, but for the last
    one's filters and the first one's channels, which are the model's outputs and inputs.
    """

    def __init__(
        self, sparsity: float, *, granularity: str = "element", layers: str | Sequence[str] = (), **schedule: Any
    ) -> None:
        super().__init__(**schedule)
        if not 0 < sparsity < 1:
            raise InputError(f"The sparsity is {sparsity}; it must be between 0 and 1, such as 0.8.")
        self.sparsity, self.granularity = sparsity, choose("granularity", granularity, GRANULARITIES)
        self.layers = [layers] if isinstance(layers, str) else list(layers)
        self._epochs = range(self.start_epoch, self.end_epoch or self.start_epoch + 1, self.frequency)

    def runs_in(self, epoch: int) -> bool:
        return epoch >= self.start_epoch

    @property
    def epochs_needed(self) -> int:
        return self._epochs[-1] + 1 if self._epochs else 0

    def epoch_begin(self, step: Step) -> None:
        if step.epoch in self._epochs:
            # The cubic schedule of Zhu and Gupta (2017).
            left = 1 - (self._epochs.index(step.epoch) + 1) / len(self._epochs)
            self._mask(step.model, self.sparsity * (1 - left**3))
        self.apply(step.model)

    def hold_masks_of(self, model: nn.Module) -> None:
        """Take the final masks from these weights, and never change them: for training a lottery ticket."""
        self._mask(model, self.sparsity)
        self._epochs = range(0)

    def _mask(self, model: nn.Module, sparsity: float) -> None:
        weights = {name: layers_of(model)[name].weight.detach() for name in self._chosen(model)}
        self.masks = {name: magnitude_mask(w, sparsity, self.granularity).bool() for name, w in weights.items()}

    def _chosen(self, model: nn.Module) -> list[str]:
        names = list(layers_of(model))
        for pattern in self.layers:
            if not any(is_named(name, [pattern]) for name in names):
                raise InputError(f"'{pattern}' matches no convolution or linear layer.{nearest(pattern, names)}")
        if self.layers:
            return [name for name in names if is_named(name, self.layers)]
        return {"element": names, "filter": names[:-1], "channel": names[1:]}[self.granularity]
