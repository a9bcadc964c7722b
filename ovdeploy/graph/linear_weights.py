"""Reads and replaces the weights of a graph's linear layers."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.layers import LinearLayer, bias_input
from ovdeploy.graph.nodes import constant_values, folded, reroute, stored_constant
from ovdeploy.signature import Array

# NumPy has no type for the other constants' values.
_NUMPY_TYPES = frozenset({"boolean", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8"})


def weights_of(layer: LinearLayer) -> tuple[Array, Array]:
    """Return a layer's float32 weights, as [inputs, outputs], and its bias, which is zero if it has none."""
    matrix = layer.product.input_value(1)
    if stored_constant(matrix.get_node()) is None:
        matrix = folded(ov.Model([opset13.result(matrix)], [])).get_results()[0].input_value(0)
    weights = constant_values(matrix.get_node())
    if _is_transposed(layer):
        weights = np.ascontiguousarray(weights.T)
    bias = _own_bias(layer, weights.shape[1])
    if bias is None:
        return weights, np.zeros(weights.shape[1], dtype=np.float32)
    return weights, constant_values(bias.get_source_output().get_node()).reshape(-1)


def set_linear(layer: LinearLayer, weights: Array, bias: Array) -> None:
    """Replace a layer's weights, given as [inputs, outputs], and its bias, in place.

    A layer without a bias gets one, unless it is all zeros. Other layers that shared the old weights keep them.
    """
    port = _own_bias(layer, matrix_size(layer)[1])
    if port is not None:
        store(port, np.expand_dims(bias, tuple(range(len(port.get_shape()) - 1))))
    elif bias.any():
        result = layer.product.output(0)
        readers = result.get_target_inputs()
        values = bias.astype(result.get_element_type().to_dtype())
        # An Add that took the layer's present shape would refuse a bias of a new size.
        biased = opset13.add(result, np.zeros(1, values.dtype), name=f"{layer.product.get_friendly_name()}/bias")
        biased.input(1).replace_source_output(opset13.constant(values).output(0))
        take_over(result, readers, biased.output(0))
    store(layer.product.input(1), weights.T if _is_transposed(layer) else weights)


def matrix_size(layer: LinearLayer) -> tuple[int, int]:
    """Return the number of a layer's inputs and of its outputs."""
    rows, columns = layer.product.input_value(1).get_shape()
    return (columns, rows) if _is_transposed(layer) else (rows, columns)


def biased_output(layer: LinearLayer) -> ov.Output:
    """Return a layer's result with the bias of `weights_of` added, also where `set_linear` has given it that bias."""
    port = _own_bias(layer, matrix_size(layer)[1])
    return (layer.product if port is None else port.get_node()).output(0)


def take_over(old: ov.Output, readers: set[ov.Input], new: ov.Output) -> None:
    """Connect these readers of a tensor to `new`, which also gets the tensor's names if it is one of the outputs."""
    if any(reader.get_node().get_type_name() == "Result" for reader in readers):
        names = old.get_names()
        old.set_names(set())
        new.set_names(names)
    reroute(readers, new)


def stored_values(tensor: ov.Output) -> Array | None:
    """Return the values of a stored tensor, in the type that they are stored in. Return None for any other tensor."""
    stored = stored_constant(tensor.get_node())
    if stored is None or stored.get_element_type().get_type_name() not in _NUMPY_TYPES:
        return None
    values: Array = stored.get_data()
    return values


def store(port: ov.Input, values: Array) -> None:
    """Give a node's input a new constant. Where the present one is compressed to FP16, so is the new one."""
    source = port.get_source_output()
    present = stored_values(source)
    if present is None or (present.dtype.kind != "f" and values.dtype.kind == "f"):
        port.replace_source_output(opset13.constant(values.astype(port.get_element_type().to_dtype())).output(0))
        return
    old = stored_constant(source.get_node())
    assert old is not None
    is_shared = len(source.get_target_inputs()) > 1 or len(old.output(0).get_target_inputs()) > 1
    suffix = f"/{port.get_node().get_friendly_name()}" if is_shared else ""
    made = opset13.constant(np.ascontiguousarray(values, dtype=present.dtype), name=old.get_friendly_name() + suffix)
    if source.get_node().get_type_name() == "Convert":
        # Only a copy has the mark by which OpenVINO knows a Convert for the decompression of weights.
        convert = ov.Model([opset13.result(source)], []).clone().get_results()[0].input_value(0).get_node()
        convert.input(0).replace_source_output(made.output(0))
        convert.set_friendly_name(convert.get_friendly_name() + suffix)
        convert.output(0).set_names(set())
        convert.validate_and_infer_types()
        made = convert
    port.replace_source_output(made.output(0))


def _is_transposed(layer: LinearLayer) -> bool:
    return bool(layer.product.get_attributes()["transpose_b"])


def _own_bias(layer: LinearLayer, outputs: int) -> ov.Input | None:
    """Return the input that takes one stored number for each of the layer's outputs, or None if there is none.

    An Add of another shape, such as that of position embeddings, is no bias.
    """
    port = bias_input(layer.product) or layer.bias
    if port is None:
        return None
    shape = list(port.get_source_output().get_shape())
    return port if shape[-1:] == [outputs] and np.prod(shape) == outputs else None
