"""Finds the layers that have weights, with their biases."""

from __future__ import annotations

import openvino as ov

from ovdeploy.graph.nodes import constant_nodes, consumers, origin, stored_constant
from ovdeploy.graph.operators import (
    CONVOLUTIONS,
    RECURRENT,
    RECURRENT_WEIGHTS,
)


def weighted_layers(model: ov.Model) -> list[ov.Node]:
    """The convolutions, linear and recurrent layers, in the order they run."""
    constant = constant_nodes(model)

    def is_layer(node: ov.Node) -> bool:
        if node.get_type_name() == "MatMul":
            return any(source.get_node().get_name() in constant for source in node.input_values())
        return node.get_type_name() in CONVOLUTIONS | RECURRENT

    return [node for node in model.get_ordered_ops() if node.get_name() not in constant and is_layer(node)]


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
