"""Facts that can be read off an OpenVINO graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import openvino as ov
from openvino.passes import ConstantFolding, Manager

from ovdeploy.signature import Array

CONVOLUTIONS = frozenset({"Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData"})
# The inputs that hold a recurrent layer's input weights and hidden weights.
RECURRENT_WEIGHTS = {"LSTMSequence": (4, 5), "GRUSequence": (3, 4), "RNNSequence": (3, 4)}
RECURRENT = frozenset(RECURRENT_WEIGHTS)
ATTENTION = "ScaledDotProductAttention"
# Ends the name of a linear layer that runs as a 1×1 convolution.
AS_CONVOLUTION = "as_convolution"
LOW_BIT_TYPES = frozenset({"i8", "u8", "i4", "u4"})
# Two products of 255 and this still fit in 16 bits.
_SEVEN_BITS = 64


def constant_nodes(model: ov.Model) -> set[str]:
    """The unique names of the nodes whose value does not depend on an input."""
    constant: set[str] = set()
    for node in model.get_ordered_ops():
        if node.get_type_name() not in ("Parameter", "ReadValue") and all(
            source.get_node().get_name() in constant for source in node.input_values()
        ):
            constant.add(node.get_name())
    return constant


def weighted_layers(model: ov.Model) -> list[ov.Node]:
    """The convolutions, linear and recurrent layers, in the order they run."""
    constant = constant_nodes(model)

    def is_layer(node: ov.Node) -> bool:
        if node.get_type_name() == "MatMul":
            return any(source.get_node().get_name() in constant for source in node.input_values())
        return node.get_type_name() in CONVOLUTIONS | RECURRENT

    return [node for node in model.get_ordered_ops() if node.get_name() not in constant and is_layer(node)]


def consumers(node: ov.Node) -> list[ov.Node]:
    """The nodes that use a node's values; those that only ask for its shape do not count."""
    targets = (target.get_node() for output in node.outputs() for target in output.get_target_inputs())
    return [target for target in targets if target.get_type_name() != "ShapeOf"]


def stored_constant(node: ov.Node) -> ov.Node | None:
    """The constant that `node` is, or that it widens from FP16."""
    node = node.input_value(0).get_node() if node.get_type_name() == "Convert" else node
    return node if node.get_type_name() == "Constant" else None


def constant_values(node: ov.Node) -> Array:
    stored = stored_constant(node)
    assert stored is not None
    values: Array = stored.get_data(dtype=np.float32, copy=True)
    return values


def folded(model: ov.Model) -> ov.Model:
    """A copy with the values that depend on no input worked out."""
    passes, copy = Manager(), model.clone()
    for node in copy.get_ops():
        for mark in [key for key in node.get_rt_info() if "folding" in key.lower()]:
            del node.get_rt_info()[mark]
    passes.register_pass(ConstantFolding())
    passes.run_passes(copy)
    return copy


def bias_input(layer: ov.Node) -> ov.Input | None:
    following = consumers(layer)
    if len(following) != 1 or following[0].get_type_name() != "Add":
        return None
    ports = following[0].inputs()
    return next((port for port in ports if stored_constant(port.get_source_output().get_node())), None)


def folded_followers(layer: ov.Node) -> list[ov.Node]:
    """The scale and bias after a layer, which a compiler folds into it."""
    followers: list[ov.Node] = []
    while len(after := consumers(followers[-1] if followers else layer)) == 1:
        is_constant = [_is_stored(source.get_node()) for source in after[0].input_values()]
        if after[0].get_type_name() not in ("Add", "Multiply", "BatchNormInference") or not any(is_constant):
            break
        followers += after
    return followers


def _is_stored(node: ov.Node) -> bool:
    """A quantized ONNX graph is not folded, so its biases still pass through a reshape."""
    node = node.input_value(0).get_node() if node.get_type_name() == "Reshape" else node
    return node.get_type_name() in ("Constant", "Convert")


def weight_source(layer: ov.Node) -> ov.Node:
    """The constant that holds a layer's weights, behind any decompression."""
    return origin(layer.input_value(RECURRENT_WEIGHTS.get(layer.get_type_name(), (1,))[0]).get_node())


def origin(node: ov.Node) -> ov.Node:
    """The constant or input at the start of a node's first operands."""
    while node.get_input_size() and node.get_type_name() != "Constant":
        node = node.input_value(0).get_node()
    return node


def graph_precision(model: ov.Model) -> str:
    if any(node.get_type_name() == "FakeQuantize" for node in model.get_ops()):
        return "int8"
    stored = {weight_source(layer).get_element_type().get_type_name() for layer in weighted_layers(model)}
    if stored & LOW_BIT_TYPES:
        return "int4-weights" if stored & {"i4", "u4"} else "int8-weights"
    return "fp16" if "f16" in stored else "fp32"


def has_full_range_weights(model: ov.Model) -> bool:
    """Whether some INT8 layer's weights use all eight bits, so that its sums can saturate on x86 without VNNI."""
    if graph_precision(model) != "int8":
        return False
    layers = (layer for layer in weighted_layers(model) if not _is_depthwise(layer))
    weights = (
        layer.input_value(port).get_node()
        for layer in layers
        for port in RECURRENT_WEIGHTS.get(layer.get_type_name(), (1,))
    )
    return any(_largest_integer(node) > _SEVEN_BITS + 0.5 for node in weights)


def _is_depthwise(layer: ov.Node) -> bool:
    """Its kernel adds in 32 bits on every CPU."""
    shape = layer.input_value(1).get_partial_shape()
    return bool(layer.get_type_name() == "GroupConvolution" and shape.is_static and shape[1] == shape[2] == 1)


def _largest_integer(weights: ov.Node) -> float:
    """Of weights that are stored as integers, or as floats before a quantizer; 0 for those of a float layer."""
    while weights.get_input_size() and weights.get_type_name() != "FakeQuantize":
        weights = weights.input_value(0).get_node()
    if weights.get_type_name() == "FakeQuantize":
        parts = [source.get_node() for source in weights.input_values()[:3]]
        if not all(map(stored_constant, parts)):
            return float(weights.get_attributes()["levels"] // 2)
        values, low, high = map(constant_values, parts)
        steps = np.maximum(high - low, 1e-30) / (weights.get_attributes()["levels"] - 1)
        return float((np.abs(values.clip(low, high)) / steps).max())
    if weights.get_type_name() != "Constant" or weights.get_element_type().get_type_name() not in ("i8", "u8"):
        return 0.0
    offset = 128 * (weights.get_element_type() == ov.Type.u8)
    return float(max(int(weights.data.max()) - offset, offset - int(weights.data.min())))


def module_of(node_name: str, modules: Mapping[str, str]) -> str | None:
    """The torch module behind a node. OpenVINO and NNCF name the nodes they add `original/suffix`."""
    while node_name:
        if node_name in modules:
            return modules[node_name]
        node_name = node_name.rpartition("/")[0]
    return None


def last_operator(model: ov.Model, output: int = 0) -> str:
    node = model.get_results()[output].input_value(0).get_node()
    while node.get_type_name() in ("Reshape", "Squeeze", "Unsqueeze", "Convert"):
        node = node.input_value(0).get_node()
    return str(node.get_type_name())


def ends_in_probabilities(model: ov.Model, output: int = 0) -> bool:
    return last_operator(model, output) in ("Softmax", "Sigmoid")
