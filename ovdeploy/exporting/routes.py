"""Defines the routes by which a torch module is converted to ONNX or straight to OpenVINO."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openvino as ov
import torch

from ovdeploy.exporting.flattening import FlatModule, as_torch
from ovdeploy.graph.names import renumber_new_nodes
from ovdeploy.signature import Signature, Tensors

OPSET = 18


class StageFailure(Exception):
    """A failure in one named stage of a conversion, after which another route may be tried."""

    def __init__(self, stage: str, cause: BaseException) -> None:
        super().__init__(stage)
        self.stage = stage
        self.cause = cause


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Raise any error from the `with` block as a `StageFailure`, which records `name` as the step that failed.

    A MemoryError, an operating system error such as a full disk, and another `StageFailure` pass through unchanged.
    """
    try:
        yield
    except Exception as error:
        # A full disk or memory is no reason to try another route.
        if isinstance(error, StageFailure | MemoryError) or getattr(error, "errno", None):
            raise
        raise StageFailure(name, error) from error


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Turn off the fused fast path of nn.MultiheadAttention during the `with` block, since ONNX export cannot convert
    it.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _names(signature: Signature) -> dict[str, Any]:
    return {
        "input_names": [spec.name for spec in signature.inputs],
        "output_names": [spec.name for spec in signature.outputs],
        "opset_version": OPSET,
    }


def _legacy(flat: FlatModule, signature: Signature, example: Tensors, path: Path) -> None:
    axes = {
        spec.name: {
            axis: "batch" if axis == spec.batch_axis else f"{spec.name}_{axis}"
            for axis, size in enumerate(spec.shape)
            if size is None
        }
        for spec in signature.inputs
    }
    with torch.no_grad():
        # The exporter's own tracer cannot call into TorchScript.
        has_script = any(isinstance(part, torch.jit.ScriptModule) for part in flat.modules())
        module = _with_rounding(torch.jit.trace(flat, as_torch(example), check_trace=False)) if has_script else flat
        torch.onnx.export(module, as_torch(example), str(path), dynamo=False, dynamic_axes=axes, **_names(signature))


def _with_rounding(traced: Any) -> Any:
    """Cast the tensor of each `int(tensor)` in a traced module's own graph, since the exporter just drops the call."""
    graph = traced.graph
    torch._C._jit_pass_inline(graph)
    for node in graph.findAllNodes("aten::Int"):
        given = node.inputsAt(0)
        if given.type().kind() == "TensorType" and given.node().kind() != "prim::NumToTensor":
            with graph.insert_point_guard(node):
                options = [graph.insertConstant(value) for value in (torch.int64, False, False, None)]
                node.replaceInput(0, graph.insert("aten::to", [given, *options]))
    return traced


def _script(flat: FlatModule, signature: Signature, example: Tensors, path: Path) -> None:
    """Export to ONNX through TorchScript, which compiles the source and so keeps branches that tracing would freeze."""
    _legacy(flat.with_inner(torch.jit.script(flat.inner)), signature, example, path)


def _dynamo(flat: FlatModule, signature: Signature, example: Tensors, path: Path) -> None:
    axes = []
    roomy = dict(example)
    for spec in signature.inputs:
        free = [axis for axis, size in enumerate(spec.shape) if size is None]
        axes.append(dict.fromkeys(free, torch.export.Dim.DYNAMIC))
        # torch.export treats a size of one as fixed.
        for axis in free:
            if roomy[spec.name].shape[axis] == 1:
                roomy[spec.name] = roomy[spec.name].repeat(2, axis)
    shapes = (tuple(axes),) if any(axes) else None
    program = torch.onnx.export(
        flat, as_torch(roomy), dynamo=True, dynamic_shapes=shapes, verbose=False, **_names(signature)
    )
    assert program is not None
    program.save(path)


def convert_directly(flat: FlatModule, example: Tensors) -> ov.Model:
    with torch.no_grad():
        graph = ov.convert_model(flat, example_input=as_torch(example))
    renumber_new_nodes(graph)
    return graph


# In the order they are tried: the legacy exporter is several times quicker, and handles more models.
TO_ONNX: dict[str, Callable[[FlatModule, Signature, Tensors, Path], None]] = {
    "legacy": _legacy,
    "dynamo": _dynamo,
    "script": _script,
}
ROUTES = (*TO_ONNX, "direct")
# These keep only what Python did with the example. The others keep a branch on a value, or fail.
TRACING = ("legacy", "direct")
