"""Works out a manifest from the graphs alone, for a model that came without one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import openvino as ov

from ovdeploy.bundle.manifest import IN_ORDER, GraphSpec, Manifest
from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import ends_in_probabilities, last_operator
from ovdeploy.graph.precision import graph_precision, has_full_range_weights
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.choosing import guess_task

# A model of several graphs goes by the first of these that any of them has.
_MOST_COMPRESSED_FIRST = ("int8", "int4-weights", "int8-weights", "fp16", "fp32")


def describe_graph(model: ov.Model) -> Manifest:
    """Return the manifest of a model that is one graph."""
    signature = Signature.of(model)
    return Manifest(
        signature,
        task=guess_task(signature),
        precision=graph_precision(model),
        full_range_weights=has_full_range_weights(model),
        probabilities=ends_in_probabilities(model),
        task_known=last_operator(model) == "Softmax",
    )


def describe_graphs_in_order(graphs: Mapping[str, ov.Model], outputs: Sequence[str] | None = None) -> Manifest:
    """Return the manifest of a model whose graphs run one after another, and pass tensors on by name.

    The model's inputs are the tensors that a graph reads and that no earlier graph gives.

    Args:
        graphs: The graphs by name, in the order in which they run.
        outputs: The names of the model's outputs. The default is every output that no later graph reads.
    """
    specs = tuple(GraphSpec(name, Signature.of(graph)) for name, graph in graphs.items())
    inputs: dict[str, TensorSpec] = {}
    given: dict[str, TensorSpec] = {}
    unread: dict[str, None] = {}
    # For each tensor that is given, its graph and its position among that graph's outputs.
    ports: dict[str, tuple[ov.Model, int]] = {}
    for graph in specs:
        for tensor in graph.signature.inputs:
            unread.pop(tensor.name, None)
            if tensor.name not in given:
                inputs.setdefault(tensor.name, tensor)
        for position, tensor in enumerate(graph.signature.outputs):
            given[tensor.name] = tensor
            unread[tensor.name] = None
            ports[tensor.name] = (graphs[graph.name], position)
    names = list(outputs or unread)
    unknown = [name for name in names if name not in given]
    if unknown:
        raise InputError(f"No graph has the output '{unknown[0]}'. Their outputs are {', '.join(given)}.")
    signature = Signature(tuple(inputs.values()), tuple(given[name] for name in names))
    return Manifest(
        signature,
        task=guess_task(signature),
        precision=min(map(graph_precision, graphs.values()), key=_MOST_COMPRESSED_FIRST.index),
        full_range_weights=any(map(has_full_range_weights, graphs.values())),
        probabilities=ends_in_probabilities(*ports[names[0]]),
        task_known=last_operator(*ports[names[0]]) == "Softmax",
        graphs=specs,
        flow=IN_ORDER,
    )
