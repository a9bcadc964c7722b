"""Finds a graph's residual blocks, x + f(x)."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.layers import weighted_layers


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
