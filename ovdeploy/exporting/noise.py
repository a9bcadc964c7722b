"""Fixes the random numbers that a model draws, so that the check can compare two runtimes.

Each draw is replaced by a table of numbers that repeats. The model that is saved still draws its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import openvino as ov
from onnx import helper, numpy_helper
from openvino import opset13 as ops

from ovdeploy.signature import Array

NOISE_NOTE = "The model draws random numbers, so its outputs differ from run to run. They are fixed for the check"
# A prime, so that no two rows of a tensor get the same numbers.
_PERIOD = 4099
_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")


@dataclass(frozen=True)
class Draw:
    """A tensor of random numbers in an ONNX graph: normal ones, or uniform ones from 0 to 1, scaled and shifted."""

    tensor: str
    is_normal: bool
    scale: float
    shift: float

    @property
    def table(self) -> Array:
        """Return the numbers that stand in for the draw."""
        return _table(is_normal=self.is_normal) * np.float32(self.scale) + np.float32(self.shift)


@functools.cache
def _table(*, is_normal: bool) -> Array:
    rng = np.random.default_rng(0)
    return (rng.standard_normal(_PERIOD) if is_normal else rng.uniform(0, 1, _PERIOD)).astype(np.float32)


def fixed_numbers(shape: Sequence[int], *, is_normal: bool) -> Array:
    """Return what stands in for a draw of this shape, from the standard normal or the uniform distribution."""
    return np.resize(_table(is_normal=is_normal), math.prod(shape)).reshape(shape)


def draws_in(model: onnx.ModelProto) -> tuple[Draw, ...]:
    """Return the normal and the uniform draws of an ONNX graph, except those inside its loops and branches."""
    draws = []
    for node in model.graph.node:
        if node.op_type in (*_NORMAL, *_UNIFORM):
            given = {attribute.name: attribute.f for attribute in node.attribute}
            is_normal = node.op_type in _NORMAL
            shift = given.get("mean" if is_normal else "low", 0.0)
            scale = given.get("scale", 1.0) if is_normal else given.get("high", 1.0) - shift
            draws.append(Draw(node.output[0], is_normal, scale, shift))
    return tuple(draws)


def fix_noise_in_onnx(model: onnx.ModelProto) -> None:
    """Replace each draw of an ONNX graph by fixed numbers, in place. The draw stays, and gives only its shape."""
    draws = {draw.tensor: draw for draw in draws_in(model)}
    for place, node in reversed(list(enumerate(model.graph.node))):
        if node.output and node.output[0] in draws:
            draw = draws[node.output[0]]
            node.output[0] = f"{draw.tensor}/drawn"
            for new in reversed(_fixed_onnx_nodes(draw, node.output[0])):
                model.graph.node.insert(place + 1, new)


def _fixed_onnx_nodes(draw: Draw, drawn: str) -> list[onnx.NodeProto]:
    """Return the nodes that compute the draw's tensor from its table, in the shape and type of the tensor `drawn`."""
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{drawn}/{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def constant(value: Array) -> str:
        return add("Constant", value=numpy_helper.from_array(value))

    # Without Range and Mod, which the older operator sets lack.
    count = add("Reshape", add("Size", drawn), constant(np.array([1])))
    places = add("NonZero", add("ConstantOfShape", count, value=numpy_helper.from_array(np.ones(1, np.float32))))
    period = constant(np.array(_PERIOD))
    places = add("Sub", places, add("Mul", add("Div", places, period), period))
    add("Reshape", add("Gather", constant(draw.table), places), add("Shape", drawn))
    nodes[-1].output[0] = draw.tensor
    return nodes


def fix_noise_in_graph(graph: ov.Model, draws: Sequence[Draw]) -> ov.Model:
    """Replace the `draws` of an OpenVINO graph, and its other uniform ones, by fixed numbers. Return the same graph."""
    tables = {draw.tensor: draw.table for draw in draws}
    nodes = graph.get_ordered_ops()
    if not any(node.get_type_name() == "RandomUniform" for node in nodes):
        return graph
    for node in nodes:
        for port in node.outputs():
            table = next((tables[name] for name in port.names if name in tables), None)
            if table is not None:
                _replace(port, table)
            elif node.get_type_name() == "RandomUniform" and port.element_type.is_real():
                _replace(port, _table(is_normal=False), (node.input_value(1), node.input_value(2)))
    graph.validate_nodes_and_infer_types()
    return graph


def _replace(port: ov.Output, table: Array, ends: tuple[ov.Output, ov.Output] | None = None) -> None:
    """Give the readers of `port` the table's numbers in its shape, spread between the `ends` if there are any."""
    readers = port.get_target_inputs()
    shape = ops.shape_of(port)
    places = ops.range(np.int64(0), ops.reduce_prod(shape, np.int64(0)), np.int64(1), "i64")
    picked = ops.gather(table, ops.floor_mod(places, np.int64(_PERIOD)), np.int64(0))
    fixed = ops.convert(ops.reshape(picked, shape, special_zero=False), port.element_type)
    if ends:
        low, high = ends
        fixed = ops.add(ops.multiply(fixed, ops.subtract(high, low)), low)
    for reader in readers:
        reader.replace_source_output(fixed.output(0))
