"""Finds the layers that have weights, with their biases."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.names import AS_CONVOLUTION
from ovdeploy.graph.nodes import constant_nodes, consumers, origin, producers, stored_constant
from ovdeploy.graph.operators import CONVOLUTIONS, RECURRENT, RECURRENT_WEIGHTS


@dataclass(frozen=True)
class LinearLayer:
    """A product of activations with a constant matrix, and the bias that is added to it.

    Attributes:
        product: The MatMul node, whose second input is the matrix.
        bias: The input of the following Add that takes the bias, or None if the layer has no stored bias.
    """

    product: ov.Node
    bias: ov.Input | None

    @property
    def input(self) -> ov.Output:
        """The activations that the layer reads."""
        return self.product.input_value(0)

    @property
    def output(self) -> ov.Output:
        """The layer's result, with the bias added."""
        last = self.product if self.bias is None else self.bias.get_node()
        return last.output(0)


def weighted_layers(model: ov.Model) -> list[ov.Node]:
    """Return the convolutions, linear layers and recurrent layers, in the order in which they run."""
    constant = constant_nodes(model)

    def is_layer(node: ov.Node) -> bool:
        if node.get_type_name() == "MatMul":
            return any(source.get_name() in constant for source in producers(node))
        return node.get_type_name() in CONVOLUTIONS | RECURRENT

    return [node for node in model.get_ordered_ops() if node.get_name() not in constant and is_layer(node)]


def find_linear_layers(model: ov.Model) -> list[LinearLayer]:
    """Return the layers that multiply their input's last axis by a constant matrix, in the order in which they run."""
    constant = constant_nodes(model)
    return [
        LinearLayer(layer, bias_input(layer))
        for layer in weighted_layers(model)
        if _is_plain_product(layer) and layer.input_value(1).get_node().get_name() in constant
    ]


def token_wise_layers(model: ov.Model) -> list[ov.Node]:
    """Return the linear layers whose input has three or four axes: they run on each token, as in a transformer."""
    products = filter(_is_plain_product, weighted_layers(model))
    return [layer for layer in products if len(layer.get_input_partial_shape(0)) in (3, 4)]


def _is_plain_product(layer: ov.Node) -> bool:
    """Return whether a node is a MatMul of an untransposed first operand and a 2-D matrix of a fixed size."""
    if layer.get_type_name() != "MatMul" or layer.get_attributes()["transpose_a"]:
        return False
    matrix = layer.get_input_partial_shape(1)
    return bool(matrix.is_static and len(matrix) == 2)


def layer_kind(layer: ov.Node) -> str:
    """Return "convolution", "linear" or "recurrent". A linear layer that runs as a convolution counts as linear."""
    if layer.get_type_name() in RECURRENT:
        return "recurrent"
    if layer.get_type_name() == "MatMul" or layer.get_friendly_name().endswith(AS_CONVOLUTION):
        return "linear"
    return "convolution"


def is_depthwise(layer: ov.Node) -> bool:
    """Return whether a layer is a convolution that filters each channel by itself."""
    shape = layer.get_input_partial_shape(1)
    return bool(layer.get_type_name() == "GroupConvolution" and shape.is_static and shape[1] == shape[2] == 1)


def weight_ports(layer: ov.Node) -> tuple[int, ...]:
    """Return the numbers of the inputs that usually take a layer's weights."""
    return RECURRENT_WEIGHTS.get(layer.get_type_name(), (1,))


def weight_source(layer: ov.Node) -> ov.Node:
    """Return the constant that holds a layer's weights, behind any decompression."""
    return origin(layer.input_value(weight_ports(layer)[0]).get_node())


def bias_input(layer: ov.Node) -> ov.Input | None:
    """Return the input that takes a layer's bias, in the Add that alone reads the layer. Return None if it has none."""
    following = consumers(layer)
    if len(following) != 1 or following[0].get_type_name() != "Add":
        return None
    ports = following[0].inputs()
    return next((port for port in ports if stored_constant(port.get_source_output().get_node())), None)


def folded_followers(layer: ov.Node) -> list[ov.Node]:
    """Return the nodes after a layer that scale it or add a bias to it, which a compiler folds into the layer."""
    followers: list[ov.Node] = []
    after = consumers(layer)
    while len(after) == 1 and _scales_or_shifts(after[0]):
        followers.append(after[0])
        after = consumers(after[0])
    return followers


def _scales_or_shifts(node: ov.Node) -> bool:
    """Return whether a node adds stored numbers to its input, or multiplies it by them."""
    return node.get_type_name() in ("Add", "Multiply", "BatchNormInference") and any(map(_is_stored, producers(node)))


def _is_stored(node: ov.Node) -> bool:
    """Return whether a node gives stored numbers, which may be converted or reshaped on their way."""
    # A quantized ONNX graph is not folded, so its biases still pass through a reshape.
    if node.get_type_name() == "Reshape":
        node = node.input_value(0).get_node()
    return node.get_type_name() in ("Constant", "Convert")
