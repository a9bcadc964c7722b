"""Groups the layers of a graph under their modules' names, and finds their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, nearest
from ovdeploy.graph.layers import layer_kind, weight_ports, weight_source, weighted_layers
from ovdeploy.graph.name_patterns import is_named
from ovdeploy.graph.names import module_of
from ovdeploy.graph.nodes import constant_nodes, constant_values, stored_constant
from ovdeploy.graph.operators import RECURRENT_WEIGHTS
from ovdeploy.runtime.devices import core
from ovdeploy.signature import Array

# The axes of each kind of weight that count its outputs, and those that count its inputs.
_AXES = {
    "Convolution": ((0,), (1,)),
    "GroupConvolution": ((0, 1), (0, 2)),
    "ConvolutionBackpropData": ((1,), (0,)),
    "GroupConvolutionBackpropData": ((0, 2), (0, 1)),
    **dict.fromkeys(RECURRENT_WEIGHTS, ((0, 1), (2,))),
}


@dataclass(frozen=True)
class Weight:
    """One weight tensor of a layer, given as the node and the input that read it.

    Attributes:
        node: The node's friendly name.
        port: The number of the input.
        output_axes: The axes of the tensor that count the layer's outputs.
        input_axes: The axes that count its inputs.
    """

    node: str
    port: int
    output_axes: tuple[int, ...]
    input_axes: tuple[int, ...]


@dataclass(frozen=True)
class GraphLayer:
    """The nodes and weights in a graph that belong to one torch module with weights.

    There are several nodes if the module is called twice, or stacks several layers.
    """

    name: str
    kind: str
    nodes: tuple[ov.Node, ...]
    weights: tuple[Weight, ...]


def module_names(model: ov.Model, manifest: Manifest) -> Mapping[str, str]:
    """Return the name of the module behind each node: from the manifest, or else guessed from the nodes' names."""
    if manifest.modules:
        return manifest.modules
    from ovdeploy.exporting.module_names import graph_modules, with_folded_layers

    return with_folded_layers(model, graph_modules(model, None), {}, ())


def layers_by_module(model: ov.Model, modules: Mapping[str, str]) -> list[GraphLayer]:
    """Return the graph's layers, one for each module with weights, in the order in which they run.

    A module's second weight, such as an attention's output projection, is a layer named `module#2`.
    """
    constant = constant_nodes(model)
    grouped: dict[str, list[ov.Node]] = {}
    numbers: dict[str, dict[str, int]] = {}
    for node in weighted_layers(model):
        module = module_of(node.get_friendly_name(), modules) or node.get_friendly_name()
        stored = "" if node.get_type_name() in RECURRENT_WEIGHTS else weight_source(node).get_name()
        known = numbers.setdefault(module, {})
        number = known.setdefault(stored, len(known) + 1)
        grouped.setdefault(module if number == 1 else f"{module}#{number}", []).append(node)
    return [
        GraphLayer(
            name=name,
            kind=layer_kind(nodes[0]),
            nodes=tuple(nodes),
            weights=tuple(weight for node in nodes for weight in _weights(node, constant)),
        )
        for name, nodes in grouped.items()
    ]


def _weights(node: ov.Node, constant: set[str]) -> list[Weight]:
    """Return the inputs of a layer's node that take weights, which come from one of the nodes named in `constant`.

    A kernel that is computed from the model's input does not count.
    """
    kind = node.get_type_name()
    name = node.get_friendly_name()
    candidates = (0, 1) if kind == "MatMul" else weight_ports(node)
    ports = [port for port in candidates if node.input_value(port).get_node().get_name() in constant]
    if kind != "MatMul":
        return [Weight(name, port, *_AXES[kind]) for port in ports]
    port = ports[0]
    if len(node.get_input_partial_shape(port)) == 1:
        return [Weight(name, port, (), (0,))]
    rows_are_outputs = node.get_attributes()["transpose_b"] if port else not node.get_attributes()["transpose_a"]
    return [Weight(name, port, (-2,), (-1,)) if rows_are_outputs else Weight(name, port, (-1,), (-2,))]


def computed_constant(source: ov.Output) -> Array:
    """Return the values of a constant tensor as a layer gets them, after any dequantizing or rearranging."""
    if stored_constant(source.get_node()) is not None:
        return constant_values(source.get_node())
    alone = ov.Model([opset13.convert(source, np.float32)], [], "constant")
    values: Array = core().compile_model(alone, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})({})[0]
    return values


def layers_matching(layers: Sequence[GraphLayer], patterns: Sequence[str]) -> list[GraphLayer]:
    """Return the layers that the patterns of `--only` name, or all of them if there are no patterns.

    A pattern is a module, with all inside it, or a glob. One that matches nothing raises InputError.
    """
    if not layers:
        raise InputError("The model has no convolution, linear or recurrent layer to try.")
    names = [layer.name for layer in layers]
    wanted: set[str] = set()
    for pattern in patterns:
        matched = [name for name in names if name == pattern or is_named(name, [pattern, f"{pattern}#*"])]
        if not matched:
            raise InputError(
                f"--only '{pattern}' matches no layer.{nearest(pattern, names)} 'ovdeploy inspect --layers' lists them."
            )
        wanted.update(matched)
    return [layer for layer in layers if layer.name in wanted or not patterns]
