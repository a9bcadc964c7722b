"""A calibrated graph, its quantizer groups, and the runnable graphs built from it with any of them in float."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.bundle.openvino_internals import store_weights_as_integers
from ovdeploy.calibration.pointwise import rewrite_as_convolutions
from ovdeploy.calibration.ranges import Ranges
from ovdeploy.calibration.wiring import Wiring, bypass
from ovdeploy.graph.layers import bias_input
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.nodes import constant_nodes, consumers

# End the names of the nodes that smooth a quantizer's input, and of those that give its channels their scales back.
SCALED, SHIFTED, RESCALED = "/scaled", "/shifted", "/rescaled"
# After a group's name, among those that go back to float: it gets dynamic activations instead.
DYNAMIC = "/dynamic"


@dataclass(frozen=True)
class QuantizerGroup:
    """Activation quantizers of one scale with the layers they feed: the smallest part that can go back to float.

    A table, such as an embedding, has only its weight quantizer, and is a group of its own.
    """

    name: str
    layers: tuple[str, ...]
    # The quantizers, and the other nodes that go with them.
    nodes: tuple[str, ...] = ()


class CalibratedGraph:
    def __init__(
        self,
        source: ov.Model,
        quantized: ov.Model,
        fits: Sequence[tuple[Wiring, Ranges]],
        *,
        pointwise: bool = False,
        uses_gptq: bool = False,
    ) -> None:
        """`uses_gptq` tells whether the weights were rounded so that their errors cancel."""
        self.source, self.quantized, self._pointwise, self.uses_gptq = source, quantized, pointwise, uses_gptq
        self.ranges = {next(iter(wiring.quantizers)): ranges for wiring, ranges in fits}
        self.groups = [
            QuantizerGroup(
                next(iter(wiring.quantizers)),
                tuple(wiring.layers),
                (
                    *(name + suffix for name in wiring.quantizers for suffix in ("", SCALED, SHIFTED)),
                    *(f"{name}/{port}{RESCALED}" for name, port, _ in wiring.others),
                ),
            )
            for wiring, _ in fits
        ]
        constant = constant_nodes(quantized)
        self.groups += [
            QuantizerGroup(q.get_friendly_name(), (), (q.get_friendly_name(),))
            for q in quantized.get_ordered_ops()
            if q.get_type_name() == "FakeQuantize"
            and q.get_name() in constant
            and any(node.get_type_name() == "Gather" for node in consumers(q))
        ]
        self._fitted = {weights.layer for wiring, _ in fits for weights, *_ in wiring.weights}

    def int8_layers(self, reverted: Collection[str]) -> set[str]:
        in_float = {layer for group in self.groups if group.name in reverted for layer in group.layers}
        return {layer for group in self.groups for layer in group.layers} - in_float

    def dynamic_groups(self, reverted: Collection[str]) -> list[QuantizerGroup]:
        return [group for group in self.groups if group.name + DYNAMIC in reverted and group.name not in reverted]

    def noise(self) -> dict[str, float]:
        """For each group, the noise that it is expected to put in its readers' outputs, as a share of their signal."""
        return {name: min(ranges.noise, 1.0) for name, ranges in self.ranges.items()}

    @property
    def dynamic_gains(self) -> dict[str, float]:
        """For each group, the share of its noise that dynamic activations are expected to remove."""
        return {name: ranges.dynamic_gain for name, ranges in self.ranges.items()}

    def build(self, reverted: Collection[str] = ()) -> ov.Model:
        model = self.editable(reverted)
        if self._pointwise:
            rewrite_as_convolutions(model)
        store_weights_as_integers(model)
        renumber_new_nodes(model, node_names(self.source))
        return model

    def editable(self, reverted: Collection[str]) -> ov.Model:
        """A copy with these groups in float or with dynamic activations, and with float weights throughout."""
        model = self.quantized.clone()
        groups = [group for group in self.groups if group.name in reverted]
        if not reverted:
            return model
        nodes, originals = (
            {node.get_friendly_name(): node for node in graph.get_ops()} for graph in (model, self.source.clone())
        )
        for name in sorted({name for group in groups for name in group.nodes} & nodes.keys()):
            bypass(nodes[name])
        for group in self.dynamic_groups(reverted):
            from ovdeploy.calibration.dynamic import make_dynamic

            centres = self.ranges[group.name].centres
            assert centres is not None
            make_dynamic(nodes[group.name], [nodes[layer] for layer in group.layers], centres)
        constant = constant_nodes(model)
        for name in sorted({layer for group in groups for layer in group.layers}):
            if name in self._fitted:
                _restore(nodes[name], originals[name])
            for port in nodes[name].inputs():
                source = port.get_source_output().get_node()
                if source.get_type_name() == "FakeQuantize" and source.get_name() in constant:
                    port.replace_source_output(source.input_value(0))
        model.validate_nodes_and_infer_types()
        return model


def _restore(layer: ov.Node, original: ov.Node) -> None:
    """The weights and the bias were fitted to a quantizer that is now gone."""
    layer.input(1).replace_source_output(original.input_value(1))
    bias, own = bias_input(layer), bias_input(original)
    if bias is not None and own is not None:
        bias.replace_source_output(own.get_source_output())


@dataclass(frozen=True)
class QuantizedGraph:
    """A calibrated graph, and the groups of it that go back to float."""

    title: str
    calibrated: CalibratedGraph
    reverted: frozenset[str] = frozenset()

    def build(self) -> ov.Model:
        return self.calibrated.build(self.reverted)
