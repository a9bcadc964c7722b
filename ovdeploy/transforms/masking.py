"""The transform that sets a model's smallest weights to zero."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.errors import InputError
from ovdeploy.graph.name_patterns import is_named
from ovdeploy.training.layers import feeding_no_layer, layers_of
from ovdeploy.training.magnitude import MagnitudePruning
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.transforms.base import Context, Stage, Transform
from ovdeploy.transforms.model import Model


@dataclass(frozen=True)
class Masking(Transform):
    """Masks the weights of the smallest magnitude. The layers keep their shapes, so this alone saves no time.

    Attributes:
        sparsity: The share of the weights to mask.
        granularity: What is masked as a whole, such as "element" or "filter".
    """

    name = "masking"
    stage = Stage.TORCH

    sparsity: float
    granularity: str

    @property
    def title(self) -> str:
        """The share in words, such as "80% masked by element"."""
        return f"{self.sparsity:.0%} masked by {self.granularity}"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with the smallest weights of its torch module set to zero, without any training."""
        trainable = model.require_torch().trainable
        policy = self.policy(trainable, context.scope.patterns, ramp_epochs=1)
        return model.with_weights(trainable.with_module(masked_copy(trainable.module, policy, trainable.module)))

    def policy(self, trainable: TrainableModel, ignore: Sequence[str], ramp_epochs: int) -> MagnitudePruning:
        """Return the training policy that raises the sparsity over `ramp_epochs`, in the layers not ignored."""
        layers = layers_of(trainable.module)
        names = [name for name in layers if not is_named(name, ignore)]
        # The model's own outputs and inputs must stay whole.
        if self.granularity == "filter":
            last = feeding_no_layer(trainable.module, layers, trainable.example_call)
            names = [name for name in names if name not in last]
        elif self.granularity == "channel":
            names = [name for name in names if name != next(iter(layers))]
        if not names:
            raise InputError(f"The model has no layer that can be masked by {self.granularity}.")
        return MagnitudePruning(self.sparsity, granularity=self.granularity, layers=names, end_epoch=ramp_epochs)


def masked_copy(module: nn.Module, policy: MagnitudePruning, chosen_on: nn.Module) -> nn.Module:
    """Return a copy of `module` with the weights set to zero that are smallest in the module `chosen_on`.

    The masks are also stored in `policy`, so that later training keeps the same weights at zero.
    """
    policy.hold_masks_of(chosen_on)
    masked = copy_module(module)
    policy.apply(masked)
    return masked
