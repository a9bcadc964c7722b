"""Changes an ONNX model in memory: its BF16 tensors, the sizes of its inputs, or the last bit of its weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ovdeploy.exporting.reference import nudged
from ovdeploy.signature import Shape

# The attributes by which an operator names the type of its result.
_TYPE_ATTRIBUTES = ("to", "dtype")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    return (attribute for graph in _graphs(model.graph) for node in graph.node for attribute in node.attribute)


def _stored_tensors(model: onnx.ModelProto, kind: int) -> list[TensorProto]:
    weights = (tensor for graph in _graphs(model.graph) for tensor in graph.initializer)
    constants = (attribute.t for attribute in _attributes(model) if attribute.HasField("t"))
    return [tensor for tensor in (*weights, *constants) if tensor.data_type == kind]


def _bfloat16_types(model: onnx.ModelProto) -> list[onnx.TypeProto.Tensor]:
    values = (value for graph in _graphs(model.graph) for value in (*graph.input, *graph.output, *graph.value_info))
    return [value.type.tensor_type for value in values if value.type.tensor_type.elem_type == TensorProto.BFLOAT16]


def _bfloat16_casts(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [one for one in _attributes(model) if one.name in _TYPE_ATTRIBUTES and one.i == TensorProto.BFLOAT16]


def has_bfloat16(model: onnx.ModelProto) -> bool:
    """Return whether the model stores, takes or computes any tensor in BF16."""
    return bool(_stored_tensors(model, TensorProto.BFLOAT16) or _bfloat16_types(model) or _bfloat16_casts(model))


def widen_bfloat16(model: onnx.ModelProto) -> None:
    """Make every BF16 tensor an FP32 one, in place. The model's external weights must be loaded.

    NumPy has no BF16, and ONNX Runtime has hardly a CPU kernel for it.
    """
    for tensor in _stored_tensors(model, TensorProto.BFLOAT16):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for kind in _bfloat16_types(model):
        kind.elem_type = TensorProto.FLOAT
    for attribute in _bfloat16_casts(model):
        attribute.i = TensorProto.FLOAT


def nudge_weights(model: onnx.ModelProto, seed: int) -> None:
    """Move each FP32 weight by a rounding error, in place. The model's external weights must be loaded."""
    rng = np.random.default_rng(seed)
    for tensor in _stored_tensors(model, TensorProto.FLOAT):
        if len(tensor.dims) > 1:
            tensor.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(tensor), rng), tensor.name))


def input_names(model: onnx.ModelProto) -> list[str]:
    """Return the names of the inputs that a caller must give. Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value.name for value in model.graph.input if value.name not in weights]


def fix_sizes(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> None:
    """Give the free axes of the named inputs the sizes that `shapes` has for them, in place."""
    for value in model.graph.input:
        if value.name not in shapes:
            continue
        axes = value.type.tensor_type.shape.dim
        if not axes:
            axes.extend(onnx.TensorShapeProto.Dimension() for _ in shapes[value.name])
        for axis, size in zip(axes, shapes[value.name], strict=False):
            if size is not None and axis.dim_value <= 0:
                axis.dim_value = size
