"""Rewrites linear layers as 1×1 convolutions, which some CPUs run faster in INT8."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.layers import bias_input, token_wise_layers
from ovdeploy.graph.names import AS_CONVOLUTION
from ovdeploy.graph.nodes import constant_values, stored_constant


def rewrite_as_convolutions(model: ov.Model) -> None:
    """Replace the graph's quantized linear layers, in place, by 1×1 convolutions that compute the same."""
    for layer in token_wise_layers(model):
        quantizer = layer.input_value(1).get_node()
        parts = [source.get_node() for source in quantizer.input_values()]
        if quantizer.get_type_name() == "FakeQuantize" and all(map(stored_constant, parts)):
            _rewrite(layer, [constant_values(part) for part in parts], quantizer.get_attributes()["levels"])
        elif trained := _dequantized(quantizer):
            _rewrite(layer, trained, 256)
    model.validate_nodes_and_infer_types()


def _dequantized(node: ov.Node) -> list[np.ndarray] | None:
    """Return the float weights that `node` gives, followed by the four limits of a FakeQuantize that matches them.

    This is for a weight as quantization-aware training exports it: INT8 integers, times a scale for each row,
    transposed. The result is None for any other node.
    """
    product = node.input_value(0).get_node() if node.get_type_name() == "Transpose" else None
    if product is None or product.get_type_name() != "Multiply":
        return None
    integers, scales = (source.get_node() for source in product.input_values())
    scales = scales.input_value(0).get_node() if scales.get_type_name() == "Reshape" else scales
    stored = stored_constant(integers)
    if stored is None or stored.get_element_type() != ov.Type.i8 or stored_constant(scales) is None:
        return None
    steps = constant_values(scales).reshape(1, -1)
    return [constant_values(integers).T * steps, *[-128 * steps, 127 * steps] * 2]


def _rewrite(layer: ov.Node, weights_and_limits: list[np.ndarray], levels: int) -> None:
    """Replace one linear layer and its bias by a 1×1 convolution with these weights and quantizer limits."""
    rows_first = layer.get_attributes()["transpose_b"]
    weights, *limits = (np.atleast_2d(part) if rows_first else np.atleast_2d(part).T for part in weights_and_limits)
    parts = (opset13.constant(np.ascontiguousarray(part[..., None, None])) for part in (weights, *limits))
    kernel = opset13.fake_quantize(*parts, levels)
    width, depth = weights.shape
    values = layer.input_value(0)
    is_sequence = len(values.get_partial_shape()) == 3
    if is_sequence:
        values = opset13.reshape(values, np.array([0, 1, -1, depth]), special_zero=True)
    result = opset13.convolution(
        opset13.transpose(values, np.array([0, 3, 1, 2])), kernel, [1, 1], [0, 0], [0, 0], [1, 1]
    )
    result.set_friendly_name(f"{layer.get_friendly_name()}/{AS_CONVOLUTION}")
    last = layer
    bias = bias_input(layer)
    offsets = None if bias is None else constant_values(bias.get_source_output().get_node())
    if bias is not None and offsets is not None and offsets.size == offsets.shape[-1:][0] == width:
        last = bias.get_node()
        result = opset13.add(result, offsets.reshape(1, width, 1, 1))
        result.set_friendly_name(f"{last.get_friendly_name()}/bias")
    result = opset13.transpose(result, np.array([0, 2, 3, 1]))
    if is_sequence:
        result = opset13.reshape(result, np.array([0, -1, width]), special_zero=True)
    result.set_friendly_name(last.get_friendly_name())
    last.output(0).replace(result.output(0))
