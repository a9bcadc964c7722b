"""Saves a converted graph, reloads it, and compares it with the original."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.publishing import save_ir
from ovdeploy.errors import ExportError
from ovdeploy.exporting.cases import Cases
from ovdeploy.exporting.checking import check_within_limits
from ovdeploy.exporting.noise import Draw, fix_noise_in_graph
from ovdeploy.exporting.pixels import embed, to_pixels
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.parity import Parity
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import layer_precisions
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.runtime.range_checks import with_range_checks
from ovdeploy.signature import Signature, Tensors, TensorSpec


@dataclass(frozen=True)
class SaveOptions:
    """How a converted graph is stored, and how close its outputs must come to the original's."""

    fp16: bool
    tolerance: float
    embedded: ImagePreprocessing | None = None
    int8: bool = False
    onnx_only: bool = False
    # The random numbers that the graph draws, which are fixed while it is checked.
    draws: tuple[Draw, ...] = ()


def conform(model: ov.Model, signature: Signature) -> ov.Model:
    """Give the graph's inputs and outputs the signature's names, and its inputs their shapes and types; return the
    graph.

    It is changed in place, unless the exporter dropped an unused input: a new graph is then made that has it again.
    """
    parameters = model.get_parameters()
    if len(parameters) != len(signature.inputs):
        by_name = {name: parameter for parameter in parameters for name in parameter.output(0).names}
        parameters = [by_name.get(s.name) or opset13.parameter([], np.dtype(s.dtype)) for s in signature.inputs]
        model = ov.Model(model.get_results(), model.get_sinks(), parameters, "model")
    for parameter, spec in zip(parameters, signature.inputs, strict=True):
        parameter.set_partial_shape(ov.PartialShape([-1 if size is None else size for size in spec.shape]))
        parameter.set_element_type(ov.Type(np.dtype(spec.dtype)))
        parameter.output(0).set_names({spec.name})
    model.validate_nodes_and_infer_types()
    for port, spec in zip(model.outputs, signature.outputs, strict=True):
        port.set_names({spec.name})
    return model


def checked_engine(graph: ov.Model, signature: Signature) -> Engine:
    """Compile the graph with range checks, so that it refuses the same inputs as a Predictor would."""
    return Engine(with_range_checks(graph, signature), signature, Settings())


def save_and_check(
    model: ov.Model, signature: Signature, cases: Cases, save_options: SaveOptions, folder: Path
) -> tuple[Manifest, Parity]:
    """Save the graph as IR in `folder`, load it again, and compare its outputs with those that `cases` expect.

    Return a manifest of the saved file, and the result of the comparison, which may be a failure. If the graph is wrong
    only on extreme inputs, the manifest's signature gets limits that refuse them, and they do not count. Raise
    ExportError if the graph should be INT8, but no layer runs in INT8.
    """
    images = save_options.embedded
    saved = Bundle(save_ir(embed(model, images) if images else model, folder, fp16=save_options.fp16))
    as_saved = _as_saved(signature, saved.signature, images)
    graph = fix_noise_in_graph(saved.read_model(), save_options.draws)
    engine = checked_engine(graph, dataclasses.replace(as_saved, limits=()))
    if save_options.int8:
        if not any(layer.precision == "int8" for layer in layer_precisions(graph, engine.compiled, {})):
            raise ExportError("The model has quantizers, but no layer of the compiled graph runs in INT8.")
        # Sums that saturate on this CPU are no fault of the conversion.
        engine = exact_engine(with_range_checks(graph, engine.signature), engine.signature, Settings()) or engine

    def run(inputs: Tensors) -> Tensors:
        return engine({name: to_pixels(array, images) for name, array in inputs.items()} if images else inputs)

    parity, limited = check_within_limits(run, as_saved, cases, save_options.tolerance)
    if images and images.layout == "NCHW":
        rank = len(as_saved.inputs[0].shape)
        # The height and the width come one place sooner in the pixels.
        moved = (
            dataclasses.replace(x, axis=x.axis - 1) if x.axis and x.axis >= rank - 2 else x for x in limited.limits
        )
        limited = dataclasses.replace(limited, limits=tuple(moved))
    return dataclasses.replace(saved.manifest, signature=limited), parity


def _as_saved(planned: Signature, saved: Signature, embedded: ImagePreprocessing | None) -> Signature:
    def merged(spec: TensorSpec, graph: TensorSpec) -> TensorSpec:
        shape = graph.shape or (None,) * len(spec.shape)
        return dataclasses.replace(spec, shape=shape, dtype=graph.dtype)

    inputs = tuple(map(merged, planned.inputs, saved.inputs))
    if embedded and (example := inputs[0].example_shape):
        inputs = (dataclasses.replace(inputs[0], example_shape=to_pixels(np.zeros(example), embedded).shape),)
    return dataclasses.replace(planned, inputs=inputs, outputs=tuple(map(merged, planned.outputs, saved.outputs)))
