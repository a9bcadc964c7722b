"""Finds squeeze-and-excitation gates, which scale each channel of a map by a factor computed from the whole map."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov
from openvino.passes import AnyInput, Matcher, Optional, WrapType

from ovdeploy.graph.nodes import back_through, consumers, producers, value_nodes
from ovdeploy.graph.operators import ELEMENT_WISE, NORMALISATIONS, VIEWS

_POOLING = frozenset({"AdaptiveAvgPool", "AvgPool", "ReduceMean"})
_LAYERS = frozenset({"Convolution", "MatMul"})
# These may lie between the pooling and the sigmoid.
_EXCITING = _LAYERS | ELEMENT_WISE | NORMALISATIONS | VIEWS


@dataclass(frozen=True)
class Gate:
    """One squeeze-and-excitation gate.

    Attributes:
        pooling: The node that averages each channel of the map.
        layers: The layers that turn those averages into factors, in the order in which they run.
        product: The node that multiplies the map by the factors.
    """

    pooling: ov.Node
    layers: tuple[ov.Node, ...]
    product: ov.Node


def find_gates(model: ov.Model) -> list[Gate]:
    """Return the model's squeeze-and-excitation gates, in the order in which they run."""
    gated = AnyInput()
    sigmoid = WrapType(["opset13.Sigmoid", "opset13.HSigmoid", "opset13.HardSigmoid"])
    factors: ov.Node = sigmoid
    # Factors from linear layers get the map's axes back, one at a time or both at once, and may be expanded.
    for kinds in (["opset13.Unsqueeze"], ["opset13.Reshape", "opset13.Unsqueeze"], ["opset13.Broadcast"]):
        factors = Optional(kinds, [factors.output(0), AnyInput().output(0)])
    matcher = Matcher(WrapType("opset13.Multiply", [gated, factors]), "gate")

    values = value_nodes(model)
    gates = []
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Multiply" and node.get_name() in values and matcher.match(node.output(0)):
            matched = matcher.get_pattern_value_map()
            gates.append(_gate(node, matched[gated].get_node(), matched[sigmoid].get_node(), values))
    return [gate for gate in gates if gate is not None]


def _gate(product: ov.Node, gated: ov.Node, sigmoid: ov.Node, values: set[str]) -> Gate | None:
    """Return the squeeze-and-excitation gate in which `product` multiplies the map `gated` by `sigmoid`'s output.

    Return None unless the sigmoid's input comes from pooling that same map and passing it through layers. `values`
    names the nodes that depend on the model's inputs.
    """
    layers: list[ov.Node] = []
    node = sigmoid.input_value(0).get_node()
    while node.get_type_name() in _EXCITING and node.get_name() in values:
        if node.get_type_name() in _LAYERS:
            layers.insert(0, node)
        node = next(source for source in producers(node) if source.get_name() in values)
    if not layers or node.get_type_name() not in _POOLING:
        return None
    pooled = back_through(node, _POOLING | VIEWS)
    if pooled.get_name() != back_through(gated, _POOLING | VIEWS).get_name():
        return None
    return Gate(node, tuple(layers), product)


def is_channel_factor(node: ov.Node) -> bool:
    """Return whether a node's output has one number for each channel, as in [N, C, 1, 1], and only Multiply or Add
    reads it.

    That is true of the factors of a squeeze-and-excitation gate, however they were computed.
    """
    shape = node.get_output_partial_shape(0)
    if shape.rank.is_dynamic or len(shape) < 3 or any(size != 1 for size in list(shape)[2:]):
        return False
    return all(reader.get_type_name() in ("Multiply", "Add") for reader in consumers(node))
