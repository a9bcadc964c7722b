"""Scales attention's scores once, where an export scales its queries and its keys each in a pass of their own."""

from __future__ import annotations

import math

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.attention import find_attention
from ovdeploy.graph.nodes import constant_values, reroute, stored_constant
from ovdeploy.graph.operators import ATTENTION


def join_attention_scales(model: ov.Model) -> bool:
    """Move the factors on queries and keys to their product, in place. Return whether there were any.

    The product's kernel applies a factor at no cost, and can then read transposed operands as they are.
    """
    changed = False
    for product in (one.scoring for one in find_attention(model) if one.scoring is not None):
        is_fused = product.get_type_name() == ATTENTION
        own_scale = _number(product.input_value(4)) if product.get_input_size() > 4 else None
        scaled = [(port, *found) for port in product.inputs()[:2] if (found := _unscaled(port.get_source_output()))]
        if not scaled or (is_fused and own_scale is None) or product.get_output_element_type(0) != ov.Type.f32:
            continue
        for port, source, _ in scaled:
            port.replace_source_output(source)
        factor = math.prod(factor for *_, factor in scaled)
        if own_scale is not None:
            product.input(4).replace_source_output(opset13.constant(np.float32(own_scale * factor)).output(0))
        else:
            readers = product.output(0).get_target_inputs()
            name = f"{product.get_friendly_name()}/scale"
            reroute(readers, opset13.multiply(product, np.float32(factor), name=name).output(0))
        changed = True
    return changed


def _unscaled(value: ov.Output) -> tuple[ov.Output, float] | None:
    """Return the tensor and the factor of which `value` is the product, or None if it is no such product."""
    node = value.get_node()
    if node.get_type_name() not in ("Multiply", "Divide"):
        return None
    source = node.input_value(0)
    number = _number(node.input_value(1))
    # A scale that turns integers into floats must stay, for the device to see that the product is quantized.
    if not number or source.get_node().get_type_name() in ("Convert", "FakeQuantize", "Subtract"):
        return None
    if source.get_partial_shape().rank != value.get_partial_shape().rank:
        return None
    return source, number if node.get_type_name() == "Multiply" else 1 / number


def _number(value: ov.Output) -> float | None:
    """Return the value of a constant that holds only one, and None for any other tensor."""
    node = value.get_node()
    is_number = stored_constant(node) is not None and math.prod(value.get_shape()) == 1
    return float(constant_values(node).item()) if is_number else None
