"""Makes copies of a float graph in which one layer's weights are pruned, or rounded to fixed point."""

from __future__ import annotations

import math

import numpy as np
import openvino as ov
import torch
from openvino import opset13

from ovdeploy.analysis.graph_layers import GraphLayer, Weight, computed_constant
from ovdeploy.signature import Array
from ovdeploy.training.fixed_point_formats import Format
from ovdeploy.training.magnitude import magnitude_mask


def with_edited_weights(model: ov.Model, layer: GraphLayer, by: str, level: float) -> ov.Model:
    """Return a copy of the model with one layer's weights pruned or rounded.

    If `by` is "bits", `level` is the bit width. Otherwise `by` is what is pruned as a whole, and `level` the sparsity.
    """
    edited = model.clone()
    nodes = {node.get_friendly_name(): node for node in edited.get_ops()}
    for weight in layer.weights:
        port = nodes[weight.node].input(weight.port)
        values = torch.tensor(computed_constant(port.get_source_output()))
        changed = Format(int(level)).rounded(values) if by == "bits" else _pruned(values, weight, by, level)
        contiguous: Array = np.ascontiguousarray(changed.numpy())
        port.replace_source_output(opset13.constant(contiguous, port.get_element_type()).output(0))
    return edited


def _pruned(values: torch.Tensor, weight: Weight, granularity: str, sparsity: float) -> torch.Tensor:
    """Return the weights with their smallest elements, filters or channels set to zero."""
    axes = weight.input_axes if granularity == "channel" else weight.output_axes
    front = tuple(range(len(axes)))
    moved = values.movedim(axes, front)
    rows = moved.reshape(math.prod(moved.shape[: len(axes)]), -1)
    mask = magnitude_mask(rows, sparsity, "element" if granularity == "element" else "filter")
    return values * mask.reshape(moved.shape).movedim(front, axes)
