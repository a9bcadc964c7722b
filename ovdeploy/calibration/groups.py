"""A calibrated graph, its quantizer groups, and the runnable graphs built from it with any of them in float."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.graph import (
    AS_CONVOLUTION,
    bias_input,
    constant_nodes,
    constant_values,
    consumers,
    stored_constant,
    weighted_layers,
)
from ovdeploy.bundle.openvino_internals import store_weights_as_integers

# NNCF moves a quantizer up through operators that only select or rearrange values.
_REARRANGING = frozenset(
    {
        *("Broadcast", "Concat", "DepthToSpace", "Gather", "MaxPool", "Pad", "ReduceMax", "Relu", "Reshape", "Roll"),
        *("ShuffleChannels", "Slice", "SpaceToDepth", "Split", "Squeeze", "StridedSlice", "Tile", "Transpose"),
        *("Unsqueeze", "VariadicSplit"),
    }
)


@dataclass(frozen=True)
class QuantizerGroup:
    """An activation quantizer with the layers it feeds: the smallest part that can go back to float.

    A table, such as an embedding, has only its weight quantizer, and is a group of its own.
    """

    name: str
    layers: tuple[str, ...]
    is_table: bool = False


class CalibratedGraph:
    def __init__(self, source: ov.Model, quantized: ov.Model, *, pointwise: bool = False) -> None:
        self.source, self.quantized, self._pointwise = source, quantized, pointwise
        constant = constant_nodes(quantized)
        quantizers = [node for node in quantized.get_ordered_ops() if node.get_type_name() == "FakeQuantize"]
        fed: dict[str, list[str]] = {q.get_friendly_name(): [] for q in quantizers if q.get_name() not in constant}
        for layer in weighted_layers(quantized):
            for quantizer in _feeding_quantizers(layer, constant):
                fed[quantizer.get_friendly_name()].append(layer.get_friendly_name())
        self.groups = [QuantizerGroup(name, tuple(dict.fromkeys(layers))) for name, layers in fed.items()]
        self.groups += [
            QuantizerGroup(q.get_friendly_name(), (), is_table=True)
            for q in quantizers
            if q.get_name() in constant and any(node.get_type_name() == "Gather" for node in consumers(q))
        ]
        self._float_biases = {
            layer.get_friendly_name(): bias.get_source_output().get_node()
            for layer in weighted_layers(source)
            if (bias := bias_input(layer)) is not None
        }

    def int8_layers(self, reverted: Collection[str]) -> set[str]:
        in_float = {layer for group in self.groups if group.name in reverted for layer in group.layers}
        return {layer for group in self.groups for layer in group.layers} - in_float

    def build(self, reverted: Collection[str] = ()) -> ov.Model:
        model = self.editable(reverted)
        if self._pointwise:
            rewrite_as_convolutions(model)
        store_weights_as_integers(model)
        return model

    def editable(self, reverted: Collection[str]) -> ov.Model:
        """A copy with these groups in float, and with float weights throughout."""
        model = self.quantized.clone()
        nodes = {node.get_friendly_name(): node for node in model.get_ops()}
        groups = [group for group in self.groups if group.name in reverted]
        for group in groups:
            for target in nodes[group.name].output(0).get_target_inputs():
                target.replace_source_output(nodes[group.name].input_value(0))
        constant = constant_nodes(model)
        for name in {layer for group in groups for layer in group.layers}:
            self._restore(nodes[name], constant)
        model.validate_nodes_and_infer_types()
        return model

    def _restore(self, layer: ov.Node, constant: set[str]) -> None:
        for port in layer.inputs():
            source = port.get_source_output().get_node()
            if source.get_type_name() == "FakeQuantize" and source.get_name() in constant:
                port.replace_source_output(source.input_value(0))
        # Bias correction made up for an error that is now gone.
        bias, original = bias_input(layer), self._float_biases.get(layer.get_friendly_name())
        if bias is not None and original is not None:
            values = constant_values(original).astype(bias.get_element_type().to_dtype())
            bias.replace_source_output(opset13.constant(values).output(0))


def _feeding_quantizers(layer: ov.Node, constant: set[str]) -> Iterator[ov.Node]:
    waiting, seen = [source.get_node() for source in layer.input_values()], set(constant)
    while waiting:
        node = waiting.pop()
        if node.get_name() in seen:
            continue
        seen.add(node.get_name())
        if node.get_type_name() == "FakeQuantize":
            yield node
        elif node.get_type_name() in _REARRANGING:
            sources = node.input_values() if node.get_type_name() == "Concat" else [node.input_value(0)]
            waiting += [source.get_node() for source in sources]


@dataclass(frozen=True)
class QuantizedGraph:
    """A calibrated graph, and the groups of it that go back to float."""

    title: str
    calibrated: CalibratedGraph
    reverted: frozenset[str] = frozenset()

    def build(self) -> ov.Model:
        return self.calibrated.build(self.reverted)


def token_wise_layers(model: ov.Model) -> list[ov.Node]:
    """The linear layers that see many rows for each sample, as in a transformer."""
    return [
        layer
        for layer in weighted_layers(model)
        if layer.get_type_name() == "MatMul"
        and [len(source.get_partial_shape()) for source in layer.input_values()] in ([3, 2], [4, 2])
        and layer.input_value(1).get_partial_shape().is_static
        and not layer.get_attributes()["transpose_a"]
    ]


def rewrite_as_convolutions(model: ov.Model) -> None:
    """Run quantized linear layers as 1×1 convolutions. The arithmetic is the same."""
    for layer in token_wise_layers(model):
        quantizer = layer.input_value(1).get_node()
        parts = [source.get_node() for source in quantizer.input_values()]
        if quantizer.get_type_name() == "FakeQuantize" and all(map(stored_constant, parts)):
            _rewrite(layer, [constant_values(part) for part in parts], quantizer.get_attributes()["levels"])
        elif trained := _dequantized(quantizer):
            _rewrite(layer, trained, 256)
    model.validate_nodes_and_infer_types()


def _dequantized(node: ov.Node) -> list[np.ndarray] | None:
    """The weights and limits behind what training exports: integers, times a scale for each row, transposed."""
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
    rows_first = layer.get_attributes()["transpose_b"]
    weights, *limits = (np.atleast_2d(part) if rows_first else np.atleast_2d(part).T for part in weights_and_limits)
    kernel = opset13.fake_quantize(*(np.ascontiguousarray(p[..., None, None]) for p in (weights, *limits)), levels)
    width, depth = weights.shape
    values = layer.input_value(0)
    is_sequence = len(values.get_partial_shape()) == 3
    if is_sequence:
        values = opset13.reshape(values, np.array([0, 1, -1, depth]), special_zero=True)
    result = opset13.convolution(
        opset13.transpose(values, np.array([0, 3, 1, 2])), kernel, [1, 1], [0, 0], [0, 0], [1, 1]
    )
    result.set_friendly_name(f"{layer.get_friendly_name()}/{AS_CONVOLUTION}")
    last, bias = layer, bias_input(layer)
    offsets = None if bias is None else constant_values(bias.get_source_output().get_node())
    if bias is not None and offsets is not None and offsets.size == offsets.shape[-1:][0] == width:
        last, result = bias.get_node(), opset13.add(result, offsets.reshape(1, width, 1, 1))
        result.set_friendly_name(f"{last.get_friendly_name()}/bias")
    result = opset13.transpose(result, np.array([0, 2, 3, 1]))
    if is_sequence:
        result = opset13.reshape(result, np.array([0, -1, width]), special_zero=True)
    result.set_friendly_name(last.get_friendly_name())
    last.output(0).replace(result.output(0))
