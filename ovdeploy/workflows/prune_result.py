"""What `prune` reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovdeploy.analysis.torch_table import module_rows
from ovdeploy.exporting.examples import Example
from ovdeploy.training.layers import layers_of
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.quantize_result import TrainedResult


@dataclass(frozen=True)
class PruneResult(TrainedResult):
    # The shares that are really gone: of the channels that could be pruned, and of all multiply-adds.
    ratio: float
    macs_removed: float
    macs: int
    float_macs: int
    parameters: int
    float_parameters: int
    # The share of zeros in the weights that remain.
    sparsity: float
    # Each layer that changed, with its output width before and after.
    widths: Mapping[str, tuple[int, int]] = field(repr=False)
    # The layers whose channels could not be pruned, and why.
    left_alone: Mapping[str, str] = field(repr=False)


def total_multiply_adds(trainee: Trainee) -> int:
    """For one sample, as `inspect` counts them."""
    rows = module_rows(trainee.model, Example(trainee.call, trainee.example, {}))
    return sum(row.multiply_adds or 0 for row in rows)


def unmasked(trainee: Trainee) -> dict[str, str]:
    owners = (name.rpartition(".")[0] for name, weight in trainee.module.named_parameters() if weight.ndim > 1)
    layers = layers_of(trainee.module)
    return {name: "only convolutions and linear layers are masked" for name in owners if name and name not in layers}


def differences(before: Trainee, after: Trainee) -> dict[str, Any]:
    old, new = (layers_of(side.module) for side in (before, after))
    macs, float_macs = total_multiply_adds(after), total_multiply_adds(before)
    weights = [parameter for parameter in after.module.parameters() if parameter.ndim > 1]
    widths = {name: (len(old[name].weight), len(layer.weight)) for name, layer in new.items()}
    return {
        "macs_removed": 1 - macs / max(float_macs, 1),
        "macs": macs,
        "float_macs": float_macs,
        "parameters": sum(parameter.numel() for parameter in after.module.parameters()),
        "float_parameters": sum(parameter.numel() for parameter in before.module.parameters()),
        "sparsity": sum(int((w == 0).sum()) for w in weights) / max(sum(w.numel() for w in weights), 1),
        "widths": {name: pair for name, pair in widths.items() if pair[0] != pair[1]},
    }
