"""Finds which of a graph's quantizers share a scale, and which nodes read each of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import openvino as ov

from ovdeploy.calibration.statistics import Activation
from ovdeploy.calibration.weights import Weights
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import back_through, constant_nodes, constant_values, consumers
from ovdeploy.graph.operators import ACTIVATIONS, ARITHMETIC, ATTENTION, CONVOLUTIONS, INDEXING, REARRANGING, SPLITS
from ovdeploy.signature import Array

# NNCF moves a quantizer up through operators that only select or rearrange values.
_REARRANGING = REARRANGING | {"ReduceMax", "Relu"}
# These take integers with a scale for each channel at no cost.
_CHANNEL_WISE = frozenset({"Add", "Multiply", "ReduceMean", "AvgPool", "Interpolate"})
# The CPU merges these into the kernel before them.
_MERGED = ACTIVATIONS | ARITHMETIC | {"FakeQuantize"}


@dataclass
class Wiring:
    """One quantizer, or several whose outputs are concatenated, with the nodes that read them.

    The channels of all the quantizers are numbered through.

    Attributes:
        quantizers: Each quantizer's name, with the float activation that it reads.
        layers: The names of all the layers that read them.
        weights: For each layer whose weights can take a scale for each channel: the weights, the layer's input, and
            the channels that it reads, if they are known.
        others: For each other reader that can take such scales: its name, its port, and the channels that it reads.
        by_channel: Whether every reader can do with a scale for each channel.
        axis: The channel axis, if it is known.
        rank: The number of axes of the quantized tensors.
        is_multiplied: Whether they feed a product of two activations, which runs in INT8 only without zero points.
        may_be_one_pixel: Whether they may follow a convolution whose output is a 1×1 map.
    """

    quantizers: dict[str, Activation] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)
    weights: list[tuple[Weights, Activation, Array | None]] = field(default_factory=list)
    others: list[tuple[str, int, Array]] = field(default_factory=list)
    by_channel: bool = True
    axis: int | None = None
    rank: int = 0
    is_multiplied: bool = False
    may_be_one_pixel: bool = False

    @property
    def feeds_only_dense_layers(self) -> bool:
        """Whether every reader is a layer that mixes channels and whose weights can take a scale for each."""
        dense = [weights for weights, _, read in self.weights if not weights.is_depthwise and read is not None]
        return len(dense) == len(self.layers) and not self.others and self.by_channel

    @property
    def is_token_wise(self) -> bool:
        """Whether the only readers are linear layers that read the one quantizer directly."""
        sources = list(self.quantizers.values())
        is_direct = all([source] == sources and not weights.kernel for weights, source, _ in self.weights)
        return self.by_channel and is_direct and bool(self.weights) and not self.others


def wirings(model: ov.Model) -> list[Wiring]:
    """Return a `Wiring` for each of the graph's activation quantizers, which lists the nodes that read it.

    Quantizers whose outputs are joined before any layer reads them, as by a Concat, share one `Wiring`.
    """
    constant = constant_nodes(model)
    nodes = model.get_ordered_ops()
    layers = {layer.get_name() for layer in weighted_layers(model)}
    quantizers = [n for n in nodes if n.get_type_name() == "FakeQuantize" and n.get_name() not in constant]
    order = {node.get_name(): place for place, node in enumerate(nodes)}
    joined: list[tuple[list[ov.Node], dict[str, ov.Node]]] = []
    for quantizer in quantizers:
        members = [quantizer]
        region = {node.get_name(): node for node in _rearranged(quantizer)}
        for other in [other for other in joined if region.keys() & other[1].keys()]:
            joined = [kept for kept in joined if kept is not other]
            members = other[0] + members
            region = region | other[1]
        joined.append((members, region))
    return [
        _wiring(members, sorted(region.values(), key=lambda node: order[node.get_name()]), layers)
        for members, region in joined
    ]


def _rearranged(quantizer: ov.Node) -> Iterator[ov.Node]:
    """Yield the nodes after a quantizer that only select or rearrange its values."""
    waiting = [quantizer]
    seen = set[str]()
    while waiting:
        for node in consumers(waiting.pop()):
            if node.get_type_name() in _REARRANGING and node.get_name() not in seen:
                seen.add(node.get_name())
                waiting.append(node)
                yield node


def _wiring(quantizers: list[ov.Node], region: list[ov.Node], layers: set[str]) -> Wiring:
    """Return the `Wiring` that describes these quantizers and the nodes that read their values.

    `region` holds the nodes after them that only select or rearrange values, and `layers` the names of the graph's
    layers with weights.
    """
    inside = {node.get_name() for node in region}
    ports = [
        port
        for node in (*quantizers, *region)
        for output in node.outputs()
        for port in output.get_target_inputs()
        if port.get_node().get_name() not in inside and port.get_node().get_type_name() != "ShapeOf"
    ]
    ports.sort(key=lambda port: (port.get_node().get_friendly_name(), port.get_index()))
    shape = quantizers[0].get_output_partial_shape(0)
    wiring = Wiring(rank=len(shape) if shape.rank.is_static else 0)
    wiring.axis = _channel_axis(quantizers, [port.get_node() for port in ports])
    wiring.quantizers = {q.get_friendly_name(): _in_float(q.input_value(0), wiring.axis) for q in quantizers}
    wiring.may_be_one_pixel = any(map(_may_be_one_pixel, quantizers))
    channels = {} if wiring.axis is None else _channels(quantizers, region, wiring.axis)
    for port in ports:
        reader = port.get_node()
        read = channels.get(port.get_source_output())
        is_layer = reader.get_name() in layers
        weights = Weights.of(reader) if is_layer and port.get_index() == 0 else None
        if is_layer and reader.get_friendly_name() not in wiring.layers:
            wiring.layers.append(reader.get_friendly_name())
        if weights:
            read = read if weights.axis == wiring.axis else None
            wiring.weights.append((weights, _in_float(port.get_source_output(), weights.axis), read))
        elif read is not None and wiring.axis == 1 and _takes_scales(reader):
            wiring.others.append((reader.get_friendly_name(), port.get_index(), read))
        else:
            read = None
        wiring.by_channel &= read is not None
        wiring.is_multiplied |= not is_layer and reader.get_type_name() in ("MatMul", ATTENTION)
    wiring.by_channel &= not any(_reduces_a_sequence(back_through(quantizer, _MERGED)) for quantizer in quantizers)
    return wiring


def _takes_scales(node: ov.Node) -> bool:
    """Return whether a node without weights can read integers with a scale for each channel at no cost."""
    return node.get_type_name() in _CHANNEL_WISE and not _reduces_a_sequence(node)


def _reduces_a_sequence(node: ov.Node) -> bool:
    """Return whether `node` reduces a tensor with three axes.

    The CPU merges a scale for each channel into such a node, and then applies it along the wrong axis.
    """
    return bool(node.get_type_name().startswith("Reduce") and node.get_input_partial_shape(0).rank == ov.Dimension(3))


def _may_be_one_pixel(quantizer: ov.Node) -> bool:
    """Return whether the quantized tensor could be a 1×1 map that a convolution has made."""
    shape = quantizer.get_output_partial_shape(0)
    source = quantizer.input_value(0).get_node()
    if shape.rank.is_dynamic or len(shape) < 3 or source.get_type_name() in ("ReduceMean", "AvgPool", "Parameter"):
        return False
    return all(size.compatible(ov.Dimension(1)) for size in list(shape)[2:])


def _in_float(output: ov.Output, axis: int | None) -> Activation:
    """Return the node name and output index of the tensor behind `output`, skipping any quantizers, and `axis`."""
    while output.get_node().get_type_name() == "FakeQuantize":
        output = output.get_node().input_value(0)
    return output.get_node().get_friendly_name(), output.get_index(), axis


def _channel_axis(quantizers: list[ov.Node], readers: list[ov.Node]) -> int | None:
    """Return the quantizers' channel axis, as the layers around them imply it; None if it is unknown or not fixed."""
    shapes = [quantizer.get_output_partial_shape(0) for quantizer in quantizers]
    if any(shape.rank.is_dynamic or len(shape) != len(shapes[0]) or len(shape) < 2 for shape in shapes):
        return None
    kinds = {reader.get_type_name() for reader in readers}
    node = quantizers[0]
    # With no layer to read them, the channels are those of the layer that made them.
    while not kinds & {*CONVOLUTIONS, "MatMul"} and node.get_input_size() and node.get_type_name() not in INDEXING:
        node = node.input_value(0).get_node()
        kinds.add(node.get_type_name())
    axis = 1 if kinds & CONVOLUTIONS else len(shapes[0]) - 1 if "MatMul" in kinds else None
    return axis if axis is not None and all(shape[axis].is_static for shape in shapes) else None


