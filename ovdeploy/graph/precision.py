"""Reads from a graph the precision that it was saved in."""

from __future__ import annotations

import numpy as np
import openvino as ov

from ovdeploy.graph.layers import is_depthwise, weight_ports, weight_source, weighted_layers
from ovdeploy.graph.nodes import constant_values, producers, quantizer_or_origin, stored_constant
from ovdeploy.graph.operators import LOW_BIT_TYPES

# Two products of 255 and this still fit in 16 bits.
_SEVEN_BITS = 64


def graph_precision(model: ov.Model) -> str:
    """Return the precision that a graph was saved in.

    It is "int8" if the graph has quantizers. Otherwise the stored weights decide: "int4-weights", "int8-weights",
    "fp16" or "fp32".
    """
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        return "int8"
    stored = {weight_source(layer).get_element_type().get_type_name() for layer in weighted_layers(model)}
    if stored & LOW_BIT_TYPES:
        return "int4-weights" if stored & {"i4", "u4"} else "int8-weights"
    return "fp16" if "f16" in stored else "fp32"


def has_full_range_weights(model: ov.Model) -> bool:
    """Return whether some INT8 layer's weights use all eight bits, so that its sums can saturate without VNNI."""
    if graph_precision(model) != "int8":
        return False
    # A depthwise kernel adds in 32 bits on every CPU.
    layers = (layer for layer in weighted_layers(model) if not is_depthwise(layer))
    weights = (layer.input_value(port).get_node() for layer in layers for port in weight_ports(layer))
    return any(_largest_integer(node) > _SEVEN_BITS + 0.5 for node in weights)


def _largest_integer(weights: ov.Node) -> float:
    """Return the largest magnitude of the integers that a layer's weights become, or 0 if they stay in float."""
    source = quantizer_or_origin(weights)
    if source.get_type_name() == "FakeQuantize":
        return _largest_quantized(source)
    if source.get_type_name() != "Constant" or source.get_element_type().get_type_name() not in ("i8", "u8"):
        return 0.0
    middle = 128 if source.get_element_type() == ov.Type.u8 else 0
    return float(max(int(source.data.max()) - middle, middle - int(source.data.min())))


def _largest_quantized(quantizer: ov.Node) -> float:
    """Return the largest magnitude of the integers that a quantizer makes of its weights."""
    levels = quantizer.get_attributes()["levels"]
    parts = producers(quantizer)[:3]
    if not all(map(stored_constant, parts)):
        return float(levels // 2)
    values, low, high = map(constant_values, parts)
    steps = np.maximum(high - low, 1e-30) / (levels - 1)
    return float((np.abs(values.clip(low, high)) / steps).max())
