"""Finds a graph's residual blocks, x + f(x)."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import producers


@dataclass(frozen=True)
class Residual:
    """One residual block, x + f(x).

    Attributes:
        add: The node that adds x and f(x).
        skip_port: The number of the input of `add` that takes x.
        branch: The nodes of f, in the order in which they run.
    """

    add: ov.Node
    skip_port: int
    branch: tuple[ov.Node, ...]

    @property
    def skip(self) -> ov.Output:
        """The block's input x, which goes around the branch."""
        return self.add.input_value(self.skip_port)


def find_residuals(model: ov.Model) -> list[Residual]:
    """Return the innermost residual blocks whose branch has a layer with weights, in the order in which they run."""
    paths = _Paths(model)
    layers = {layer.get_name() for layer in weighted_layers(model)}
    found: list[Residual] = []
    for node in paths.nodes:
        if node.get_type_name() != "Add":
            continue
        sources = paths.source_numbers(node)
        first, last = sorted(sources)
        port = sources.index(first)
        branch = paths.between(first, last)
        names = {part.get_name() for part in branch}
        is_innermost = not any(earlier.add.get_name() in names for earlier in found)
        keeps_shape = node.get_input_partial_shape(port).compatible(node.get_output_partial_shape(0))
        if names & layers and is_innermost and keeps_shape and paths.nodes[first].get_type_name() != "Constant":
            found.append(Residual(node, port, branch))
    return found


class _Paths:
    """Numbers a graph's nodes in running order, and finds the nodes that lie on the paths between any two."""

    def __init__(self, model: ov.Model) -> None:
        self.nodes: list[ov.Node] = model.get_ordered_ops()
        self._numbers = {node.get_name(): number for number, node in enumerate(self.nodes)}
        # For each node, a bit for itself and for each node whose values reach it. Sets would take far more memory.
        self._reached_by: list[int] = []
        for number, node in enumerate(self.nodes):
            bits = 1 << number
            if node.get_type_name() != "ShapeOf":
                for source in self.source_numbers(node):
                    bits |= self._reached_by[source]
            self._reached_by.append(bits)

    def source_numbers(self, node: ov.Node) -> list[int]:
        """Return the number of the node behind each of a node's inputs."""
        return [self._numbers[source.get_name()] for source in producers(node)]

    def between(self, first: int, last: int) -> tuple[ov.Node, ...]:
        """Return the nodes on the paths from node number `first` to `last`, without the first and with the last."""
        numbers = range(first + 1, last + 1)
        return tuple(self.nodes[n] for n in numbers if self._reaches(first, n) and self._reaches(n, last))

    def _reaches(self, source: int, target: int) -> bool:
        return bool(self._reached_by[target] >> source & 1)
