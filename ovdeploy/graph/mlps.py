"""Finds the MLPs of a graph: down(f(up(x))), and the gated form down(f(gate(x)) * up(x))."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.layers import LinearLayer, find_linear_layers
from ovdeploy.graph.nodes import back_through, consumers, operator_kinds, value_nodes
from ovdeploy.graph.operators import ACTIVATIONS, ELEMENT_WISE, SLICES, SPLITS, VIEWS

# These may lie between an MLP's layers. A gated MLP may make both halves in one layer, and then cut them apart.
_BETWEEN_LAYERS = ELEMENT_WISE | VIEWS | SLICES | SPLITS
# Erf is part of a GELU that is spelled out.
_NOT_LINEAR = ACTIVATIONS | {"Erf"}


@dataclass(frozen=True)
class Mlp:
    """Linear layers around an activation, whose hidden neurons nothing else reads.

    Attributes:
        up: The layers that make the hidden neurons. A gated MLP has two, or one whose output is cut in two.
        down: The layer that reads the hidden neurons.
        between: The nodes between those layers.
        is_gated: Whether each hidden neuron is the product of two.
    """

    up: tuple[LinearLayer, ...]
    down: LinearLayer
    between: tuple[ov.Node, ...]
    is_gated: bool


def find_mlps(model: ov.Model) -> list[Mlp]:
    """Return the model's MLPs, plain and gated, in the order in which they run."""
    layers = find_linear_layers(model)
    ending_in = {layer.output.get_node().get_name(): layer for layer in layers}
    values = value_nodes(model)
    candidates = (_mlp_before(layer, ending_in, values) for layer in layers)
    return [mlp for mlp in candidates if mlp is not None]


def _mlp_before(down: LinearLayer, ending_in: Mapping[str, LinearLayer], values: set[str]) -> Mlp | None:
    """Return the MLP whose last layer is `down`, or None if `down` does not end one.

    `ending_in` gives each linear layer by the name of its last node, and `values` names the nodes that depend on the
    model's inputs.
    """
    up: dict[str, LinearLayer] = {}
    between: dict[str, ov.Node] = {}
    waiting = [down.input.get_node()]
    while waiting:
        node = waiting.pop()
        name = node.get_name()
        if name in ending_in:
            up[name] = ending_in[name]
        elif node.get_type_name() not in _BETWEEN_LAYERS:
            return None
        elif name not in between:
            between[name] = node
            waiting += [source.get_node() for source in _activations(node, values)]

    inputs = {back_through(layer.input.get_node(), VIEWS).get_name() for layer in up.values()}
    if len(inputs) != 1 or not operator_kinds(between.values()) & _NOT_LINEAR:
        return None
    hidden = [*between.values(), *(layer.output.get_node() for layer in up.values())]
    readers = {reader.get_name() for node in hidden for reader in consumers(node)}
    if not readers <= {*between, down.product.get_name()}:
        return None
    is_gated = any(_is_gating(node, ending_in, values) for node in between.values())
    return Mlp(tuple(up.values()), down, tuple(between.values()), is_gated)


def _is_gating(node: ov.Node, ending_in: Mapping[str, LinearLayer], values: set[str]) -> bool:
    """Return whether a node is the Multiply of a gated MLP, whose two factors come from different layers or halves.

    The Multiply of x * sigmoid(x) is not, since both of its factors come from the same x.
    """
    if node.get_type_name() != "Multiply":
        return False
    starts = set()
    for factor in _activations(node, values):
        maker = factor.get_node()
        while maker.get_name() not in ending_in and maker.get_type_name() not in SLICES | SPLITS:
            factor = _activations(maker, values)[0]
            maker = factor.get_node()
        starts.add((maker.get_name(), factor.get_index()))
    return len(starts) == 2


def _activations(node: ov.Node, values: set[str]) -> list[ov.Output]:
    """Return the inputs of a node that depend on the values of the model's inputs."""
    return [source for source in node.input_values() if source.get_node().get_name() in values]
