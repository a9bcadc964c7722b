"""Rewrites linear layers as 1×1 convolutions, which some CPUs run faster in INT8.

A convolution takes a map [batch, channels, rows, tokens], which the CPU stores with the channels last. If all shapes
are fixed, the transposes around it therefore cost nothing. With a free length each is a copy, so few are made.
"""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.layers import bias_input, token_wise_layers
from ovdeploy.graph.names import AS_CONVOLUTION
from ovdeploy.graph.nodes import constant_values, consumers, copied, stored_constant, whole_numbers
from ovdeploy.graph.operators import ELEMENT_WISE
from ovdeploy.symbolic import Symbol

# A PRelu's slopes go by the second axis, and not by the last.
_ON_MAPS = ELEMENT_WISE - {"PRelu"}


def rewrite_as_convolutions(model: ov.Model) -> None:
    """Replace the graph's quantized linear layers, in place, by 1×1 convolutions that compute the same."""
    maps = _Maps(model)
    for layer in token_wise_layers(model):
        quantizer = layer.input_value(1).get_node()
        parts = [source.get_node() for source in quantizer.input_values()]
        if quantizer.get_type_name() == "FakeQuantize" and all(map(stored_constant, parts)):
            _rewrite(layer, [constant_values(part) for part in parts], quantizer.get_attributes()["levels"], maps)
        elif trained := _dequantized(quantizer):
            _rewrite(layer, trained, 256, maps)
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


def _rewrite(layer: ov.Node, weights_and_limits: list[np.ndarray], levels: int, maps: _Maps) -> None:
    """Replace one linear layer and its bias by a 1×1 convolution with these weights and quantizer limits."""
    rows_first = layer.get_attributes()["transpose_b"]
    weights, *limits = (np.atleast_2d(part) if rows_first else np.atleast_2d(part).T for part in weights_and_limits)
    parts = (opset13.constant(np.ascontiguousarray(part[..., None, None])) for part in (weights, *limits))
    kernel = opset13.fake_quantize(*parts, levels)
    width, depth = weights.shape
    result = opset13.convolution(maps.of(layer.input_value(0), depth), kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    result.set_friendly_name(f"{layer.get_friendly_name()}/{AS_CONVOLUTION}")
    last = layer
    bias = bias_input(layer)
    offsets = None if bias is None else constant_values(bias.get_source_output().get_node())
    if bias is not None and offsets is not None and offsets.size == offsets.shape[-1:][0] == width:
        last = bias.get_node()
        result = opset13.add(result, offsets.reshape(1, width, 1, 1))
        result.set_friendly_name(f"{last.get_friendly_name()}/bias")
    maps.put_in_place_of(last, result.output(0), width)


def _split_heads_on_map(reader: ov.Node, result: ov.Output, channels: int) -> None:
    """If `reader` splits the tokens' channels into heads, take those from the map `result` in its place.

    The transpose that is left merges with attention's own, and its products read transposed operands at no cost.
    """
    if reader.get_type_name() != "Reshape" or not reader.get_attributes()["special_zero"]:
        return
    target = whole_numbers(reader.input_value(1)) or []
    sizes = [size.get_length() for size in list(reader.get_output_partial_shape(0))[2:] if size.is_static]
    if len(target) == 4 and target[0] == 0 and len(sizes) == 2 and sizes[0] * sizes[1] == channels:
        heads = Symbol(result).reshape(0, *sizes, -1).transpose(0, 3, 1, 2).port
        heads.get_node().set_friendly_name(reader.get_friendly_name())
        reader.output(0).replace(heads)


class _Maps:
    """Turns tensors with the channels last into maps and back, and remembers the map of each."""

    def __init__(self, model: ov.Model) -> None:
        self._has_free_length = any(size.is_dynamic for port in model.inputs for size in list(port.partial_shape)[1:])
        # The maps that convolutions give, and those that are computed from them value by value.
        self._computed: dict[ov.Output, ov.Output | None] = {}
        self._transposed: dict[ov.Output, ov.Output] = {}

    def of(self, tokens: ov.Output, channels: int) -> ov.Output:
        """Return the map that holds the values of `tokens`, whose last axis has so many channels."""
        computed = self._computed_map(tokens)
        if computed is not None:
            return computed
        if tokens not in self._transposed:
            rows = Symbol(tokens)
            if rows.ndim == 3:
                rows = rows.reshape(0, 1, -1, channels)
            self._transposed[tokens] = rows.transpose(0, 3, 1, 2).port
        return self._transposed[tokens]

    def put_in_place_of(self, node: ov.Node, result: ov.Output, channels: int) -> None:
        """Give the readers of `node` the values of the map `result`, with the channels last."""
        tokens = Symbol(result)
        if len(node.get_output_partial_shape(0)) == 4:
            tokens = tokens.transpose(0, 2, 3, 1)
        elif self._has_free_length:
            # The CPU has no fast kernel to transpose a map that it stores with the channels last.
            tokens = tokens.reshape(0, channels, -1).transpose(0, 2, 1)
        else:
            tokens = tokens.transpose(0, 2, 3, 1).reshape(0, -1, channels)
        tokens.port.get_node().set_friendly_name(node.get_friendly_name())
        node.output(0).replace(tokens.port)
        self._computed[tokens.port] = result
        if self._has_free_length and tokens.ndim == 3:
            for reader in consumers(tokens.port.get_node()):
                _split_heads_on_map(reader, result, channels)

    def _computed_map(self, tokens: ov.Output) -> ov.Output | None:
        """Return the map of a tensor that follows from convolutions value by value, as in an MLP, and otherwise None.

        The CPU then merges the activation and the next quantizer into the convolution.
        """
        if tokens not in self._computed:
            node = tokens.get_node()
            self._computed[tokens] = None
            if node.get_type_name() in _ON_MAPS:
                sources = [self._as_operand(source, tokens) for source in node.input_values()]
                known = [source for source in sources if source is not None]
                if len(known) == len(sources):
                    self._computed[tokens] = copied(node, known, "on_map")
        return self._computed[tokens]

    def _as_operand(self, operand: ov.Output, result: ov.Output) -> ov.Output | None:
        """Return an operand of the node that gives `result` in the form for its map, or None if it has no such form."""
        if stored_constant(operand.get_node()) is None:
            has_same_rank = operand.get_partial_shape().rank == result.get_partial_shape().rank
            return self._computed_map(operand) if has_same_rank else None
        shape = list(operand.get_shape())
        if any(size > 1 for size in shape[:-1]):
            return None
        if not shape:
            return operand
        values = constant_values(operand.get_node()).reshape(1, -1, 1, 1)
        return opset13.constant(values.astype(operand.get_element_type().to_dtype())).output(0)
