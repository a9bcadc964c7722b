"""Which of NNCF's quantizers share a scale, who reads each, and so how freely their ranges can be chosen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.calibration.statistics import Activation
from ovdeploy.calibration.weights import Weights
from ovdeploy.graph.gates import is_channel_factor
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
    """Quantizers whose outputs are concatenated, or just one. Their channels are numbered through."""

    quantizers: dict[str, Activation] = field(default_factory=dict)
    # All the layers that read them.
    layers: list[str] = field(default_factory=list)
    # Those whose weights can take a scale for each channel: the weights, their input, and the channels that they read.
    weights: list[tuple[Weights, Activation, Array | None]] = field(default_factory=list)
    # The other readers: a node, its port, and the channels that it reads.
    others: list[tuple[str, int, Array]] = field(default_factory=list)
    # Whether every reader can do with a scale for each channel, and the shape that such scales then have.
    by_channel: bool = True
    axis: int | None = None
    rank: int = 0
    # A product of two activations runs in INT8 only without zero points.
    is_multiplied: bool = False
    # Whether they may follow a convolution whose output is a 1×1 map.
    may_be_one_pixel: bool = False

    @property
    def feeds_only_dense_layers(self) -> bool:
        """Whether every reader is a layer that mixes channels and whose weights can take a scale for each."""
        dense = [weights for weights, _, read in self.weights if not weights.is_depthwise and read is not None]
        return len(dense) == len(self.layers) and not self.others and self.by_channel

    @property
    def is_token_wise(self) -> bool:
        """Whether only linear layers read it, and directly."""
        sources = list(self.quantizers.values())
        is_direct = all([source] == sources and not weights.kernel for weights, source, _ in self.weights)
        return self.by_channel and is_direct and bool(self.weights) and not self.others


def quantize_at_linear_layers(model: ov.Model) -> None:
    """Move quantizers down past reshapes to the linear layers that they are for, whose channels they then have.

    NNCF gives a layer no quantizer where it reads an embedding table, and OpenVINO then runs it in float.
    """
    constant = constant_nodes(model)
    for layer in weighted_layers(model):
        source = layer.input_value(0)
        if not _is_linear(layer, constant) or source.get_node().get_type_name() not in INDEXING:
            continue
        readers, node = consumers(source.get_node()), source.get_node()
        is_private = all(_is_linear(reader, constant) for reader in readers)
        while node.get_type_name() in INDEXING:
            node = node.input_value(0).get_node()
            is_private = is_private and len(consumers(node)) == 1
        if node.get_type_name() != "FakeQuantize" or not (is_private or node.get_name() in constant):
            continue
        if node.get_name() not in constant:
            bypass(node)
        quantizer = opset13.fake_quantize(source, *np.array([0, 1, 0, 1], np.float32), 256)
        quantizer.set_friendly_name(f"{layer.get_friendly_name()}/fq_input")
        for reader in (reader for reader in readers if _is_linear(reader, constant)):
            reader.input(0).replace_source_output(quantizer.output(0))
    model.validate_nodes_and_infer_types()


def share_quantizers(model: ov.Model) -> None:
    """NNCF gives each linear layer its own where their input also goes on in float, as in BERT. One does for all."""
    constant, first = constant_nodes(model), dict[ov.Output, ov.Node]()
    for node in model.get_ordered_ops():
        is_activation = node.get_type_name() == "FakeQuantize" and node.get_name() not in constant
        if is_activation and all(_is_linear(reader, constant) for reader in consumers(node)):
            shared = first.setdefault(node.input_value(0), node)
            for target in node.output(0).get_target_inputs():
                target.replace_source_output(shared.output(0))


def leave_gates_in_float(model: ov.Model) -> None:
    """As in squeeze-and-excitation. One number a channel takes no time, and a small one may scale a large map."""
    for node in model.get_ops():
        if node.get_type_name() == "FakeQuantize" and is_channel_factor(node):
            bypass(node)


def leave_single_rows_in_float(model: ov.Model) -> None:
    """As RoBERTa's table of token types. With one scale for a whole table, the CPU plugin may fail to compile."""
    constant = constant_nodes(model)
    for table in (node.input_value(0).get_node() for node in model.get_ops() if node.get_type_name() == "Gather"):
        if (
            table.get_type_name() == "FakeQuantize"
            and table.get_name() in constant
            and table.get_input_shape(0)[0] == 1
        ):
            bypass(table)


