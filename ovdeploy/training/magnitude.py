"""Magnitude pruning finds a layer's smallest weights, and zeroes more of them as training goes on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ovdeploy.errors import InputError, choose, nearest
from ovdeploy.graph.name_patterns import is_named
from ovdeploy.settings.pruning import GRANULARITIES
from ovdeploy.training.layers import layers_of
from ovdeploy.training.policies import HeldZeros, Step


def magnitude_mask(weight: torch.Tensor, sparsity: float, granularity: str) -> torch.Tensor:
    """Return a mask of ones in the weight's shape and type, with zeros at its smallest values.

    The count of zeros is rounded to the nearest, and one value is always kept unless `sparsity` is 1. Ties go in order.

    Args:
        weight: A layer's weights.
        sparsity: The share to zero, from 0 to 1.
        granularity: "element"; or "filter" or "channel", for slices along axis 0 or 1, ranked by their L1 norms.
    """
    granularity = choose("granularity", granularity, GRANULARITIES)
    if not 0 <= sparsity <= 1:
        raise InputError(f"A sparsity is a share from 0 to 1, such as 0.5; got {sparsity}.")
    # Sums of half-precision values would tie or overflow.
    sizes = weight.detach().abs().to(torch.promote_types(weight.dtype, torch.float32))
    if granularity != "element":
        axis = 0 if granularity == "filter" else 1
        if weight.ndim <= axis:
            raise InputError(f"A weight of shape {list(weight.shape)} has no {granularity}s; prune it by element.")
        if others := [other for other in range(weight.ndim) if other != axis]:
            sizes = sizes.sum(others, keepdim=True)
    count = min(round(sparsity * sizes.numel()), sizes.numel() - (sparsity < 1))
    flat = sizes.flatten().nan_to_num(torch.inf)
    kept = torch.ones_like(flat, dtype=torch.bool)
    if count > 0:
        # Selecting is several times faster than sorting, on layers of millions of weights.
        threshold = flat.kthvalue(count).values
        kept = flat >= threshold
        tied = (flat == threshold).nonzero().flatten()
        kept[tied[: count - int((~kept).sum())]] = False
    return kept.reshape(sizes.shape).expand(weight.shape).to(weight.dtype).contiguous()


class MagnitudePruning(HeldZeros):
    """A policy that zeroes the smallest weights, quickly at first, and holds them at zero.

    Args:
        sparsity: The share of zeros in the last scheduled epoch. Without an `end_epoch` it is reached at once.
        granularity: What is zeroed together: an "element", a "filter" or a "channel".
        layers: Module names or globs. By default it is every convolution and linear layer, but for the last one's
            filters and the first one's channels, which are the model's outputs and inputs.
        **schedule: `start_epoch`, `end_epoch` and `frequency`, as for any `Policy`.
    """

    def __init__(
        self, sparsity: float, *, granularity: str = "element", layers: str | Sequence[str] = (), **schedule: Any
    ) -> None:
        super().__init__(**schedule)
        if not 0 < sparsity < 1:
            raise InputError(f"The sparsity is {sparsity}; it must be between 0 and 1, such as 0.8.")
        self.sparsity = sparsity
        self.granularity = choose("granularity", granularity, GRANULARITIES)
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
        """Choose the masks at the full sparsity from the weights of `model` now, and keep them for all later epochs.

        `model` is not changed. Use this to train another copy of it under the same masks, as for a lottery ticket.
        """
        self._mask(model, self.sparsity)
        self._epochs = range(0)

    def _mask(self, model: nn.Module, sparsity: float) -> None:
        """Choose new masks that zero `sparsity` of each pruned layer's weights."""
        weights = {name: layers_of(model)[name].weight.detach() for name in self._chosen(model)}
        self.masks = {name: magnitude_mask(w, sparsity, self.granularity).bool() for name, w in weights.items()}

    def _chosen(self, model: nn.Module) -> list[str]:
        """Return the names of the layers to prune, and refuse a pattern that matches none."""
        names = list(layers_of(model))
        for pattern in self.layers:
            if not any(is_named(name, [pattern]) for name in names):
                raise InputError(f"'{pattern}' matches no convolution or linear layer.{nearest(pattern, names)}")
        if self.layers:
            return [name for name in names if is_named(name, self.layers)]
        return {"element": names, "filter": names[:-1], "channel": names[1:]}[self.granularity]
