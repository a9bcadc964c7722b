"""The quantizers of a calibrated graph, and that graph with some of them taken out again."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import openvino as ov
from openvino import opset13

from ovdeploy.bundle.graph import bias_input, constant_nodes, constant_values, consumers, weighted_layers
from ovdeploy.bundle.openvino_internals import store_weights_as_integers
from ovdeploy.calibration.pointwise import rewrite_as_convolutions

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

    A table, such as an embedding, has only its weight quantizer, and is a site of its own.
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
        """A copy with these sites in float, and with float weights throughout."""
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
