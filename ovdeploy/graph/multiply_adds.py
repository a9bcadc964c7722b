"""Counts the multiply-adds of a graph's products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import openvino as ov

from ovdeploy.graph.operators import (
    ATTENTION,
    PRODUCTS,
    RECURRENT_WEIGHTS,
)
from ovdeploy.graph.shapes import least_shape, with_input_shapes


def multiply_adds_by_node(model: ov.Model, input_shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the multiply-adds of each convolution, MatMul, attention and recurrent node, by its friendly name.

    They are counted for inputs of these shapes. A node whose size is known only when the model runs counts as 0.
    """
    sized = with_input_shapes(model, input_shapes)
    products = (node for node in sized.get_ops() if node.get_type_name() in PRODUCTS)
    return {node.get_friendly_name(): multiply_adds(node) or 0 for node in products}


def multiply_adds(node: ov.Node) -> int | None:
    """Return the multiply-adds of a node that is one of `PRODUCTS`, or None if a size is not known before it runs."""
    ports = [node.output(0), *(node.input_value(index) for index in (0, *other_operand_ports(node)))]
    if any(port.get_partial_shape().is_dynamic for port in ports):
        return None
    return least_multiply_adds(node)


def least_multiply_adds(node: ov.Node) -> int:
    """Return the multiply-adds of a node that is one of `PRODUCTS`, counting each axis of unknown size as 1."""
    kind = node.get_type_name()
    result = least_shape(node.output(0))
    first = least_shape(node.input_value(0))
    second, *others = (least_shape(node.input_value(index)) for index in other_operand_ports(node))
    if kind == "MatMul":
        is_transposed = node.get_attributes()["transpose_a"] and len(first) > 1
        return math.prod(result) * first[-2 if is_transposed else -1]
    if kind == ATTENTION:
        return (math.prod(first) + math.prod(result)) * second[-2]
    if kind in RECURRENT_WEIGHTS:
        return first[0] * first[1] * (math.prod(second) + math.prod(others[0]))
    # Each weight is used once at each position: of the output, or of the input where it is transposed.
    positions = first if kind.endswith("BackpropData") else result
    return positions[0] * math.prod(positions[2:]) * math.prod(second)


def other_operand_ports(product: ov.Node) -> tuple[int, ...]:
    """Return the indices of the inputs that a MatMul, convolution or the like multiplies its first input by.

    Those inputs hold its weights, or for attention the keys and values.
    """
    kind = product.get_type_name()
    return RECURRENT_WEIGHTS.get(kind, (1, 2) if kind == ATTENTION else (1,))
