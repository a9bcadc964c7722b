"""Saves a converted graph, reloads it, and compares it with the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.folder import Bundle, Manifest
from ovdeploy.bundle.publishing import save_ir
from ovdeploy.errors import ExportError, gist
from ovdeploy.evaluation.parity import Parity, compare_outputs, failed
from ovdeploy.exporting.cases import Case
from ovdeploy.exporting.image_input import embed, to_pixels
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import layer_precisions
from ovdeploy.signature import Signature, Tensors, TensorSpec


@dataclass(frozen=True)
class SaveOptions:
    """How a converted graph is stored, and how close it must come."""

    fp16: bool
    tolerance: float
    embedded: ImagePreprocessing | None = None
    int8: bool = False
    onnx_only: bool = False


def conform(model: ov.Model, signature: Signature) -> ov.Model:
    """Give the graph the signature's names and shapes. Exporters drop unused inputs; callers still pass them."""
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


def save_and_check(
    model: ov.Model, signature: Signature, cases: Sequence[Case], save_options: SaveOptions, folder: Path
) -> tuple[Manifest, Parity]:
    """A description of the file as saved, and its parity."""
    model = embed(model, save_options.embedded) if save_options.embedded else model
    saved = Bundle(save_ir(model, folder, fp16=save_options.fp16))
    as_saved = _as_saved(signature, saved.signature, save_options.embedded)
    graph = saved.read_model()
    engine = Engine(graph, as_saved, Settings())
    if save_options.int8 and not any(
        layer.precision == "int8" for layer in layer_precisions(graph, engine.compiled, {})
    ):
        raise ExportError("The model has quantizers, but no layer of the compiled graph runs in INT8.")
    images = save_options.embedded

    def run(inputs: Tensors) -> Tensors:
        return engine({name: to_pixels(array, images) for name, array in inputs.items()} if images else inputs)

    return dataclasses.replace(saved.manifest, signature=as_saved), check(run, cases, save_options.tolerance)


def check(run: Callable[[Tensors], Tensors], cases: Sequence[Case], tolerance: float) -> Parity:
    results = []
    for case in cases:
        try:
            outputs = run(case.inputs)
        # Each runtime has error types of its own.
        except Exception as error:
            results.append(
                failed(case.expected, case.name, f"cannot be computed ({gist(error.__cause__ or error, 160)})")
            )
        else:
            results.append(compare_outputs(case.expected, outputs, case.name, tolerance))
    return Parity.of(results)


def _as_saved(planned: Signature, saved: Signature, embedded: ImagePreprocessing | None) -> Signature:
    def merged(spec: TensorSpec, graph: TensorSpec) -> TensorSpec:
        shape = graph.shape or (None,) * len(spec.shape)
        return dataclasses.replace(spec, shape=shape, dtype=graph.dtype)

    inputs = tuple(map(merged, planned.inputs, saved.inputs))
    if embedded and (example := inputs[0].example_shape):
        inputs = (dataclasses.replace(inputs[0], example_shape=to_pixels(np.zeros(example), embedded).shape),)
    return Signature(inputs, tuple(map(merged, planned.outputs, saved.outputs)))
