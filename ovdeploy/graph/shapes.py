"""Works out the shapes of a graph's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import openvino as ov


def with_input_shapes(model: ov.Model, shapes: Sequence[Sequence[int]]) -> ov.Model:
    """Return a copy of the model with its inputs fixed to `shapes`, or the model itself if its shapes are fixed
    already.
    """
    if not model.is_dynamic():
        return model
    sized = model.clone()
    sized.reshape({index: ov.PartialShape(list(shape)) for index, shape in enumerate(shapes)})
    return sized


def least_shape(tensor: ov.Output) -> list[int]:
    """Return a tensor's shape, with 1 for each axis whose size is not fixed. An unknown rank gives [1, 1]."""
    shape = tensor.get_partial_shape()
    if shape.rank.is_dynamic:
        return [1, 1]
    return [size.get_length() if size.is_static else 1 for size in shape] or [1]


def least_size(tensor: ov.Output) -> int:
    """Return the number of values in a tensor, counting each axis whose size is not fixed as 1."""
    return math.prod(least_shape(tensor))
