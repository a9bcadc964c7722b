"""Estimates the time of one call from a graph alone, so that a choice between graphs never rests on a timing.

The graph is divided into kernels, roughly as a compiler would fuse it. Each costs its launch, its multiply-adds, the
weights that it reads, the activations that it moves, and new shapes for its nodes if the length is free. Costs are in
microseconds of one recent x86 core, and only their ratios mean anything. `benchmarks/cost_model.py`
compares them with real timings.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.multiply_adds import least_multiply_adds, other_operand_ports
from ovdeploy.graph.nodes import consumers, origin, quantizer_or_origin
from ovdeploy.graph.operators import (
    ATTENTION,
    CONVOLUTIONS,
    ELEMENT_WISE,
    LOW_BIT_TYPES,
    PRODUCTS,
    REARRANGING,
    VIEWS,
)
from ovdeploy.graph.shapes import least_shape, least_size

# These run inside the kernel that made their input.
_FUSED = ELEMENT_WISE | {"BatchNormInference", "Select"}
# These take an exponential of each value or several passes over them, or move the values one by one.
_SLOW_OPERATORS = frozenset(
    {"Elu", "Erf", "Exp", "Gelu", "GroupNormalization", "Mish", "MVN", "Sigmoid", "Swish", "Tanh"}
    | {"Slice", "StridedSlice", "Transpose"}
)

# The microseconds of a call that does nothing.
_CALL = 20.0
# The microseconds of starting one kernel.
_LAUNCH = 1.0
# Where each call may have another length, every node works out its shape again, and looks up its kernel.
_RESHAPING = 10.0
# A convolution then takes this much more, and its input and output can no longer stay in its own layout.
_RESHAPING_CONVOLUTION = 30.0
# A fused attention runs as so many more nodes, and so does a linear layer that is yet to become a convolution.
_HIDDEN_NODES = 5
# What one microsecond does.
_FLOAT_MULTIPLY_ADDS = 47_000
_DEPTHWISE_MULTIPLY_ADDS = 15_000
_WEIGHT_BYTES = 14_000
_ACTIVATION_BYTES = 60_000
_SLOW_VALUES = 2_000
_SOFTMAX_VALUES = 1_000
# The sums of an INT8 layer, which are converted to floats and scaled.
_SCALED_SUMS = 2_500
# How many times as fast as FP32 the multiply-adds of 16-bit floats are.
_16_BIT_GAIN = 1.8
# A float layer that unpacks integer weights as it goes takes this much longer to multiply.
_UNPACKING = 1.1
# Unpacking each weight once takes it as long as reading so many more bytes.
_UNPACKING_BYTES = 2
# A product of two activations takes this much longer to multiply, since neither was laid out for it beforehand.
_UNPREPARED = 1.5
# A device with a smaller gain has no INT8 dot product. Only its layers with weights gain from INT8.
DOT_PRODUCT_GAIN = 3.0
# A device that has one is quicker at all arithmetic, but its memory is not. So weights count so many times as much.
_MEMORY_LAG = 3.0
# A layer counts as slower in INT8 only by this factor, and by this share of the whole call, since estimates are rough.
_SLOWER_FACTOR = 1.5
_SLOWER_SHARE = 0.01
# Kernels work on so many output channels at once.
_OUTPUT_BLOCK = 8
# INT8 kernels work on so many input channels at once.
_INT8_INPUT_BLOCK = 4


@dataclass(frozen=True)
class GraphCost:
    """The estimated time of one call of a graph.

    Attributes:
        kernels: The microseconds of each kernel, under the friendly name of its first node, such as a layer.
    """

    kernels: Mapping[str, float]

    @property
    def total(self) -> float:
        """The estimated microseconds of the whole call."""
        return _CALL + math.fsum(self.kernels.values())


def estimate_cost(
    model: ov.Model,
    *,
    int8_gain: float,
    is_16_bit: bool = False,
    as_if_quantized: bool = False,
    shapes_vary: bool = False,
) -> GraphCost:
    """Estimate the time of each kernel, and so of each layer. A free axis counts as 1, so fix the shapes first.

    Args:
        model: The graph, float or quantized.
        int8_gain: How many times as fast as FP32 the device's INT8 multiply-adds are.
        is_16_bit: Whether the device runs float layers in 16 bits.
        as_if_quantized: Whether every layer with weights counts as INT8, for a graph that is yet to be quantized.
        shapes_vary: Whether the graph runs with a free length or size, which was fixed only for this estimate.
    """
    estimator = _Estimator(model, int8_gain, is_16_bit=is_16_bit, as_if_quantized=as_if_quantized)
    costs: dict[str, float] = {}
    for kernel in estimator.kernels():
        name = kernel[0].get_friendly_name()
        cost = estimator.reshaping_cost(kernel) if shapes_vary else 0.0
        if any(node.get_type_name() not in VIEWS for node in kernel):
            cost += estimator.cost(kernel)
        if cost:
            costs[name] = costs.get(name, 0.0) + cost
    return GraphCost(costs)


def layers_slower_in_int8(model: ov.Model, *, int8_gain: float) -> set[str]:
    """Return the names of a float graph's layers that would take clearly longer in INT8, with their conversions.

    Such layers do little arithmetic for each value that they read or write. Fix the graph's shapes first.
    """
    estimator = _Estimator(model, int8_gain, is_16_bit=False, as_if_quantized=False)
    least_loss = max(_CALL, _SLOWER_SHARE * estimate_cost(model, int8_gain=int8_gain).total)
    layers = {layer.get_name() for layer in weighted_layers(model)}
    slower = set()
    for kernel in estimator.kernels():
        if kernel[0].get_name() in layers:
            in_float = estimator.cost(kernel)
            in_int8 = estimator.cost_if_quantized(kernel)
            if in_int8 > max(_SLOWER_FACTOR * in_float, in_float + least_loss):
                slower.add(kernel[0].get_friendly_name())
    return slower


def _padding(channels: int, block: int) -> float:
    """Return the factor by which the work grows when `channels` is rounded up to a multiple of `block`."""
    return math.ceil(channels / block) * block / channels if channels else 1.0


class _Estimator:
    """Divides one graph into kernels, and estimates the time of each."""

    def __init__(self, model: ov.Model, int8_gain: float, *, is_16_bit: bool, as_if_quantized: bool) -> None:
        self._as_if_quantized = as_if_quantized
        self._int8_gain = int8_gain
        self._weight_bytes = _WEIGHT_BYTES / (_MEMORY_LAG if int8_gain >= DOT_PRODUCT_GAIN else 1)
        self._float_gain = _16_BIT_GAIN if is_16_bit else 1.0
        self._float_bytes = 2 if is_16_bit else 4
        # The nodes that depend on the inputs' values. The others are weights, or work out shapes.
        self._running: dict[str, ov.Node] = {}
        # Those whose outputs a device holds as 8-bit integers.
        self._quantized: set[str] = set()
        for node in model.get_ordered_ops():
            kind = node.get_type_name()
            if kind in ("Parameter", "ReadValue") or (kind != "ShapeOf" and self._activations(node)):
                self._running[node.get_name()] = node
                if self._gives_integers(node):
                    self._quantized.add(node.get_name())

    def kernels(self) -> list[list[ov.Node]]:
        """Return the nodes that run on each call, grouped into kernels as a compiler would fuse them.

        A kernel is one node and the element-wise nodes that only it feeds.
        """
        kernels: list[list[ov.Node]] = []
        ending_in: dict[str, list[ov.Node]] = {}
        for name, node in self._running.items():
            if node.get_type_name() in ("Parameter", "Result"):
                continue
            kernel = self._kernel_to_join(node, ending_in)
            if kernel is None:
                kernel = []
                kernels.append(kernel)
            kernel.append(node)
            ending_in[name] = kernel
        return kernels

    def cost(self, kernel: Sequence[ov.Node]) -> float:
        """Return the microseconds of one kernel."""
        cost = _LAUNCH + self._moved_bytes(kernel) / _ACTIVATION_BYTES
        for node in kernel:
            if node.get_type_name() in PRODUCTS:
                cost += self._product_cost(node, is_int8=self._multiplies_integers(node))
            elif node.get_type_name() == "Softmax":
                cost += least_size(node.output(0)) / _SOFTMAX_VALUES
            elif node.get_type_name() in _SLOW_OPERATORS:
                cost += least_size(node.output(0)) / _SLOW_VALUES
        return cost

    def reshaping_cost(self, kernel: Sequence[ov.Node]) -> float:
        """Return the microseconds that a kernel's nodes take to prepare for inputs of another shape than the last."""
        kind = kernel[0].get_type_name()
        # Without an INT8 dot product, linear layers are quantized as convolutions.
        becomes_convolution = (
            self._as_if_quantized
            and self._int8_gain < DOT_PRODUCT_GAIN
            and kind == "MatMul"
            and self._multiplies_integers(kernel[0])
        )
        nodes = len(kernel) + (_HIDDEN_NODES if kind == ATTENTION or becomes_convolution else 0)
        return _RESHAPING * nodes + (_RESHAPING_CONVOLUTION if kind in CONVOLUTIONS or becomes_convolution else 0.0)

    def cost_if_quantized(self, kernel: Sequence[ov.Node]) -> float:
        """Return the microseconds that the kernel of a float layer would take in INT8, among other INT8 layers."""
        layer = kernel[0]
        cost = self.cost(kernel) + self._product_cost(layer, is_int8=True) - self._product_cost(layer, is_int8=False)
        cost -= self._moved_bytes(kernel) * (1 - 1 / self._float_bytes) / _ACTIVATION_BYTES
        # In float it would have to quantize its outputs for the next layer, which takes as long as scaling its sums.
        cost -= least_size(layer.output(0)) / _SCALED_SUMS
        # A quantizer runs inside the kernel that makes its input, if there is one.
        source = layer.input_value(0)
        if source.get_node().get_type_name() in REARRANGING | {"Parameter"}:
            cost += _LAUNCH + least_size(source) * (self._float_bytes + 1) / _ACTIVATION_BYTES
        return cost

    def _kernel_to_join(self, node: ov.Node, ending_in: Mapping[str, list[ov.Node]]) -> list[ov.Node] | None:
        """Return the earlier kernel that `node` would be fused into, or None if it starts a kernel of its own.

        Only element-wise nodes are fused. `ending_in` gives the kernel of each node so far, by the node's name.
        """
        if node.get_type_name() not in _FUSED:
            return None
        for source in self._activations(node):
            maker = source.get_node()
            kernel = ending_in.get(maker.get_name())
            if (
                kernel is None
                or kernel[0].get_type_name() in REARRANGING
                or least_size(source) != least_size(node.output(0))
            ):
                continue
            # Two readers may be one function that is spelled out, as x * sigmoid(x) is.
            if all(self._meets(reader, node) for reader in consumers(maker)):
                return kernel
        return None

    @staticmethod
    def _meets(reader: ov.Node, node: ov.Node) -> bool:
        """Return whether two readers of one tensor can share a kernel, as the two parts of x * sigmoid(x) do.

        They can if they are the same node, or if `reader` is element-wise and one of the two feeds only the other.
        """

        def only_feeds(first: ov.Node, second: ov.Node) -> bool:
            return [after.get_name() for after in consumers(first)] == [second.get_name()]

        if reader.get_name() == node.get_name():
            return True
        return reader.get_type_name() in _FUSED and (only_feeds(reader, node) or only_feeds(node, reader))

    def _moved_bytes(self, kernel: Sequence[ov.Node]) -> float:
        """Return the bytes of activations that a kernel reads and writes."""
        written = sum(self._bytes(output) for output in kernel[-1].outputs())
        # Such a kernel reads only what it writes, as when it looks rows up in a table.
        if kernel[0].get_type_name() in REARRANGING - {"MaxPool"}:
            return 2 * written
        inside = {node.get_name() for node in kernel}
        sources = (source for node in kernel for source in self._activations(node))
        return written + sum(self._bytes(source) for source in sources if source.get_node().get_name() not in inside)

    def _multiplies_integers(self, node: ov.Node) -> bool:
        """Return whether the device holds all the operands of a MatMul, convolution or the like as integers."""
        operands = [node.input_value(index) for index in (0, *other_operand_ports(node))]
        has_weights = any(operand.get_node().get_name() not in self._running for operand in operands)
        return all(map(self._is_in_integers, operands)) or (self._as_if_quantized and has_weights)

    def _product_cost(self, node: ov.Node, *, is_int8: bool) -> float:
        """Return the estimated microseconds that a MatMul, convolution or the like takes to read its weights and
        multiply.
        """
        operands = [node.input_value(index) for index in (0, *other_operand_ports(node))]
        weights = [operand for operand in operands if operand.get_node().get_name() not in self._running]
        widths = [self._weight_width(node, weight, is_int8=is_int8) for weight in weights]
        stored = sum(least_size(weight) * width for weight, width in zip(weights, widths, strict=True))
        reading = stored / self._weight_bytes
        arithmetic = self._arithmetic_cost(node, is_int8=is_int8)
        if not weights:
            gains_nothing = is_int8 and self._int8_gain < DOT_PRODUCT_GAIN
            arithmetic = _UNPREPARED * self._arithmetic_cost(node, is_int8=is_int8 and not gains_nothing)
        if node.get_type_name() == ATTENTION:
            scores = math.prod(least_shape(node.input_value(0))[:-1]) * least_shape(node.input_value(1))[-2]
            arithmetic += scores / _SOFTMAX_VALUES
        if is_int8:
            return reading + arithmetic + least_size(node.output(0)) / _SCALED_SUMS
        is_packed = any(width < self._float_bytes for width in widths)
        if not is_packed:
            return reading + arithmetic
        unpacking = sum(map(least_size, weights)) * _UNPACKING_BYTES / _WEIGHT_BYTES
        return reading + unpacking + arithmetic * _UNPACKING

    def _arithmetic_cost(self, node: ov.Node, *, is_int8: bool) -> float:
        """Return the estimated microseconds of a layer's multiply-adds alone, without the time to read its weights."""
        count: float = least_multiply_adds(node)
        filters = least_shape(node.input_value(1))
        # A depthwise kernel widens its values first, so narrower ones only save it bytes.
        if node.get_type_name() == "GroupConvolution" and filters[1:3] == [1, 1]:
            return count / _DEPTHWISE_MULTIPLY_ADDS
        if node.get_type_name() == "Convolution":
            count *= _padding(filters[0], _OUTPUT_BLOCK)
            count *= _padding(filters[1], _INT8_INPUT_BLOCK) if is_int8 else 1
        return count / (_FLOAT_MULTIPLY_ADDS * (self._int8_gain if is_int8 else self._float_gain))

    def _weight_width(self, node: ov.Node, weight: ov.Output, *, is_int8: bool) -> float:
        """Return how many bytes each value of the layer's `weight` tensor takes in memory when the model runs.

        It is 1 in an INT8 layer. Of the float layers, only linear ones keep compressed weights compressed.
        """
        if is_int8:
            return 1
        if node.get_type_name() != "MatMul":
            return self._float_bytes
        return float(min(origin(weight.get_node()).get_output_element_type(0).bitwidth / 8, self._float_bytes))

    def _is_in_integers(self, operand: ov.Output) -> bool:
        """Return whether the device holds an operand, weights or activations, as low-bit integers."""
        node = operand.get_node()
        if node.get_name() in self._running:
            return node.get_name() in self._quantized
        node = quantizer_or_origin(node)
        return node.get_type_name() == "FakeQuantize" or node.get_element_type().get_type_name() in LOW_BIT_TYPES

    def _gives_integers(self, node: ov.Node) -> bool:
        """Return whether the device holds a node's outputs as 8-bit integers."""
        kind = node.get_type_name()
        sources = self._activations(node)
        if kind == "FakeQuantize":
            return self._int8_gain > 1
        # A conversion, zero point or scale after a quantizer moves on into the layer that reads it.
        passes_them_on = kind in REARRANGING or (kind in ("Convert", "Subtract", "Multiply") and len(sources) == 1)
        return passes_them_on and all(source.get_node().get_name() in self._quantized for source in sources)

    def _activations(self, node: ov.Node) -> list[ov.Output]:
        """Return the inputs of a node that depend on the values of the model's inputs."""
        return [source for source in node.input_values() if source.get_node().get_name() in self._running]

    def _bytes(self, tensor: ov.Output) -> int:
        return least_size(tensor) * (1 if tensor.get_node().get_name() in self._quantized else self._float_bytes)
