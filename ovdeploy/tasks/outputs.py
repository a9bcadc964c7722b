"""Small steps in reading a model's raw outputs, which most tasks share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from ovdeploy.signature import Array

_Output = TypeVar("_Output")


def first_output(outputs: Mapping[str, _Output]) -> _Output:
    """Return the model's first output."""
    return next(iter(outputs.values()))


def softmax(logits: Array) -> Array:
    """Turn logits into float64 probabilities that sum to 1 along the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    shares: Array = powers / powers.sum(-1, keepdims=True)
    return shares
