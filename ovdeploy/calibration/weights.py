"""Reads and replaces the weights and biases of a graph's layers, in one layout for convolutions and linear layers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.layers import bias_input
from ovdeploy.graph.nodes import constant_values, consumers, stored_constant
from ovdeploy.signature import Array


@dataclass(frozen=True)
class Weights:
    """The float weights of a convolution or a linear layer whose input channels can be scaled apart.

    Attributes:
        layer: The layer's name.
        values: The weights by group, filter, input channel and place in the kernel.
        axis: The channel axis of the layer's input and output.
        rank: The number of axes of the layer's input and output.
        absorbs_offsets: Whether the bias can take back a constant that is added to an input channel. It cannot where
            the layer pads, since the padding would not get the constant.
        kernel: The size of a convolution's kernel. It is empty for a linear layer.
    """

    layer: str
    values: Array
    axis: int
    rank: int
    absorbs_offsets: bool
    kernel: tuple[int, ...] = ()

    @classmethod
    def of(cls, layer: ov.Node) -> Weights | None:
        """Return the weights of a layer in a graph that NNCF has quantized.

        The result is None for other kinds of layer, and for weights that are shared or not quantized.
        """
        kind = layer.get_type_name()
        attributes = layer.get_attributes()
        shape = layer.get_input_partial_shape(0)
        quantizer = layer.input_value(1).get_node()
        if quantizer.get_type_name() != "FakeQuantize" or shape.rank.is_dynamic:
            return None
        source = quantizer.input_value(0).get_node()
        stored = stored_constant(source)
        if stored is None or any(len(consumers(node)) > 1 for node in (quantizer, source, stored)):
            return None
        values = stored.data if stored.get_element_type() == ov.Type.f32 else constant_values(stored)
        has_bias = bias_input(layer) is not None
        if kind == "MatMul" and values.ndim == 2 and not attributes["transpose_a"]:
            values = (values if attributes["transpose_b"] else values.T)[None, :, :, None]
            return cls(
                layer.get_friendly_name(), values, axis=len(shape) - 1, rank=len(shape), absorbs_offsets=has_bias
            )
        if kind not in ("Convolution", "GroupConvolution"):
            return None
        values = values[None] if kind == "Convolution" else values
        kernel = values.shape[3:]
        values = values.reshape(*values.shape[:3], -1)
        is_padded = any(attributes["pads_begin"] + attributes["pads_end"]) or (
            attributes["auto_pad"].startswith("same") and values.shape[3] > 1
        )
        return cls(
            layer.get_friendly_name(),
            values,
            axis=1,
            rank=len(shape),
            absorbs_offsets=has_bias and not is_padded,
            kernel=kernel,
        )

    @property
    def is_depthwise(self) -> bool:
        """Whether each filter reads one channel of its own."""
        return len(self.values) > 1 and self.values.shape[1:3] == (1, 1)

    def largest_integer(self, half_range: bool) -> int:
        """Return the largest integer that a weight may round to: 64 with `half_range`, and otherwise 127.

        A depthwise kernel adds in 32 bits on every CPU, so it always gets 127.
        """
        return 64 if half_range and not self.is_depthwise else 127

    def by_input(self, numbers: Array) -> Array:
        """Reshape one number for each input channel so that it broadcasts against `values`."""
        return numbers.astype(np.float32).reshape(len(self.values), 1, -1, 1)


def steps_of(values: Array, largest: int) -> Array:
    """Return each filter's quantization step: the one at which its largest weight becomes the integer `largest`."""
    reach = np.maximum(values.max((2, 3), keepdims=True), -values.min((2, 3), keepdims=True))
    # A filter of zeros still needs a step, and the kernel divides its bias by it.
    return np.asarray(np.maximum(reach, max(float(reach.max()), 1e-12) * 1e-6) / np.float32(largest))


def set_weights(layer: ov.Node, rounded: Array, steps: Array) -> None:
    """Replace a layer's weights by `rounded`, behind a new quantizer that has one of `steps` for each filter.

    `rounded` is in the layout of `Weights.values`, and each weight is a multiple of its filter's step.
    """
    shape = list(layer.get_input_shape(1))
    name = layer.input_value(1).get_node().get_friendly_name()
    if layer.get_type_name() == "MatMul" and not layer.get_attributes()["transpose_b"]:
        values = np.ascontiguousarray(rounded[0, :, :, 0].T)
        reach = 127 * steps.reshape(1, -1)
    else:
        leading = 2 if layer.get_type_name() == "GroupConvolution" else 1
        values = rounded.reshape(shape)
        reach = 127 * steps.reshape(shape[:leading] + [1] * (len(shape) - leading))
    quantizer = opset13.fake_quantize(*map(opset13.constant, (values, -reach, reach, -reach, reach)), 255)
    quantizer.set_friendly_name(name)
    layer.input(1).replace_source_output(quantizer.output(0))


def along(numbers: Array, axis: int, rank: int) -> Array:
    """Reshape a vector so that it lies along `axis` of a tensor with `rank` axes."""
    return numbers.astype(np.float32).reshape([-1 if place == axis else 1 for place in range(rank)])


def add_to_bias(layer: ov.Node, weights: Weights, amounts: Array) -> None:
    """Add one amount for each filter to the layer's bias. A layer without a bias is left as it is."""
    if (bias := bias_input(layer)) is not None:
        old = constant_values(bias.get_source_output().get_node())
        bias.replace_source_output(opset13.constant(old + along(amounts, weights.axis, weights.rank)).output(0))
