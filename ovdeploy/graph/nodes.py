"""Follows the connections between a graph's nodes, and reads its constants."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import openvino as ov
from openvino.passes import ConstantFolding, Manager

from ovdeploy.signature import Array


def constant_nodes(model: ov.Model) -> set[str]:
    """The unique names of the nodes whose value does not depend on an input."""
    constant: set[str] = set()
    for node in model.get_ordered_ops():
        if node.get_type_name() not in ("Parameter", "ReadValue") and all(
            source.get_node().get_name() in constant for source in node.input_values()
        ):
            constant.add(node.get_name())
    return constant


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


def origin(node: ov.Node) -> ov.Node:
    """The constant or input at the start of a node's first operands."""
    while node.get_input_size() and node.get_type_name() != "Constant":
        node = node.input_value(0).get_node()
    return node


def last_operator(model: ov.Model, output: int = 0) -> str:
    node = model.get_results()[output].input_value(0).get_node()
    while node.get_type_name() in ("Reshape", "Squeeze", "Unsqueeze", "Convert"):
        node = node.input_value(0).get_node()
    return str(node.get_type_name())


def ends_in_probabilities(model: ov.Model, output: int = 0) -> bool:
    return last_operator(model, output) in ("Softmax", "Sigmoid")


def reroute(readers: Iterable[ov.Input], source: ov.Output) -> None:
    for reader in readers:
        reader.replace_source_output(source)
