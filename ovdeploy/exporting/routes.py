"""The ways from a torch module to an OpenVINO graph, in the order they are tried."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import openvino as ov
import torch

from ovdeploy.bundle.folder import ONNX_FILE
from ovdeploy.bundle.signature import Signature, Tensors
from ovdeploy.exporting.flattening import FlatModule, as_torch
from ovdeploy.exporting.module_names import graph_modules, onnx_modules
from ovdeploy.exporting.onnx_files import tidy_onnx

OPSET = 18
Converted = tuple[ov.Model, dict[str, str]]


class StageFailure(Exception):
    def __init__(self, stage: str, cause: BaseException) -> None:
        super().__init__(stage)
        self.stage, self.cause = stage, cause


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        # A full disk is no reason to try another route; a missing source file for scripting is.
        if getattr(error, "errno", True):
            raise
        raise StageFailure(name, error) from error
    except Exception as error:
        raise StageFailure(name, error) from error


def _names(signature: Signature) -> dict[str, Any]:
    return {
        "input_names": [spec.name for spec in signature.inputs],
        "output_names": [spec.name for spec in signature.outputs],
        "opset_version": OPSET,
    }


def _legacy(flat: FlatModule, signature: Signature, example: Tensors, folder: Path) -> Converted:
    axes = {
        spec.name: {
            axis: "batch" if axis == spec.batch_axis else f"{spec.name}_{axis}"
            for axis, size in enumerate(spec.shape)
            if size is None
        }
        for spec in signature.inputs
    }
    with stage("torch to ONNX"), torch.no_grad():
        path = str(folder / ONNX_FILE)
        torch.onnx.export(flat, as_torch(example), path, dynamo=False, dynamic_axes=axes, **_names(signature))
    return _from_onnx(flat, folder)


def _script(flat: FlatModule, signature: Signature, example: Tensors, folder: Path) -> Converted:
    """Compiling the source keeps the branches that tracing would freeze."""
    with stage("torch to TorchScript"):
        scripted = flat.with_inner(torch.jit.script(flat.inner))
    return _legacy(scripted, signature, example, folder)


def _dynamo(flat: FlatModule, signature: Signature, example: Tensors, folder: Path) -> Converted:
    axes, roomy = [], dict(example)
    for spec in signature.inputs:
        free = [axis for axis, size in enumerate(spec.shape) if size is None]
        axes.append(dict.fromkeys(free, torch.export.Dim.DYNAMIC))
        # torch.export treats a size of one as fixed.
        for axis in (axis for axis in free if roomy[spec.name].shape[axis] == 1):
            roomy[spec.name] = roomy[spec.name].repeat(2, axis)
    with stage("torch to ONNX"):
        shapes = (tuple(axes),) if any(axes) else None
        program = torch.onnx.export(
            flat, as_torch(roomy), dynamo=True, dynamic_shapes=shapes, verbose=False, **_names(signature)
        )
        assert program is not None
        program.save(folder / ONNX_FILE)
    return _from_onnx(flat, folder)


def _direct(flat: FlatModule, signature: Signature, example: Tensors, folder: Path) -> Converted:
    with stage("torch to IR"), torch.no_grad():
        model = ov.convert_model(flat, example_input=as_torch(example))
    return model, graph_modules(model, {})


def _from_onnx(flat: FlatModule, folder: Path) -> Converted:
    with stage("ONNX to IR"):
        proto = onnx.load(folder / ONNX_FILE, load_external_data=False)
        names = onnx_modules(proto, (name for name, _ in flat.inner.named_modules(remove_duplicate=False)))
        tidy_onnx(proto, folder, folder)
        model = ov.convert_model(folder / ONNX_FILE)
    return model, graph_modules(model, names)


# The legacy exporter is several times quicker than the one that replaces it, and handles more models.
ROUTES: dict[str, Callable[[FlatModule, Signature, Tensors, Path], Converted]] = {
    "legacy": _legacy,
    "dynamo": _dynamo,
    "script": _script,
    "direct": _direct,
}
