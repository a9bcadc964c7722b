"""Reads from a graph the precision that it was saved in."""

from __future__ import annotations

import numpy as np
import openvino as ov

from ovdeploy.graph.layers import weight_source, weighted_layers
from ovdeploy.graph.nodes import constant_values, stored_constant
from ovdeploy.graph.operators import (
    LOW_BIT_TYPES,
    RECURRENT_WEIGHTS,
)

# Two products of 255 and this still fit in 16 bits.
_SEVEN_BITS = 64


def graph_precision(model: ov.Model) -> str:
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        return "int8"
    stored = {weight_source(layer).get_element_type().get_type_name() for layer in weighted_layers(model)}
    if stored & LOW_BIT_TYPES:
        return "int4-weights" if stored & {"i4", "u4"} else "int8-weights"
    return "fp16" if "f16" in stored else "fp32"


def has_full_range_weights(model: ov.Model) -> bool:
    """Whether some INT8 layer's weights use all eight bits, so that its sums can saturate on x86 without VNNI."""
    if graph_precision(model) != "int8":
        return False
    layers = (layer for layer in weighted_layers(model) if not _is_depthwise(layer))
    weights = (
        layer.input_value(port).get_node()
        for layer in layers
        for port in RECURRENT_WEIGHTS.get(layer.get_type_name(), (1,))
    )
    return any(_largest_integer(node) > _SEVEN_BITS + 0.5 for node in weights)


def _is_depthwise(layer: ov.Node) -> bool:
    """Its kernel adds in 32 bits on every CPU."""
    shape = layer.input_value(1).get_partial_shape()
    return bool(layer.get_type_name() == "GroupConvolution" and shape.is_static and shape[1] == shape[2] == 1)


def _largest_integer(weights: ov.Node) -> float:
    """Of weights that are stored as integers, or as floats before a quantizer; 0 for those of a float layer."""
    while weights.get_input_size() and weights.get_type_name() != "FakeQuantize":
        weights = weights.input_value(0).get_node()
    if weights.get_type_name() == "FakeQuantize":
        parts = [source.get_node() for source in weights.input_values()[:3]]
        if not all(map(stored_constant, parts)):
            return float(weights.get_attributes()["levels"] // 2)
        values, low, high = map(constant_values, parts)
        steps = np.maximum(high - low, 1e-30) / (weights.get_attributes()["levels"] - 1)
        return float((np.abs(values.clip(low, high)) / steps).max())
    if weights.get_type_name() != "Constant" or weights.get_element_type().get_type_name() not in ("i8", "u8"):
        return 0.0
    offset = 128 * (weights.get_element_type() == ov.Type.u8)
    return float(max(int(weights.data.max()) - offset, offset - int(weights.data.min())))