def _is_linear(node: ov.Node, constant: set[str]) -> bool:
    weights = node.input_value(1).get_node() if node.get_type_name() == "MatMul" else None
    return weights is not None and weights.get_name() in constant and weights.get_type_name() == "FakeQuantize"


def bypass(node: ov.Node) -> None:
    for target in node.output(0).get_target_inputs():
        target.replace_source_output(node.input_value(0))


def wirings(model: ov.Model) -> list[Wiring]:
    constant, nodes = constant_nodes(model), model.get_ordered_ops()
    layers = {layer.get_name() for layer in weighted_layers(model)}
    quantizers = [n for n in nodes if n.get_type_name() == "FakeQuantize" and n.get_name() not in constant]
    order = {node.get_name(): place for place, node in enumerate(nodes)}
    joined: list[tuple[list[ov.Node], dict[str, ov.Node]]] = []
    for quantizer in quantizers:
        members, region = [quantizer], {node.get_name(): node for node in _rearranged(quantizer)}
        for other in [other for other in joined if region.keys() & other[1].keys()]:
            joined = [kept for kept in joined if kept is not other]
            members, region = other[0] + members, region | other[1]
        joined.append((members, region))
    return [
        _wiring(members, sorted(region.values(), key=lambda node: order[node.get_name()]), layers)
        for members, region in joined
    ]


def _rearranged(quantizer: ov.Node) -> Iterator[ov.Node]:
    waiting, seen = [quantizer], set[str]()
    while waiting:
        for node in consumers(waiting.pop()):
            if node.get_type_name() in _REARRANGING and node.get_name() not in seen:
                seen.add(node.get_name())
                waiting.append(node)
                yield node


def _wiring(quantizers: list[ov.Node], region: list[ov.Node], layers: set[str]) -> Wiring:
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
        reader, read = port.get_node(), channels.get(port.get_source_output())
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
    return node.get_type_name() in _CHANNEL_WISE and not _reduces_a_sequence(node)


def _reduces_a_sequence(node: ov.Node) -> bool:
    """The CPU merges a scale for each channel into such a node, and then applies it along the wrong axis."""
    return bool(node.get_type_name().startswith("Reduce") and node.get_input_partial_shape(0).rank == ov.Dimension(3))


def _may_be_one_pixel(quantizer: ov.Node) -> bool:
    shape, source = quantizer.get_output_partial_shape(0), quantizer.input_value(0).get_node()
    if shape.rank.is_dynamic or len(shape) < 3 or source.get_type_name() in ("ReduceMean", "AvgPool", "Parameter"):
        return False
    return all(size.compatible(ov.Dimension(1)) for size in list(shape)[2:])


def _in_float(output: ov.Output, axis: int | None) -> Activation:
    while output.get_node().get_type_name() == "FakeQuantize":
        output = output.get_node().input_value(0)
    return output.get_node().get_friendly_name(), output.get_index(), axis


def _channel_axis(quantizers: list[ov.Node], readers: list[ov.Node]) -> int | None:
    shapes = [quantizer.get_output_partial_shape(0) for quantizer in quantizers]
    if any(shape.rank.is_dynamic or len(shape) != len(shapes[0]) or len(shape) < 2 for shape in shapes):
        return None
    kinds, node = {reader.get_type_name() for reader in readers}, quantizers[0]
    # With no layer to read them, the channels are those of the layer that made them.
    while not kinds & {*CONVOLUTIONS, "MatMul"} and node.get_input_size() and node.get_type_name() not in INDEXING:
        node = node.input_value(0).get_node()
        kinds.add(node.get_type_name())
    axis = 1 if kinds & CONVOLUTIONS else len(shapes[0]) - 1 if "MatMul" in kinds else None
    return axis if axis is not None and all(shape[axis].is_static for shape in shapes) else None


def _channels(quantizers: list[ov.Node], region: list[ov.Node], axis: int) -> dict[ov.Output, Array]:
    """For each tensor whose channels are still the quantizers' own, which of those they are."""
    ends = np.cumsum([quantizer.get_output_partial_shape(0)[axis].get_length() for quantizer in quantizers])
    channels = dict(zip((q.output(0) for q in quantizers), np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    for node in region:
        kind = node.get_type_name()
        known = [channels.get(source) for source in node.input_values()[: None if kind == "Concat" else 1]]
        if len(parts := [part for part in known if part is not None]) < len(known):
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
    axis = node.input_value(1).get_node()
    is_fixed = all(size.is_static for output in node.outputs() for size in list(output.get_partial_shape())[1:2])
    return int(constant_values(axis).item()) % rank if axis.get_type_name() == "Constant" and is_fixed else None
