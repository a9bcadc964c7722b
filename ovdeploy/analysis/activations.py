"""Measures the values that go into and come out of each layer, on real samples."""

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
    """The statistics of the values that go into and come out of one layer.

    Attributes:
        name: The layer's module.
        input: The statistics of its input, which is what INT8 would round.
        output: The statistics of its output, after the bias and any folded BatchNorm.
    """

    name: str
    input: Statistics
    output: Statistics


@dataclass(frozen=True)
class Activations:
    """The statistics of every layer's activations.

    Attributes:
        samples: The number of samples that they were measured on.
        layers: One entry for each layer, in the order in which they run.
    """

    samples: int
    layers: tuple[LayerActivations, ...]


def measure_activations(bundle: Bundle, data: Indexed, device: str) -> Activations:
    """Run a bundle on all of `data`, and return the statistics of each layer's input and output."""
    model = bundle.read_model()
    layers = layers_by_module(model, module_names(model, bundle.manifest))
    if not layers:
        raise InputError("The model has no convolution, linear or recurrent layer whose activations could be shown.")
    # A module that is called twice is shown at its first call; a stacked one, from its first layer to its last.
    ends = [(layer.nodes[0], layer.nodes[-1 if layer.kind == "recurrent" else 0]) for layer in layers]
    constant = constant_nodes(model)
    ports = [port for first, last in ends for port in (_input_of(first, constant), _output_of(last))]
    nodes = [node for pair in ends for node in pair]
    tallies = [Tally(_channel_axis(node, port)) for node, port in zip(nodes, ports, strict=True)]
    tapped = ov.Model(ports, model.get_sinks(), model.get_parameters(), "activations")
    settings = Settings(device, inference_precision=bundle.manifest.inference_precision)
    engine = Engine.of_any_outputs(tapped, bundle.signature, settings)
    count = 0
    with journal.progress("Measuring activations", len(data)) as advance:
        for group in _whole_batches(data, bundle.signature):
            for tally, values in zip(tallies, engine(stack(group, bundle.signature.fixed_batch)).values(), strict=True):
                tally.add(values)
            count += len(group)
            advance(len(group))
    found = [tally.statistics() for tally in tallies]
    measured = zip(layers, found[::2], found[1::2], strict=True)
    return Activations(count, tuple(LayerActivations(layer.name, into, out) for layer, into, out in measured))


def _whole_batches(data: Indexed, signature: Signature) -> Iterator[Sequence[Sample]]:
    """Yield the samples in batches. If the model's batch size is fixed, skip a short batch, unless it is the first.

    Padding it to the full size would count some samples twice.
    """
    for number, group in enumerate(batches(data, signature)):
        if number == 0 or len(group) >= (signature.fixed_batch or 1):
            yield [sample for _, sample in group]


def _input_of(node: ov.Node, constant: set[str]) -> ov.Output:
    return next(port for port in node.input_values() if port.get_node().get_name() not in constant)


def _output_of(node: ov.Node) -> ov.Output:
    return (node, *folded_followers(node))[-1].output(0)


def _channel_axis(node: ov.Node, port: ov.Output) -> int | None:
    """Return the axis of the channels in a layer's input or output, or None if their number is not fixed."""
    axis = 1 if node.get_type_name() in CONVOLUTIONS else -1
    shape = port.get_partial_shape()
    return axis if shape.rank.is_static and len(shape) > 1 and shape[axis % len(shape)].is_static else None
