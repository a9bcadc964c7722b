"""Keeps integer weights right when a model runs in several streams.

OpenVINO's CPU plugin leaves the usual form of such weights (integers, converted to float and scaled) for the layer's
kernel to unpack. Where the kernel cannot, each stream scales one shared buffer in place, and the layer gets wrong
weights. Integers that are first converted to 32 bits are not in that form, so they are unpacked once, while compiling.
The file holds the same integers as before.
"""

from __future__ import annotations

import openvino as ov
from openvino import opset13 as ops

from ovdeploy.graph.nodes import constant_nodes
from ovdeploy.graph.operators import CONVOLUTIONS, LOW_BIT_TYPES

_LAYERS = CONVOLUTIONS | {"MatMul"}
# The kernel of a linear layer unpacks no matrix with fewer inputs, or with one output.
_LEAST_INPUTS = 4
# On a CPU with AMX it also leaves out a matrix within one tile of this side...
_TILE = 32
# ...and one up to this side whose inputs fill no whole tiles.
_SMALL_SIDE = 512


def make_safe_for_streams(model: ov.Model) -> None:
    """Change `model` in place, so that its integer weights stay correct when the CPU runs it in several parallel
    streams.

    Weights that the streams would all unpack into one shared buffer get a conversion to 32 bits, which makes OpenVINO
    unpack them once, while compiling.
    """
    for conversion in _racing_conversions(model):
        widened = ops.convert(conversion.input_value(0), ov.Type.i32)
        conversion.input(0).replace_source_output(widened.output(0))


def safe_for_streams(model: ov.Model) -> ov.Model:
    """Return a model whose integer weights stay correct when the CPU runs it in several parallel streams.

    That is `model` itself if it needs no change, and otherwise a copy that `make_safe_for_streams` has changed.
    """
    if not _racing_conversions(model):
        return model
    copy = model.clone()
    make_safe_for_streams(copy)
    return copy


def _racing_conversions(model: ov.Model) -> list[ov.Node]:
    """Return the Convert nodes of the integer weights that parallel CPU streams would corrupt.

    Those are weights that are converted to float for a float layer whose kernel cannot unpack integers itself.
    """
    conversions = [node for node in model.get_ordered_ops() if _is_narrow_to_float(node)]
    if not conversions:
        return []
    constant = constant_nodes(model)
    rounded = _rounded_nodes(model)
    racing = []
    for node in conversions:
        if node.get_name() not in constant:
            continue
        uses = [use for use in _uses(node, constant) if use.get_node().get_type_name() in _LAYERS]
        operands = [port.get_node() for use in uses for port in use.get_node().input_values()]
        # An INT8 kernel needs its weights in the usual form.
        is_int8 = any(operand.get_name() in rounded for operand in operands)
        if not is_int8 and not all(map(_is_unpacked_by_kernel, uses)):
            racing.append(node)
    return racing


def _is_narrow_to_float(node: ov.Node) -> bool:
    if node.get_type_name() != "Convert":
        return False
    return node.get_input_element_type(0).get_type_name() in LOW_BIT_TYPES and node.get_element_type().is_real()


def _rounded_nodes(model: ov.Model) -> set[str]:
    """Return the names of the quantizers, and of the nodes between them and the next layer."""
    rounded: set[str] = set()
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        follows_quantizer = any(port.get_node().get_name() in rounded for port in node.input_values())
        if kind == "FakeQuantize" or (follows_quantizer and kind not in _LAYERS and kind != "ShapeOf"):
            rounded.add(node.get_name())
    return rounded


def _uses(node: ov.Node, constant: set[str]) -> list[ov.Input]:
    """Return the input ports through which the constant `node` reaches nodes that depend on the model's inputs.

    It follows the value through the nodes named in `constant`, which depend on constants only.
    """
    uses = []
    for target in node.output(0).get_target_inputs():
        consumer = target.get_node()
        uses += _uses(consumer, constant) if consumer.get_name() in constant else [target]
    return uses


def _is_unpacked_by_kernel(weights: ov.Input) -> bool:
    """Return whether the layer that reads these integer weights has a kernel that unpacks them itself."""
    layer = weights.get_node()
    shape = weights.get_partial_shape()
    if layer.get_type_name() != "MatMul" or weights.get_index() != 1 or shape.is_dynamic or len(shape) != 2:
        return False
    rank = layer.get_input_partial_shape(0).rank
    if rank.is_dynamic or rank.get_length() < 2:
        return False
    inputs, outputs = shape.to_shape()
    if layer.get_attributes()["transpose_b"]:
        inputs, outputs = outputs, inputs
    if inputs < _LEAST_INPUTS or outputs == 1:
        return False
    longest = max(inputs, outputs)
    return bool(longest > _SMALL_SIDE or (longest > _TILE and inputs % _TILE == 0))
