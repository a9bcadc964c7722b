"""Finds the attention heads and MLP neurons of a graph by its structure, and removes some of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.attention import find_attention
from ovdeploy.graph.layers import LinearLayer, find_linear_layers
from ovdeploy.graph.linear_weights import biased_output, matrix_size, set_linear, take_over, weights_of
from ovdeploy.graph.mlps import find_mlps
from ovdeploy.graph.nodes import back_through, constant_nodes
from ovdeploy.graph.operators import LAYOUT_CHANGES
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.unit_axes import UnitNode, UnitTracer
from ovdeploy.graph.unit_cuts import UnitCut
from ovdeploy.signature import Array

__all__ = ["UnitLayer", "find_unit_layers", "keep_units", "set_linear", "weights_of"]

Kind = Literal["heads", "neurons"]


@dataclass(frozen=True)
class _Trace:
    """What `keep_units` needs to know of the graph as it was before any layer shrank.

    Attributes:
        nodes: The nodes that shrink, with the axes of their units.
        shapes: The shapes of the graph's tensors.
        tokens_like: One of the layers that make the units, whose input has as many tokens as the result, or None.
        is_only_added: Whether the result is only added to tensors of its own shape, as in a residual block.
    """

    nodes: tuple[UnitNode, ...]
    shapes: ProbeShapes
    tokens_like: LinearLayer | None
    is_only_added: bool


@dataclass(frozen=True)
class UnitLayer:
    """The heads of one attention, or the neurons of one MLP.

    Attributes:
        kind: What the units are.
        down: The layer that reads them. Unit u is its input columns from u * width up to (u + 1) * width.
        count: The number of units.
        width: The number of columns of each unit.
        up: The layers that shrink with them.
        nodes: All other nodes whose work shrinks with them, in running order.
    """

    kind: Kind
    down: LinearLayer
    count: int
    width: int
    up: tuple[LinearLayer, ...]
    nodes: tuple[ov.Node, ...]
    _trace: _Trace = field(repr=False, compare=False)


def find_unit_layers(model: ov.Model) -> list[UnitLayer]:
    """Return the heads and the neurons that `keep_units` can remove, layer by layer in running order."""
    layers = find_linear_layers(model)
    shapes = ProbeShapes(model)
    tracer = UnitTracer(model, shapes, constant_nodes(model))
    found: list[UnitLayer] = []
    for kind, down, width in _readers_of_units(model, layers, shapes):
        count = matrix_size(down)[0] // width
        traced = tracer.trace(down.product, count, width) if count > 1 else []
        making = {one.node.get_name() for one in traced if one.output.axis == -1}
        up = tuple(layer for layer in layers if layer.product.get_name() in making)
        # In a chain of layers one could lose both rows and columns, and the order of the cuts would matter.
        if not up or any(earlier.down.product.get_name() in making for earlier in found):
            continue
        in_up = {node.get_name() for layer in up for node in (layer.product, layer.output.get_node())}
        nodes = tuple(one.node for one in traced if one.node.get_name() not in in_up)
        trace = _Trace(tuple(traced), shapes, _with_same_tokens(down, up, shapes), _is_only_added(down, shapes))
        found.append(UnitLayer(kind, down, count, width, up, nodes, trace))
    return found


def keep_units(layer: UnitLayer, kept: Sequence[int], weights: Array, bias: Array) -> None:
    """Remove all but the `kept` units, in place, and give the layer that reads them new weights and a new bias.

    `weights` is [len(kept) * width, outputs], in the order of `kept`. With nothing kept, only the bias is left of the
    whole branch. Each layer of one `find_unit_layers` result can be cut once, in any order. Call the model's
    `validate_nodes_and_infer_types` after the last.
    """
    outputs = matrix_size(layer.down)[1]
    if weights.shape != (len(kept) * layer.width, outputs):
        raise ValueError(f"{len(kept)} units take weights of {(len(kept) * layer.width, outputs)}, not {weights.shape}")
    if len(kept) == 0:
        # One silent unit stays wherever the graph still needs the branch, if only to ask for a shape in it.
        keep_units(layer, [0], np.zeros((layer.width, outputs), dtype=np.float32), bias)
        _replace_with_bias(layer, bias)
        return
    if list(kept) != list(range(layer.count)):
        UnitCut(layer.count, list(kept), layer._trace.shapes).apply(layer._trace.nodes)
    set_linear(layer.down, weights, bias)


def _readers_of_units(
    model: ov.Model, layers: Sequence[LinearLayer], shapes: ProbeShapes
) -> Iterator[tuple[Kind, LinearLayer, int]]:
    """Yield each layer that reads heads or neurons, with the kind of those units and their width."""
    mixing = {attention.mixing.get_name() for attention in find_attention(model)}
    after_neurons = {mlp.down.product.get_name() for mlp in find_mlps(model)}
    for layer in layers:
        source = back_through(layer.input.get_node(), LAYOUT_CHANGES | {"Convert", "Identity"})
        if not shapes.knows(layer.product.output(0)):
            continue
        if layer.product.get_name() in after_neurons:
            yield "neurons", layer, 1
        elif source.get_name() in mixing and shapes.knows(source.output(0)):
            width = shapes.fixed_size(source.output(0), -1)
            if width and matrix_size(layer)[0] % width == 0:
                yield "heads", layer, width


def _with_same_tokens(down: LinearLayer, up: Sequence[LinearLayer], shapes: ProbeShapes) -> LinearLayer | None:
    """Return the first of the `up` layers whose result has the shape of that of `down`, but for the last axis."""

    def tokens(layer: LinearLayer) -> list[tuple[int, ...]]:
        return [shape[:-1] for shape in shapes.both(layer.product.output(0))]

    same = [layer for layer in up if tokens(layer) == tokens(down)]
    # In cross-attention the examples may give the keys as many tokens as the queries by chance.
    is_one_input = len({layer.input.get_node().get_name() for layer in same}) == 1
    return same[0] if is_one_input else None


def _is_only_added(down: LinearLayer, shapes: ProbeShapes) -> bool:
    result = biased_output(down)

    def adds_to_same_shape(port: ov.Input) -> bool:
        if port.get_node().get_type_name() != "Add":
            return False
        other = port.get_node().input_value(1 - port.get_index())
        return other != result and shapes.knows(other) and shapes.both(other) == shapes.both(result)

    readers = [port for port in result.get_target_inputs() if port.get_node().get_type_name() != "ShapeOf"]
    return all(map(adds_to_same_shape, readers))


def _replace_with_bias(layer: UnitLayer, bias: Array) -> None:
    """Let the readers of a layer's result read its bias, as if the layer had given that for every token."""
    result = biased_output(layer.down)
    name = f"{layer.down.product.get_friendly_name()}/only_bias"
    values = opset13.constant(bias.astype(result.get_element_type().to_dtype()), name=name).output(0)
    if layer._trace.is_only_added:
        for port in result.get_target_inputs():
            if port.get_node().get_type_name() == "Add":
                port.replace_source_output(values)
    if layer._trace.tokens_like is not None:
        rank = layer._trace.shapes.rank(layer.down.product.output(0))
        tokens = opset13.gather(opset13.shape_of(layer._trace.tokens_like.input), np.arange(rank - 1), np.int64(0))
        shape = opset13.concat([tokens, opset13.constant(np.array([len(bias)]))], 0)
        take_over(result, result.get_target_inputs(), opset13.broadcast(values, shape).output(0))
