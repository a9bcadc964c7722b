"""Saves an ONNX model into a bundle, converts it to IR, and runs it without OpenVINO as a reference."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import openvino as ov

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.bundle.openvino_internals import store_weights_as_integers
from ovdeploy.exporting.noise import draws_in, fix_noise_in_onnx
from ovdeploy.exporting.onnx_edits import has_bfloat16, nudge_weights, widen_bfloat16
from ovdeploy.exporting.onnx_metadata import strip_metadata
from ovdeploy.graph.names import renumber_new_nodes
from ovdeploy.signature import Tensors

_DATA_FILE = f"{ONNX_FILE}.data"


def tidy_onnx(model: onnx.ModelProto, source_folder: Path, folder: Path) -> None:
    """Strip the metadata from `model`, in place, and save it in `folder` with its weights in at most one more file.

    External weights are read from `source_folder`. Every file that was in `folder` is deleted. Nothing is written if
    the two folders are the same, and the model has neither metadata nor external weights.
    """
    changed = strip_metadata(model)
    external = any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer))
    if not changed and not external and source_folder == folder:
        return
    onnx.load_external_data_for_model(model, str(source_folder))
    for stale in folder.iterdir():
        stale.unlink()
    onnx.save(model, folder / ONNX_FILE, save_as_external_data=external, location=_DATA_FILE)


def onnx_to_ir(path: Path, model: onnx.ModelProto) -> ov.Model:
    if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        # convert_model would rename nearly every layer of a quantized graph.
        graph = Bundle(path).read_model()
        store_weights_as_integers(graph)
    elif draws_in(model):
        # It would also fuse the random numbers with what follows them, and the check must find them.
        graph = Bundle(path).read_model()
    else:
        graph = ov.convert_model(path)
    renumber_new_nodes(graph, (name for node in model.graph.node for name in (node.name, *node.input, *node.output)))
    return graph


def has_onnx_runtime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def onnx_runner(path: Path) -> Callable[[Tensors], Tensors]:
    """Return a function that runs an ONNX file, under ONNX Runtime if installed and else under onnx's own evaluator.

    Its random numbers are fixed, and BF16 is computed in FP32.
    """
    model = onnx.load(path, load_external_data=False)
    return _runner(_checkable(path) if draws_in(model) or has_bfloat16(model) else path)


def nudged_onnx_runner(path: Path, seed: int) -> Callable[[Tensors], Tensors]:
    """Return a function like that of `onnx_runner`, for the model with each weight moved by a rounding error."""
    model = _checkable(path)
    nudge_weights(model, seed)
    return _runner(model)


def _checkable(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    widen_bfloat16(model)
    fix_noise_in_onnx(model)
    return model


def _runner(model: Path | onnx.ModelProto) -> Callable[[Tensors], Tensors]:
    if has_onnx_runtime():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Its fused INT8 kernels saturate on some CPUs; the plain graph is the reference.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        source = model if isinstance(model, Path) else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        inputs, outputs = ([port.name for port in side] for side in (session.get_inputs(), session.get_outputs()))
    else:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(onnx.load(model) if isinstance(model, Path) else model)
        inputs = session.input_names
        outputs = session.output_names

    def run(feed: Tensors) -> Tensors:
        results = session.run(None, {name: array for name, array in feed.items() if name in inputs})
        return dict(zip(outputs, map(np.asarray, results), strict=True))

    return run
