"""The values that go into and come out of each layer, on real samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.analysis.graph_layers import layers_by_module, module_names
from ovdeploy.analysis.tally import Statistics, Tally
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, batches, stack
from ovdeploy.errors import InputError
from ovdeploy.graph.layers import folded_followers
from ovdeploy.graph.nodes import constant_nodes
from ovdeploy.graph.operators import CONVOLUTIONS
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Signature
from ovdeploy.tasks.samples import Sample


@dataclass(frozen=True)
class LayerActivations:
    """The input is what INT8 would round. The output includes the bias and a folded BatchNorm."""

    name: str
    input: Statistics
    output: Statistics


@dataclass(frozen=True)
class Activations:
    samples: int
    layers: tuple[LayerActivations, ...]


def measure_activations(bundle: Bundle, data: Indexed, device: str) -> Activations:
    model = bundle.read_model()
    layers, constant = layers_by_module(model, module_names(model, bundle.manifest)), constant_nodes(model)
    if not layers:
        raise InputError("The model has no convolution, linear or recurrent layer whose activations could be shown.")
    # A module that is called twice is shown at its first call; a stacked one, from its first layer to its last.
    ends = [(layer.nodes[0], layer.nodes[-1 if layer.kind == "recurrent" else 0]) for layer in layers]
    ports = [port for first, last in ends for port in (_input_of(first, constant), _output_of(last))]
    nodes = [node for pair in ends for node in pair]
    tallies = [Tally(_channel_axis(node, port)) for node, port in zip(nodes, ports, strict=True)]
    tapped = ov.Model(ports, model.get_sinks(), model.get_parameters(), "activations")
    settings = Settings(device, inference_precision=bundle.manifest.inference_precision)
    engine, count = Engine.of_any_outputs(tapped, bundle.signature, settings), 0
    with journal.progress("Measuring activations", len(data)) as advance:
        for group in _whole_batches(data, bundle.signature):
            for tally, values in zip(tallies, engine(stack(group, bundle.signature.fixed_batch)).values(), strict=True):
                tally.add(values)
            count += len(group)
            advance(len(group))
    found = [tally.statistics() for tally in tallies]
    return Activations(count, tuple(map(LayerActivations, (layer.name for layer in layers), found[::2], found[1::2])))


def _whole_batches(data: Indexed, signature: Signature) -> Iterator[Sequence[Sample]]:
    """Filling up a fixed batch would count some samples twice, so that is done only to have one at all."""
    for number, group in enumerate(batches(data, signature)):
        if number == 0 or len(group) >= (signature.fixed_batch or 1):
            yield [sample for _, sample in group]


def _input_of(node: ov.Node, constant: set[str]) -> ov.Output:
    return next(port for port in node.input_values() if port.get_node().get_name() not in constant)


def _output_of(node: ov.Node) -> ov.Output:
    return (node, *folded_followers(node))[-1].output(0)


def _channel_axis(node: ov.Node, port: ov.Output) -> int | None:
    axis, shape = 1 if node.get_type_name() in CONVOLUTIONS else -1, port.get_partial_shape()
    return axis if shape.rank.is_static and len(shape) > 1 and shape[axis % len(shape)].is_static else None
