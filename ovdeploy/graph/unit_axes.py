"""Follows the axis of a layer's heads or neurons back through a graph, to the layers that make them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.nodes import whole_numbers
from ovdeploy.graph.operators import ATTENTION, ELEMENT_WISE, SPLITS, VIEWS
from ovdeploy.graph.probe_shapes import ProbeShapes, Shape

_ELEMENT_WISE = (
    ELEMENT_WISE
    | {"Equal", "Greater", "GreaterEqual", "IsInf", "IsNaN", "Less", "LessEqual", "NotEqual", "Select"}
    | {"BitwiseAnd", "BitwiseNot", "BitwiseOr", "LogicalAnd", "LogicalNot", "LogicalOr"}
    | {"Identity", "Log", "Negative", "Selu", "Sign", "SoftPlus", "SquaredDifference"}
)
_REDUCTIONS = frozenset(
    {"ReduceL2", "ReduceLogicalAnd", "ReduceLogicalOr", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"}
)


@dataclass(frozen=True)
class UnitAxis:
    """The axis of a tensor along which its units lie.

    The axis may hold all the units several times over, as for queries, keys and values, or for each text of a batch.

    Attributes:
        axis: The axis, counted from the end.
        step: How many entries lie from one unit to the next.
    """

    axis: int
    step: int


# The axis of the units in each input of a node that has them, by the input's number.
InputAxes = dict[int, UnitAxis]


@dataclass(frozen=True)
class UnitNode:
    """A node that computes each unit apart from the others, and whose results only such nodes read.

    Attributes:
        node: The node.
        output: Where the units lie in its outputs.
        inputs: Where they lie in its inputs.
        sizes: The size of that axis in each of those inputs, or None where it changes with the model's input.
    """

    node: ov.Node
    output: UnitAxis
    inputs: InputAxes
    sizes: dict[int, int | None]


class UnitTracer:
    """Finds the nodes of a graph that can shrink when a layer reads fewer units."""

    def __init__(self, model: ov.Model, shapes: ProbeShapes, constant: set[str]) -> None:
        self._order = {node.get_name(): number for number, node in enumerate(model.get_ordered_ops())}
        self._shapes = shapes
        self._constant = constant

    def trace(self, reader: ov.Node, count: int, width: int) -> list[UnitNode]:
        """Return the nodes that shrink with the units in the last axis of what a layer reads, in running order."""
        # Where each reader of a tensor expects the units, by the reader's name and input number.
        expected = {(reader.get_name(), 0): UnitAxis(-1, width)}
        source = reader.input_value(0).get_node()
        waiting = {source.get_name(): source}
        found = []
        while waiting:
            # The last one in running order, so that all of its readers have been seen.
            node = waiting.pop(max(waiting, key=self._order.__getitem__))
            axes = {expected.get((port.get_node().get_name(), port.get_index())) for port in self._readers(node)}
            output = axes.pop()
            if axes or output is None or node.get_name() in self._constant:
                continue
            if not all(map(self._shapes.knows, [*node.input_values(), *node.outputs()])):
                continue
            inputs = _Rules(node, output, count, self._shapes).input_axes()
            if inputs is None:
                continue
            sizes = {port: self._shapes.fixed_size(node.input_value(port), at.axis) for port, at in inputs.items()}
            found.append(UnitNode(node, output, inputs, sizes))
            for port, axis in inputs.items():
                expected[node.get_name(), port] = axis
                source = node.input_value(port).get_node()
                waiting[source.get_name()] = source
        return found[::-1]

    def _readers(self, node: ov.Node) -> list[ov.Input]:
        """Return the inputs that take a node's values, without those of nodes that were cut out of the graph."""
        ports = (port for output in node.outputs() for port in output.get_target_inputs())
        return [
            port
            for port in ports
            if port.get_node().get_type_name() != "ShapeOf" and port.get_node().get_name() in self._order
        ]


def slice_bounds(node: ov.Node, axis: int, shapes: ProbeShapes) -> tuple[int, int, int] | None:
    """Return where a Slice or a StridedSlice keeps its bounds for an axis, and the start and the end that they give.

    Return None unless it has fixed bounds for that axis, with a stride of one.
    """
    rank, size = shapes.rank(node.input_value(0)), shapes.fixed_size(node.input_value(0), axis)
    bounds, strides = shapes.fixed_bounds(node), whole_numbers(node.input_value(3))
    if bounds is None or strides is None or size is None:
        return None
    starts, ends = bounds
    axes = whole_numbers(node.input_value(4)) if node.get_input_size() > 4 else list(range(len(starts)))
    if axes is None or any(node.get_attributes().get("ellipsis_mask", ())):
        return None
    place = next((place for place, one in enumerate(axes) if (one - axis) % rank == 0), None)
    if place is None:
        return None
    start = 0 if _is_set(node, "begin_mask", place) else starts[place]
    end = None if _is_set(node, "end_mask", place) else ends[place]
    return (place, *slice(start, end).indices(size)[:2]) if strides[place] == 1 else None


def _is_set(node: ov.Node, mask: str, place: int) -> bool:
    return any(node.get_attributes().get(mask, ())[place : place + 1])


