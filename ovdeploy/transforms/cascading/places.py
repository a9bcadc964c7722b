"""Finds the places in a graph where an exit could go, and builds the features that its head would read there."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.graph.layers import folded_followers, layer_kind, weighted_layers
from ovdeploy.graph.nodes import consumers, producers, reroute, stored_constant
from ovdeploy.graph.operators import ACTIVATIONS, CONVOLUTIONS
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.signature import Signature
from ovdeploy.symbolic import Symbol, concatenate
from ovdeploy.transforms.merged_text import token_sizes

# With fewer residual blocks than this, an exit may follow any layer.
_FEW_BLOCKS = 3
# A wider tensor would make the fit too slow.
_MOST_CHANNELS = 2048


@dataclass(frozen=True)
class Place:
    """A tensor that an exit could read.

    Attributes:
        tensor: The output of a block or a layer.
        channel_axis: The axis of its channels. The others, after the batch, are positions such as tokens or pixels.
        channels: The size of that axis.
        has_tokens: Whether its positions are tokens, as in a transformer.
        sizes: Where a text's tokens have been merged, how many of them each position stands for.
    """

    tensor: ov.Output
    channel_axis: int
    channels: int
    has_tokens: bool
    sizes: Symbol | None = None

    @functools.cached_property
    def for_each_position(self) -> Symbol:
        """The tensor as [batch, positions, channels]. Each token is normalised, as its next layer would do."""
        values = Symbol(self.tensor).astype(np.float32)
        others = [axis for axis in range(values.ndim) if axis != self.channel_axis]
        if self.channel_axis != values.ndim - 1:
            values = values.transpose(*others, self.channel_axis)
        if values.ndim != 3:
            values = values.reshape(0, -1, self.channels)
        return values.apply(ops.mvn, np.array([2]), True, 1e-9, "inside_sqrt") if self.has_tokens else values

    def for_each_item(self, mask: Symbol | None) -> Symbol:
        """Return one vector for each item: the mean over its positions, and its first token if it has tokens."""
        if mask is None and not self.has_tokens:
            values = Symbol(self.tensor).astype(np.float32)
            others = [axis for axis in range(1, values.ndim) if axis != self.channel_axis]
            return values.apply(ops.reduce_mean, np.array(others), False) if others else values
        values = self.for_each_position
        if mask is None:
            mean = values.apply(ops.reduce_mean, np.array([1]), False)
        else:
            mean = masked_mean(values, mask if self.sizes is None else self.sizes)
        return concatenate([values[:, 0], mean], 1) if self.has_tokens else mean


def masked_mean(values: Symbol, weights: Symbol) -> Symbol:
    """Return the mean of [batch, positions, channels] over its positions, which `weights` count or leave out."""
    # One product reads the tokens once, where a product and a sum would also write them.
    total = weights[:, None].apply(ops.matmul, values, False, False)[:, 0]
    return total / weights.sum(1, keepdims=True).at_least(1)


def padding_mask(graph: ov.Model, signature: Signature) -> Symbol | None:
    """Return [batch, positions] with 0 where an item is padded and 1 elsewhere, or None if no item is ever padded."""
    names = [spec.name for spec in signature.inputs]
    if "attention_mask" in names:
        return Symbol(graph.input(names.index("attention_mask"))).differs(0).astype(np.float32)
    return Symbol(graph.input(0)).differs(signature.padding[0]).astype(np.float32) if signature.padding else None


def find_places(graph: ov.Model, *, has_positions_of_input: bool) -> list[Place]:
    """Return the places where an exit could go, in the order in which they run.

    With `has_positions_of_input`, only those count that have a position for each one of the first input's, or
    for each token that merging has left of them.
    """
    ends = _residual_ends(graph)
    if len(ends) < _FEW_BLOCKS:
        ends = [(layer, [layer, *folded_followers(layer)][-1]) for layer in weighted_layers(graph)]
    shapes = ProbeShapes(graph)
    found = filter(
        None, (_place(layer, _past_activation(end).output(0), graph.input(0), shapes) for layer, end in ends)
    )
    if not has_positions_of_input:
        return list(found)
    places = []
    for place in found:
        sizes = token_sizes(place.tensor, graph)
        if _has_positions_of(place, sizes or graph.input(0), shapes):
            places.append(dataclasses.replace(place, sizes=Symbol(sizes)) if sizes else place)
    return places


def _residual_ends(graph: ov.Model) -> list[tuple[ov.Node, ov.Node]]:
    """Return the last layer and the sum of each residual block."""
    # A quantizer or a factor on the way around a block would hide that block.
    plain = graph.clone()
    pairs = list(zip(plain.get_ordered_ops(), graph.get_ordered_ops(), strict=True))
    originals = {copy.get_name(): node for copy, node in pairs}
    for copy, _ in pairs:
        is_factor = copy.get_type_name() == "Multiply" and stored_constant(producers(copy)[1]) is not None
        if is_factor or copy.get_type_name() == "FakeQuantize":
            reroute(copy.output(0).get_target_inputs(), copy.input_value(0))
    layers = {layer.get_name() for layer in weighted_layers(plain)}
    ends = []
    for residual in find_residuals(plain):
        last = [node for node in residual.branch if node.get_name() in layers][-1]
        ends.append((originals[last.get_name()], originals[residual.add.get_name()]))
    return ends


def _past_activation(node: ov.Node) -> ov.Node:
    """Return the activation function that alone reads a node, or else the node itself."""
    readers = consumers(node)
    return readers[0] if len(readers) == 1 and readers[0].get_type_name() in ACTIVATIONS else node


def _place(layer: ov.Node, tensor: ov.Output, first_input: ov.Output, shapes: ProbeShapes) -> Place | None:
    """Return `tensor` as a place, with the channels that `layer` gives. Return None if it has no row for each item."""
    kind = layer_kind(layer)
    if kind == "recurrent" or not all(map(shapes.knows, (tensor, layer.output(0), first_input))):
        return None
    rank = shapes.rank(tensor)
    channels = shapes.fixed_size(layer.output(0), 1 if layer.get_type_name() in CONVOLUTIONS else -1)
    axes = [axis for axis in range(1, rank) if shapes.fixed_size(tensor, axis) == channels]
    if not axes or not channels or channels > _MOST_CHANNELS or shapes.sizes(tensor, 0) != shapes.sizes(first_input, 0):
        return None
    axis = axes[-1] if kind == "linear" else axes[0]
    return Place(tensor, axis, channels, has_tokens=kind == "linear" and rank > 2 and axis == rank - 1)


def _has_positions_of(place: Place, tokens: ov.Output, shapes: ProbeShapes) -> bool:
    pairs = zip(shapes.both(place.tensor), shapes.both(tokens), strict=True)
    return all(len(given) == 2 and math.prod(own) == math.prod(given) * place.channels for own, given in pairs)
