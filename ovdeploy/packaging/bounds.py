"""Takes the upper bounds off the free axes of a graph's inputs and outputs, such as the 0 to 300 boxes after NMS.

Triton's OpenVINO back end accepts -1 in its config only for an axis that has no such bound.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov

from ovdeploy.packaging.guards import Guard
from ovdeploy.symbolic import Symbol, arange


def unbind_inputs(model: ov.Model, names: Sequence[str]) -> list[Guard]:
    """Remove the bounds of the inputs, which have these `names`, in place. Return guards that keep them as rules."""
    guards = []
    for name, parameter in zip(names, model.get_parameters(), strict=True):
        shape = parameter.get_partial_shape()
        axes = _bounded_axes(shape)
        if not axes:
            continue
        bounds = {axis: (shape[axis].min_length, shape[axis].max_length) for axis in axes}
        parameter.set_partial_shape(ov.PartialShape([size.get_length() if size.is_static else -1 for size in shape]))
        model.validate_nodes_and_infer_types()
        for axis, (least, most) in bounds.items():
            size = Symbol(parameter).size(axis)
            rule = f"axis {axis} of '{name}' must be from {least:,} to {most:,} long"
            guards.append(Guard(rule, (size < least) | (size > most)))
    return guards


def unbounded(output: Symbol) -> Symbol:
    """Return a node with the values of `output`, for whose free axes OpenVINO can infer no upper bound."""
    for axis in _bounded_axes(output.port.get_partial_shape()):
        # It is always zero, but shape inference cannot know that of a number that is computed from values.
        first = output.reshape(-1)[:1].astype(np.float32)
        zero = ((first < 0) & (first > 0)).count(0)
        output = output.take(arange(output.size(axis) + zero), axis)
    return output


def _bounded_axes(shape: ov.PartialShape) -> list[int]:
    sizes = list(shape) if shape.rank.is_static else []
    return [axis for axis, size in enumerate(sizes) if size.is_dynamic and size.max_length >= 0]
