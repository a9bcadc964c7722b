"""Works out the shapes of a graph's tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import openvino as ov


def with_input_shapes(model: ov.Model, shapes: Sequence[Sequence[int]]) -> ov.Model:
    """Return a copy of the model with its inputs fixed to `shapes`, or the model itself if it has those already.

    A model of fixed shapes keeps its batch size, since a larger batch runs in parts.
    """
    if not model.is_dynamic():
        own = [tuple(port.shape) for port in model.inputs]
        if [shape[1:] for shape in own] == [tuple(shape[1:]) for shape in shapes]:
            return model
    sized = model.clone()
    sized.reshape({index: ov.PartialShape(list(shape)) for index, shape in enumerate(shapes)})
    return sized


def with_sample_shape(model: ov.Model, shape: Sequence[int]) -> ov.Model:
    """Return a copy of a model of one input that takes samples of this shape. Its batch axis stays as it is."""
    sized = model.clone()
    sized.reshape({0: ov.PartialShape([model.input(0).partial_shape[0], *map(ov.Dimension, shape)])})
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
