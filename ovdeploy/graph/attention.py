"""Finds attention, whether it is one fused operator or written out as two products around a softmax."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.nodes import constant_nodes, consumers, producers, stored_constant
from ovdeploy.graph.operators import ATTENTION, ELEMENT_WISE
from ovdeploy.graph.residuals import Residual

# These may lie between the product of queries and keys and its softmax, to scale, mask or bias the scores.
_ON_SCORES = ELEMENT_WISE | {"Negative", "Reshape", "Softmax", "SoftPlus", "SquaredDifference"}
# The product with the values comes at most so many nodes after the softmax.
_STEPS_TO_VALUES = 4


@dataclass(frozen=True)
class Attention:
    """One attention of a graph. Where it is one fused operator, all three nodes are that operator.

    Attributes:
        node: The softmax.
        scoring: The product of queries and keys, or None where more than arithmetic lies between it and the softmax.
        mixing: The product of the softmax and the values, whose output is the attention's result.
    """

    node: ov.Node
    scoring: ov.Node | None
    mixing: ov.Node


def find_attention(model: ov.Model) -> list[Attention]:
    """Return the model's attention operations, in the order in which they run.

    Each is one fused operator, or a softmax whose output is multiplied with another activation a few nodes later.
    """
    constant = constant_nodes(model)
    found = []
    for node in model.get_ordered_ops():
        if node.get_type_name() == ATTENTION:
            found.append(Attention(node, scoring=node, mixing=node))
        elif node.get_type_name() == "Softmax":
            mixing = _mixing_product(node, constant)
            if mixing is not None:
                found.append(Attention(node, scoring=scoring_product(node), mixing=mixing))
    return found


def has_attention(model: ov.Model) -> bool:
    """Return whether the model has attention anywhere, fused or written out."""
    return bool(find_attention(model))


def attention_in(residual: Residual) -> ov.Node | None:
    """Return the fused attention or the attention's softmax in a residual block, if the block has exactly one."""
    found = [node for node in residual.branch if node.get_type_name() in (ATTENTION, "Softmax")]
    return found[0] if len(found) == 1 and scoring_product(found[0]) else None


def scoring_product(attention: ov.Node) -> ov.Node | None:
    """Return the operator that multiplies the queries and keys of a softmax or a fused attention, or None."""
    node = attention
    while node.get_type_name() not in (ATTENTION, "MatMul"):
        if node.get_type_name() not in _ON_SCORES:
            return None
        sources = producers(node)
        node = next((source for source in sources if not stored_constant(source)), sources[0])
    return None if stored_constant(node.input_value(1).get_node()) else node


def _mixing_product(softmax: ov.Node, constant: set[str]) -> ov.Node | None:
    """Return the MatMul that multiplies a softmax's output by attention's values, or None if none follows soon.

    A MatMul that reads one of the nodes named in `constant` is a linear layer, and does not count.
    """
    following = [softmax]
    for _ in range(_STEPS_TO_VALUES):
        following = [after for before in following for after in consumers(before)]
        for node in following:
            if node.get_type_name() == "MatMul" and constant.isdisjoint(one.get_name() for one in producers(node)):
                return node
    return None
