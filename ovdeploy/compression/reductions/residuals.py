"""Finds a graph's residual blocks, x + f(x), and drops them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.graph import weighted_layers


@dataclass(frozen=True)
class Residual:
    add: ov.Node
    # The input of `add` that takes x.
    skip_port: int
    # The nodes of f.
    branch: tuple[ov.Node, ...]

    @property
    def skip(self) -> ov.Output:
        return self.add.input_value(self.skip_port)


def find_residuals(model: ov.Model) -> list[Residual]:
    """In the order they run. Only the innermost count, and only those whose f has a layer with weights."""
    nodes, layers = model.get_ordered_ops(), {layer.get_name() for layer in weighted_layers(model)}
    numbers = {node.get_name(): number for number, node in enumerate(nodes)}
    # For each node, a bit for itself and for each node whose values reach it.
    reach: list[int] = []
    found: list[Residual] = []
    for number, node in enumerate(nodes):
        sources = [numbers[value.get_node().get_name()] for value in node.input_values()]
        reach.append(1 << number)
        for source in sources if node.get_type_name() != "ShapeOf" else ():
            reach[-1] |= reach[source]
        if node.get_type_name() != "Add":
            continue
        first, last = sorted(sources)
        port = sources.index(first)
        between = (n for n in range(first + 1, last + 1) if reach[n] >> first & 1 and reach[last] >> n & 1)
        branch = tuple(nodes[n] for n in between)
        names = {part.get_name() for part in branch}
        is_innermost = not any(earlier.add.get_name() in names for earlier in found)
        keeps_shape = node.input_value(port).get_partial_shape().compatible(node.get_output_partial_shape(0))
        if names & layers and is_innermost and keeps_shape and nodes[first].get_type_name() != "Constant":
            found.append(Residual(node, port, branch))
    return found


def without_blocks(model: ov.Model, dropped: Collection[int]) -> ov.Model:
    """A copy in which these of `find_residuals` pass x on as it is."""
    model = model.clone()
    for number, block in enumerate(find_residuals(model)):
        if number in dropped:
            # The sum stays in place if it is an output, whose name it carries.
            if any(port.get_node().get_type_name() == "Result" for port in block.add.output(0).get_target_inputs()):
                zero = opset13.constant(0, block.add.get_element_type())
                block.add.input(1 - block.skip_port).replace_source_output(zero.output(0))
            else:
                reroute(block.add.output(0).get_target_inputs(), block.skip)
    model.validate_nodes_and_infer_types()
    return model


def with_gates(model: ov.Model) -> ov.Model:
    """A copy with one more input: a factor for each block's f. So one compiled model can leave out any of them."""
    model = model.clone()
    blocks = find_residuals(model)
    gates = opset13.parameter([len(blocks)], np.float32, name="ovdeploy gates")
    for number, block in enumerate(blocks):
        port = block.add.input(1 - block.skip_port)
        gate = opset13.convert(opset13.gather(gates, number, 0), port.get_element_type())
        port.replace_source_output(opset13.multiply(port.get_source_output(), gate).output(0))
    model.add_parameters([gates])
    model.validate_nodes_and_infer_types()
    return model


def reroute(readers: Iterable[ov.Input], source: ov.Output) -> None:
    for reader in readers:
        reader.replace_source_output(source)