@dataclass(frozen=True)
class _Rules:
    """Says where the units lie in a node's inputs, given where they lie in its outputs.

    Each rule returns None if the node mixes the units, or if it cannot be made to work on fewer.
    """

    node: ov.Node
    units: UnitAxis
    count: int
    shapes: ProbeShapes

    def input_axes(self) -> InputAxes | None:
        kind = self.node.get_type_name()
        rules: list[tuple[Sequence[str] | frozenset[str], Callable[[], InputAxes | None]]] = [
            (_ELEMENT_WISE, self._element_wise),
            (VIEWS, self._view),
            (SPLITS, self._split),
            (_REDUCTIONS | {"MVN"}, self._reduction),
            (["Slice", "StridedSlice"], self._slice),
            (["Softmax", "Concat", "GatherElements"], self._along_another_axis),
            (["Transpose"], self._transpose),
            (["MatMul"], self._product),
            ([ATTENTION], self._attention),
            (["Gather"], self._gather),
            (["Broadcast"], self._broadcast),
            (["Tile"], self._tile),
        ]
        return next((rule() for kinds, rule in rules if kind in kinds), None)

    def _input_rank(self, port: int = 0) -> int:
        return self.shapes.rank(self.node.input_value(port))

    def _is_unit_axis(self, axis: int) -> bool:
        """Return whether an axis of the first input, counted from either end, has the number of the units' axis."""
        return (axis - self.units.axis) % self._input_rank() == 0

    def _spans_axis(self, port: int) -> bool:
        """Return whether an input is as long as the output along the units' axis, and so is not broadcast there."""
        axis = self.units.axis
        if self._input_rank(port) < -axis:
            return False
        return self.shapes.sizes(self.node.input_value(port), axis) == self.shapes.sizes(self.node.output(0), axis)

    def _element_wise(self) -> InputAxes:
        return {port: self.units for port in range(self.node.get_input_size()) if self._spans_axis(port)}

    def _along_another_axis(self) -> InputAxes | None:
        return None if self._is_unit_axis(self.node.get_attributes()["axis"]) else self._element_wise()

    def _view(self) -> InputAxes | None:
        if self.node.get_input_size() == 1:
            # A Squeeze that names no axes would also remove the axis of a single unit.
            return None
        pairs = zip(self.shapes.both(self.node.output(0)), self.shapes.both(self.node.input_value(0)), strict=True)
        first, second = (self._in_shape(before, after) for after, before in pairs)
        return {0: first} if first is not None and first == second else None

    def _in_shape(self, before: Shape, after: Shape) -> UnitAxis | None:
        """Return the axis of the shape `before` that holds the units which a reshape to `after` has."""
        stride = self.units.step * math.prod(after[len(after) + self.units.axis + 1 :])
        inner = 1
        for axis in range(-1, -len(before) - 1, -1):
            if stride % inner == 0 and (inner * before[axis]) % (stride * self.count) == 0:
                return UnitAxis(axis, stride // inner)
            inner *= before[axis]
        return None

    def _transpose(self) -> InputAxes | None:
        order = whole_numbers(self.node.input_value(1))
        return {0: UnitAxis(order[self.units.axis] - len(order), self.units.step)} if order else None

    def _product(self) -> InputAxes | None:
        if min(self._input_rank(0), self._input_rank(1)) < 2:
            return None
        if self.units.axis < -2:
            return self._element_wise()
        if self.units.axis == -2:
            return None
        return {1: UnitAxis(-2 if self.node.get_attributes()["transpose_b"] else -1, self.units.step)}

    def _attention(self) -> InputAxes | None:
        return self._element_wise() if self.units.axis < -2 else None

    def _reduction(self) -> InputAxes | None:
        axes = whole_numbers(self.node.input_value(1))
        if axes is None:
            return None
        if self._input_rank() == self.shapes.rank(self.node.output(0)):
            return None if any(map(self._is_unit_axis, axes)) else {0: self.units}
        rank = self._input_rank()
        left = [axis for axis in range(-rank, 0) if axis not in axes and axis + rank not in axes]
        return {0: UnitAxis(left[self.units.axis], self.units.step)}

    def _split(self) -> InputAxes | None:
        axes = whole_numbers(self.node.input_value(1))
        if axes is None:
            return None
        if not self._is_unit_axis(axes[0]):
            return {0: self.units}
        sizes = [self.shapes.fixed_size(part, self.units.axis) for part in self.node.outputs()]
        return {0: self.units} if all(map(self._holds_whole_sets, sizes)) else None

    def _holds_whole_sets(self, size: int | None) -> bool:
        return size is not None and size % (self.count * self.units.step) == 0

    def _slice(self) -> InputAxes | None:
        attributes = self.node.get_attributes()
        if any(attributes.get("new_axis_mask", ())) or any(attributes.get("shrink_axis_mask", ())):
            return None
        if self._spans_axis(0):
            # A negative stride could turn the axis around.
            strides = whole_numbers(self.node.input_value(3))
            return {0: self.units} if strides and min(strides) > 0 else None
        bounds = slice_bounds(self.node, self.units.axis, self.shapes)
        size = self.shapes.fixed_size(self.node.input_value(0), self.units.axis)
        return {0: self.units} if bounds and all(map(self._holds_whole_sets, (size, *bounds[1:]))) else None

    def _gather(self) -> InputAxes | None:
        axes = whole_numbers(self.node.input_value(2))
        if axes is None or self.node.get_attributes().get("batch_dims"):
            return None
        after = self._input_rank() - 1 - axes[0] % self._input_rank()
        if -self.units.axis <= after:
            return {0: self.units}
        if -self.units.axis > after + self._input_rank(1):
            return {0: UnitAxis(self.units.axis + self._input_rank(1) - 1, self.units.step)}
        return None

    def _broadcast(self) -> InputAxes | None:
        if self.node.get_input_size() > 2 and self.node.get_attributes()["mode"].lower() == "explicit":
            return None
        if self.node.get_input_partial_shape(1).is_dynamic:
            return None
        return {0: self.units} if self._spans_axis(0) else {}

    def _tile(self) -> InputAxes | None:
        if self._input_rank() < -self.units.axis:
            return None
        size = self.shapes.fixed_size(self.node.input_value(0), self.units.axis)
        return {0: self.units} if self._spans_axis(0) or self._holds_whole_sets(size) else None
