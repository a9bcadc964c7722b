"""Follows the connections between a graph's nodes, and reads its constants."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import openvino as ov
from openvino.passes import ConstantFolding, Manager
from openvino.utils.node_factory import NodeFactory

from ovdeploy.graph.operators import VIEWS
from ovdeploy.signature import Array


def operator_kinds(nodes: Iterable[ov.Node]) -> set[str]:
    """Return the type names that occur among the nodes."""
    return {node.get_type_name() for node in nodes}


def constant_nodes(model: ov.Model) -> set[str]:
    """Return the unique names of the nodes whose value does not depend on an input."""
    constant: set[str] = set()
    for node in model.get_ordered_ops():
        if node.get_type_name() in ("Parameter", "ReadValue"):
            continue
        if all(source.get_node().get_name() in constant for source in node.input_values()):
            constant.add(node.get_name())
    return constant


def computing_nodes(model: ov.Model) -> list[ov.Node]:
    """Return the nodes that compute on every call, in their order: all but the constants, inputs and outputs."""
    constant = constant_nodes(model)
    return [
        node
        for node in model.get_ordered_ops()
        if node.get_name() not in constant and node.get_type_name() not in ("Parameter", "Result")
    ]


def value_nodes(model: ov.Model) -> set[str]:
    """Return the unique names of the nodes that depend on the inputs' values, and not only on their shapes."""
    found: set[str] = set()
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        reads_values = kind != "ShapeOf" and any(source.get_name() in found for source in producers(node))
        if reads_values or kind in ("Parameter", "ReadValue"):
            found.add(node.get_name())
    return found


def producers(node: ov.Node) -> list[ov.Node]:
    """Return the node behind each of a node's inputs."""
    return [source.get_node() for source in node.input_values()]


def consumers(node: ov.Node) -> list[ov.Node]:
    """Return the nodes that use a node's values. Those that only ask for its shape do not count."""
    targets = (target.get_node() for output in node.outputs() for target in output.get_target_inputs())
    return [target for target in targets if target.get_type_name() != "ShapeOf"]


def descendants(model: ov.Model, start: ov.Node) -> set[str]:
    """Return the unique names of the nodes that depend on `start`, directly or through others."""
    reached = {start.get_name()}
    for node in model.get_ordered_ops():
        if any(source.get_name() in reached for source in producers(node)):
            reached.add(node.get_name())
    return reached - {start.get_name()}


def back_through(node: ov.Node, kinds: Collection[str]) -> ov.Node:
    """Go back from `node` along first operands, and return the first node that is of none of these kinds."""
    while node.get_type_name() in kinds:
        node = node.input_value(0).get_node()
    return node


def origin(node: ov.Node) -> ov.Node:
    """Go back from `node` along first operands, and return the constant or the input that they start from."""
    while node.get_input_size():
        node = node.input_value(0).get_node()
    return node


def quantizer_or_origin(node: ov.Node) -> ov.Node:
    """Go back from `node` along first operands, and return the first quantizer, or else their constant or input."""
    while node.get_input_size() and node.get_type_name() != "FakeQuantize":
        node = node.input_value(0).get_node()
    return node


def stored_constant(node: ov.Node) -> ov.Node | None:
    """Return the constant that `node` is, or that it converts to another type. Return None for any other node."""
    if node.get_type_name() == "Convert":
        node = node.input_value(0).get_node()
    return node if node.get_type_name() == "Constant" else None


def constant_values(node: ov.Node) -> Array:
    """Return a float32 copy of the values of a constant, or of the constant that `node` converts."""
    stored = stored_constant(node)
    assert stored is not None
    values: Array = stored.get_data(dtype=np.float32, copy=True)
    return values


def whole_numbers(tensor: ov.Output) -> list[int] | None:
    """Return the values of a stored tensor of integers, or None if the graph computes them."""
    stored = stored_constant(tensor.get_node())
    return None if stored is None else [int(value) for value in stored.get_data().reshape(-1)]


def folded(model: ov.Model) -> ov.Model:
    """Return a copy of the model in which the values that depend on no input are worked out and stored."""
    copy = model.clone()
    for node in copy.get_ops():
        for mark in [key for key in node.get_rt_info() if "folding" in key.lower()]:
            del node.get_rt_info()[mark]
    passes = Manager()
    passes.register_pass(ConstantFolding())
    passes.run_passes(copy)
    return copy


def known_values(model: ov.Model) -> Array | None:
    """Return the values of a graph's first output if they can be worked out without running it, and otherwise None."""
    result = folded(model).get_results()[0].input_value(0).get_node()
    return result.data.copy() if result.get_type_name() == "Constant" else None


def last_operator(model: ov.Model, output: int = 0) -> str:
    """Return the type name of the operator that computes an output, looking past reshapes and conversions."""
    node = model.get_results()[output].input_value(0).get_node()
    return str(back_through(node, VIEWS | {"Convert"}).get_type_name())


def ends_in_probabilities(model: ov.Model, output: int = 0) -> bool:
    """Return whether an output of the model comes from a softmax or a sigmoid."""
    return last_operator(model, output) in ("Softmax", "Sigmoid")


def reroute(readers: Iterable[ov.Input], source: ov.Output) -> None:
    """Connect each of these node inputs to `source`, in place of what it reads now."""
    for reader in readers:
        reader.replace_source_output(source)


def copied(node: ov.Node, sources: Sequence[ov.Output], suffix: str) -> ov.Output:
    """Return the output of a new node that computes from `sources` what `node` does, and is named `node/suffix`."""
    factory = NodeFactory(node.get_type_info().version_id)
    copy = factory.create(node.get_type_name(), list(sources), node.get_attributes())
    copy.set_friendly_name(f"{node.get_friendly_name()}/{suffix}")
    return copy.output(0)


def value_readers(value: ov.Output) -> list[ov.Input]:
    """Return the node inputs that read a tensor's values. Those that only ask for its shape do not count."""
    return [target for target in value.get_target_inputs() if target.get_node().get_type_name() != "ShapeOf"]


def sliced_range(node: ov.Node) -> dict[int, slice]:
    """Return what a Slice node with stored bounds takes along each axis that it cuts. It is empty for other nodes."""
    if node.get_type_name() != "Slice":
        return {}
    starts, stops, steps, *listed = map(whole_numbers, node.input_values()[1:])
    axes = listed[0] if listed else range(len(starts or ()))
    if not (starts and stops and steps and axes):
        return {}
    return {axis: slice(*bounds) for axis, *bounds in zip(axes, starts, stops, steps, strict=True)}