def _channels(quantizers: list[ov.Node], region: list[ov.Node], axis: int) -> dict[ov.Output, Array]:
    """Return which of the quantizers' channels each tensor holds, for their outputs and the tensors in `region`.

    The channels along `axis` of all the quantizers are numbered in one sequence. They are followed through MaxPool,
    Concat and Split nodes, and a tensor that any other node makes is left out.
    """
    ends = np.cumsum([quantizer.get_output_partial_shape(0)[axis].get_length() for quantizer in quantizers])
    channels = dict(zip((q.output(0) for q in quantizers), np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    for node in region:
        kind = node.get_type_name()
        known = [channels.get(source) for source in node.input_values()[: None if kind == "Concat" else 1]]
        parts = [part for part in known if part is not None]
        if len(parts) < len(known):
            continue
        rank = len(node.get_input_partial_shape(0))
        if kind == "MaxPool" and axis == 1:
            channels[node.output(0)] = parts[0]
        elif kind == "Concat" and node.get_attributes()["axis"] % rank == axis:
            channels[node.output(0)] = np.concatenate(parts)
        elif kind in SPLITS and _split_axis(node, rank) == axis:
            ends = np.cumsum([output.get_partial_shape()[axis].get_length() for output in node.outputs()])
            channels.update(zip(node.outputs(), np.split(parts[0], ends[:-1]), strict=True))
    return channels


def _split_axis(node: ov.Node, rank: int) -> int | None:
    """Return the axis along which a Split node cuts, or None if that or its outputs' channels are not fixed."""
    axis = node.input_value(1).get_node()
    is_fixed = all(size.is_static for output in node.outputs() for size in list(output.get_partial_shape())[1:2])
    return int(constant_values(axis).item()) % rank if axis.get_type_name() == "Constant" and is_fixed else None
