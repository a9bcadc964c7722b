"""The table by module of an OpenVINO graph."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.analysis.findings import OWN_FORWARD, Findings, ModuleRow, Totals
from ovdeploy.analysis.graph_layers import GraphLayer, computed_constant, layers_by_module, module_names
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.config.defaults import display_name
from ovdeploy.errors import gist
from ovdeploy.graph.layers import folded_followers, weighted_layers
from ovdeploy.graph.multiply_adds import multiply_adds
from ovdeploy.graph.names import AS_CONVOLUTION, module_of
from ovdeploy.graph.nodes import constant_nodes, consumers, origin
from ovdeploy.graph.operators import ATTENTION, PRODUCTS, RECURRENT_WEIGHTS
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.modalities.base import Modality
from ovdeploy.results import Result
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.kernels import Layer, layer_precisions
from ovdeploy.signature import Shape, Signature

_NORMALISING = frozenset({"MVN", "BatchNormInference", "GroupNormalization"})
# Their constant operands are ranges, sizes and states, not parameters.
_WITHOUT_PARAMETERS = frozenset({"FakeQuantize", "Interpolate", "ShapeOf", "Result"})
_STORAGE = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}


def graph_rows(bundle: Bundle, model: ov.Model, compiled: ov.CompiledModel) -> list[ModuleRow]:
    """Rows in the order they run. `compiled` is `model` on the device, which decides each layer's precision."""
    modules = module_names(model, bundle.manifest)
    nodes = (node.get_friendly_name() for node in weighted_layers(model))
    precisions = {name: run.precision for name, run in zip(nodes, layer_precisions(model, compiled, {}), strict=True)}
    sized = _with_example_shapes(model, bundle.signature)
    layers = {layer.name: layer for layer in layers_by_module(sized, modules)}
    table = _Table(constant_nodes(sized), precisions, bundle.signature.fixed_batch or 1)
    rows = (table.row(name, nodes, layers.get(name)) for name, nodes in _by_module(sized, modules, layers).items())
    return [row for row in rows if row.weight_count or row.parameters or row.multiply_adds != 0]


def _with_example_shapes(model: ov.Model, signature: Signature) -> ov.Model:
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
    def __init__(self, constant: set[str], precisions: Mapping[str, str], batch: int) -> None:
        self._constant, self._precisions, self._batch = constant, precisions, batch
        # Weights that two modules share are the parameters of the first.
        self._counted: set[str] = set()

    def row(self, name: str, nodes: Sequence[ov.Node], layer: GraphLayer | None) -> ModuleRow:
        tables = [node for node in nodes if self._is_table(node)]
        products = [node for node in nodes if node.get_type_name() in PRODUCTS]
        main = list(layer.nodes) if layer else tables or products or nodes
        by_name = {node.get_friendly_name(): node for node in nodes}
        sources = [by_name[weight.node].input_value(weight.port) for weight in layer.weights] if layer else []
        sources = sources or [node.input_value(0) for node in tables]
        distinct = {(source.get_node().get_name(), source.get_index()): source for source in sources}
        values = [computed_constant(source) for source in distinct.values()]
        size, counts = sum(array.size for array in values), [multiply_adds(node) for node in products]
        stored = origin(sources[0].get_node()).get_element_type().get_type_name() if sources else None
        runs_in = dict.fromkeys(self._precisions[node.get_friendly_name()] for node in layer.nodes) if layer else {}
        operands = (port for port in main[0].input_values() if port.get_node().get_name() not in self._constant)
        return ModuleRow(
            name=name,
            kind=layer.kind if layer else "embedding" if tables else _kind(nodes),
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
        if node.get_type_name() != "Gather" or node.input_value(0).get_node().get_name() not in self._constant:
            return False
        return bool(node.get_input_element_type(0).is_real()) and len(_shape(node.input_value(0)) or ()) == 2

    def _new_parameters(self, nodes: Sequence[ov.Node]) -> Iterator[int]:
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
    kinds = {node.get_type_name() for node in nodes}
    if ATTENTION in kinds or {"MatMul", "Softmax"} <= kinds:
        return "attention"
    return "normalisation" if kinds & _NORMALISING and not kinds & PRODUCTS else "other"


def _shape(port: ov.Output) -> Shape | None:
    shape = port.get_partial_shape()
    return None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else None for size in shape)


def _as_linear(node: ov.Node, shape: Shape | None) -> Shape | None:
    """A linear layer that runs as a 1×1 convolution has its features moved forward, and may have gained an axis."""
    if shape is None or not node.get_friendly_name().endswith(AS_CONVOLUTION):
        return shape
    return (shape[0], *shape[2 + (shape[2] == 1) :], shape[1])


def _weight_shape(node: ov.Node, shape: tuple[int, ...]) -> Shape:
    """As torch has it: OpenVINO gives the groups an axis of their own."""
    if node.get_friendly_name().endswith(AS_CONVOLUTION):
        return shape[:2]
    return (shape[0] * shape[1], *shape[2:]) if node.get_type_name().startswith("GroupConv") else shape


@dataclass(frozen=True)
class BundleSummary(Findings, Result):
    model: str
    kind: str
    task: str
    precision: str
    size_bytes: int
    signature: Signature
    preprocessing: Modality | None
    labels: tuple[str, ...] | None
    # As compiled for `device`.
    device: str
    layers: tuple[Layer, ...]
    source: Mapping[str, Any]
    versions: Mapping[str, str]
    steps: tuple[Mapping[str, Any], ...]


def summarise_graph(model: Any, bundle: Bundle, device: str) -> BundleSummary:
    manifest = bundle.manifest
    settings = Settings(device, inference_precision=manifest.inference_precision)
    rows: list[ModuleRow] = []
    layers: list[Layer] = []
    for name, graph in bundle.read_graphs().items():
        part = bundle.part(name)
        prefix = manifest.node_prefix(name)
        engine = Engine(graph, part.signature, settings)
        rows += [dataclasses.replace(row, name=prefix + row.name) for row in graph_rows(part, graph, engine.compiled)]
        layers += layer_precisions(graph, engine.compiled, manifest.modules, prefix)
    checkpoint = LocalRecord.of(bundle).checkpoint
    kind = "bundle" if bundle.is_folder else "onnx" if bundle.path.suffix.lower() == ".onnx" else "ir"
    return BundleSummary(
        model=str(Path(model)) if is_graph(model) else display_name(model),
        kind=kind if is_graph(model) and Path(model) == bundle.path else "exported",
        task=manifest.task,
        precision=manifest.precision,
        size_bytes=bundle.size_bytes,
        signature=manifest.signature,
        preprocessing=manifest.preprocessing,
        labels=manifest.labels,
        device=engine.device,
        layers=tuple(layers),
        source={**manifest.source, **({"path": str(checkpoint)} if checkpoint else {})},
        versions=manifest.versions,
        steps=manifest.steps,
        modules=tuple(rows),
        totals=Totals.of(rows),
    )
