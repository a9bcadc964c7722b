"""Makes the table by module of an OpenVINO graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.analysis.findings import OWN_FORWARD, ModuleRow
from ovdeploy.analysis.graph_layers import GraphLayer, computed_constant, layers_by_module, module_names
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import gist
from ovdeploy.graph.layers import folded_followers, weighted_layers
from ovdeploy.graph.multiply_adds import multiply_adds
from ovdeploy.graph.names import AS_CONVOLUTION, module_of
from ovdeploy.graph.nodes import constant_nodes, consumers, operator_kinds, origin
from ovdeploy.graph.operators import ATTENTION, NORMALISATIONS, PRODUCTS, RECURRENT_WEIGHTS
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.kernels import layer_precisions
from ovdeploy.signature import Shape, Signature

# Their constant operands are ranges, sizes and states, not parameters.
_WITHOUT_PARAMETERS = frozenset({"FakeQuantize", "Interpolate", "ShapeOf", "Result"})
_STORAGE = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}


def graph_rows(bundle: Bundle, model: ov.Model, compiled: ov.CompiledModel) -> list[ModuleRow]:
    """Return one row for each module of a graph, in the order in which they run.

    `compiled` is `model` on the device, which decides each layer's precision.
    """
    modules = module_names(model, bundle.manifest)
    nodes = (node.get_friendly_name() for node in weighted_layers(model))
    precisions = {name: run.precision for name, run in zip(nodes, layer_precisions(model, compiled, {}), strict=True)}
    sized = _with_example_shapes(model, bundle.signature)
    layers = {layer.name: layer for layer in layers_by_module(sized, modules)}
    table = _Table(constant_nodes(sized), precisions, bundle.signature.fixed_batch or 1)
    rows = (table.row(name, nodes, layers.get(name)) for name, nodes in _by_module(sized, modules, layers).items())
    return [row for row in rows if row.weight_count or row.parameters or row.multiply_adds != 0]


def _with_example_shapes(model: ov.Model, signature: Signature) -> ov.Model:
    """Return the model with its free axes at the sizes of the example input, or as it is if that fails."""
    if not model.is_dynamic() or any(port.get_partial_shape().rank.is_dynamic for port in model.inputs):
        return model
    try:
        return with_input_shapes(model, [array.shape for array in example_inputs(signature).values()])
    except RuntimeError as error:
        journal.warn(f"Multiply-adds need input sizes that the model takes ({gist(error)}). Give --input-shape.")
        return model


def _by_module(
    model: ov.Model, modules: Mapping[str, str], layers: Mapping[str, GraphLayer]
) -> dict[str, list[ov.Node]]:
    """Return the nodes that compute, grouped under the name of the module that each belongs to."""
    constant = constant_nodes(model)
    owners = {
        part.get_name(): layer.name
        for layer in layers.values()
        for node in layer.nodes
        for part in (node, *folded_followers(node))
    }
    nodes = [node for node in model.get_ordered_ops() if node.get_name() not in constant]
    names: dict[str, str | None] = {}
    for node in reversed(nodes):
        # An operator that becomes several nodes leaves its name on the last of them.
        is_part = re.fullmatch(r"[A-Za-z]+_\d+", node.get_friendly_name())
        after = [names.get(user.get_name()) for user in consumers(node) if is_part]
        names[node.get_name()] = module_of(node.get_friendly_name(), modules) or next(filter(None, after), None)
    grouped: dict[str, list[ov.Node]] = {}
    for node in nodes:
        if node.get_type_name() not in ("Parameter", *_WITHOUT_PARAMETERS):
            grouped.setdefault(owners.get(node.get_name()) or names[node.get_name()] or OWN_FORWARD, []).append(node)
    return grouped


class _Table:
    """Makes the rows of one graph, and counts each stored parameter only once."""

    def __init__(self, constant: set[str], precisions: Mapping[str, str], batch: int) -> None:
        self._constant = constant
        self._precisions = precisions
        self._batch = batch
        # Weights that two modules share are the parameters of the first.
        self._counted: set[str] = set()

    def row(self, name: str, nodes: Sequence[ov.Node], layer: GraphLayer | None) -> ModuleRow:
        """Return the row of the module with these nodes. `layer` is its weighted layer, if it has one."""
        tables = [node for node in nodes if self._is_table(node)]
        products = [node for node in nodes if node.get_type_name() in PRODUCTS]
        main = list(layer.nodes) if layer else tables or products or nodes
        if layer:
            kind = layer.kind
        elif tables:
            kind = "embedding"
        else:
            kind = _kind(nodes)

        by_name = {node.get_friendly_name(): node for node in nodes}
        sources = [by_name[weight.node].input_value(weight.port) for weight in layer.weights] if layer else []
        sources = sources or [node.input_value(0) for node in tables]
        distinct = {(source.get_node().get_name(), source.get_index()): source for source in sources}
        values = [computed_constant(source) for source in distinct.values()]
        size = sum(array.size for array in values)
        stored = origin(sources[0].get_node()).get_element_type().get_type_name() if sources else None

        counts = [multiply_adds(node) for node in products]
        runs_in = dict.fromkeys(self._precisions[node.get_friendly_name()] for node in layer.nodes) if layer else {}
        operands = (port for port in main[0].input_values() if port.get_node().get_name() not in self._constant)
        return ModuleRow(
            name=name,
            kind=kind,
            parameters=sum(self._new_parameters(nodes)),
            weight_shape=_weight_shape(main[0], values[0].shape) if values else None,
            weight_count=size,
            sparsity=1 - sum(int(np.count_nonzero(array)) for array in values) / size if size else None,
            precision="+".join(runs_in) or None,
            weights=stored and _STORAGE.get(stored, stored),
            input_shape=_as_linear(main[0], next(map(_shape, operands), None)),
            output_shape=_as_linear(main[-1], _shape(main[-1].output(0))) if main[-1].get_output_size() else None,
            multiply_adds=None if None in counts else sum(filter(None, counts)) // self._batch,
        )

    def _is_table(self, node: ov.Node) -> bool:
        """Return whether a node looks rows up in a constant table of floats, as an embedding does."""
        if node.get_type_name() != "Gather" or node.input_value(0).get_node().get_name() not in self._constant:
            return False
        return bool(node.get_input_element_type(0).is_real()) and len(_shape(node.input_value(0)) or ()) == 2

    def _new_parameters(self, nodes: Sequence[ov.Node]) -> Iterator[int]:
        """Yield the size of each stored tensor that these nodes read and that has not been counted yet."""
        for node in nodes:
            first_weight = RECURRENT_WEIGHTS.get(node.get_type_name(), (0,))[0]
            for source in node.input_values()[first_weight:]:
                if source.get_node().get_name() not in self._constant or not source.get_element_type().is_real():
                    continue
                stored = origin(source.get_node())
                size = math.prod(stored.get_output_shape(0))
                # A lone number is an epsilon or a factor of the formula.
                if size > 1 and stored.get_name() not in self._counted:
                    self._counted.add(stored.get_name())
                    yield size


def _kind(nodes: Sequence[ov.Node]) -> str:
    kinds = operator_kinds(nodes)
    if ATTENTION in kinds or {"MatMul", "Softmax"} <= kinds:
        return "attention"
    return "normalisation" if kinds & NORMALISATIONS and not kinds & PRODUCTS else "other"


def _shape(port: ov.Output) -> Shape | None:
    shape = port.get_partial_shape()
    return None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else None for size in shape)


def _as_linear(node: ov.Node, shape: Shape | None) -> Shape | None:
    """Return a tensor's `shape` with the channels moved last, if `node` is a linear layer that runs as a 1×1
    convolution.

    That is the shape which the original linear layer had. For any other node, return `shape` unchanged.
    """
    if shape is None or not node.get_friendly_name().endswith(AS_CONVOLUTION):
        return shape
    positions = shape[3:] if shape[2] == 1 else shape[2:]
    return (shape[0], *positions, shape[1])


def _weight_shape(node: ov.Node, shape: tuple[int, ...]) -> Shape:
    """Return the shape of a layer's weights as torch has it. OpenVINO gives the groups an axis of their own."""
    if node.get_friendly_name().endswith(AS_CONVOLUTION):
        return shape[:2]
    return (shape[0] * shape[1], *shape[2:]) if node.get_type_name().startswith("GroupConv") else shape
