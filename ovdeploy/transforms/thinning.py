"""The transform that removes the channels that masks have emptied. `pruning/thinning.py` finds them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import nn

from ovdeploy import journal
from ovdeploy.exporting.flattening import as_torch
from ovdeploy.pruning.pruner import Pruned, Pruner
from ovdeploy.pruning.thinning import thin
from ovdeploy.runtime.examples import made_up
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.transforms.base import Context, Stage, Transform
from ovdeploy.transforms.model import Model


@dataclass(frozen=True)
class Thinning(Transform):
    """Removes each channel that is masked in all the layers that share it, which leaves the outputs as they are."""

    name = "thinning"
    stage = Stage.TORCH

    @property
    def title(self) -> str:
        """The word "thinned"."""
        return "thinned"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model without its empty channels."""
        trainable = model.require_torch().trainable
        pruned = thinned(trainable.module, trainable, Pruner(trainable.module, trainable.example_call))
        return model.with_weights(trainable.with_module(pruned.module))


def thinned(module: nn.Module, like: TrainableModel, pruner: Pruner) -> Pruned:
    """Return `module` with its fully masked channels removed, and warn if there are none to remove.

    `like` supplies example inputs for the module, and `pruner` knows which layers share each channel.
    """
    random = np.random.default_rng(0)
    noise = {spec.name: made_up(spec, like.example[spec.name].shape, random) for spec in like.source.signature.inputs}
    # A second call shows which values do not depend on the input. Indices and masks stay as in the example.
    other = {name: noise[name] if array.dtype.kind == "f" else array for name, array in like.example.items()}
    pruned = thin(module, pruner.groups, [like.example_call, like.call.filled(as_torch(other))])
    if not pruned.channels_removed:
        journal.warn("No whole channel is masked in all the layers that share it, so none could be removed.")
    return pruned
