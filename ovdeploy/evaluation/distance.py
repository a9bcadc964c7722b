"""Measures the error in a model's outputs against the float model's, without labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.outputs import first_output


@dataclass(frozen=True)
class Distance:
    """How far a model's outputs are from the float model's on a few samples: far less noisy than a metric on many."""

    divergence: float
    # The share of the error that is the same on every sample.
    offset_share: float


def distance_between(float_outputs: Sequence[Tensors], outputs: Sequence[Tensors], task: Task) -> Distance:
    """Return the distance between the float model's outputs and another model's, on the same samples."""
    divergence = task.distance(float_outputs, outputs)
    firsts = [(first_output(a), first_output(b)) for a, b in zip(float_outputs, outputs, strict=True)]
    if len({array.shape for pair in firsts for array in pair}) > 1:
        return Distance(divergence, 0.0)
    errors = np.nan_to_num([got.astype(np.float64) - wanted for wanted, got in firsts])
    # An infinite output has become the largest float.
    with np.errstate(over="ignore", invalid="ignore"):
        offset_share = np.square(errors.mean(0)).sum() / max(np.square(errors).mean(0).sum(), 1e-30)
    return Distance(divergence, float(offset_share))
