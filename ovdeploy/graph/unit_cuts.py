"""Makes traced nodes work on fewer units: it cuts what they read, and mends the shapes that are written into them.

Nothing that other nodes may share is changed. A node's input is given a new source instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.linear_weights import store, stored_values
from ovdeploy.graph.nodes import reroute, whole_numbers
from ovdeploy.graph.operators import SLICES
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.unit_axes import UnitAxis, UnitNode, slice_bounds


@dataclass(frozen=True)
class UnitCut:
    """The choice of units to keep, which it applies to traced nodes.

    Attributes:
        count: The number of units before the cut.
        kept: The numbers of those that stay, in their new order.
        shapes: The graph's shapes before any cut.
    """

    count: int
    kept: Sequence[int]
    shapes: ProbeShapes

    def apply(self, traced: Sequence[UnitNode]) -> None:
        """Make the nodes compute only the kept units."""
        names = {one.node.get_name() for one in traced}
        for one in traced:
            for output in one.node.outputs():
                self._report_old_shape(output, one.output.axis)
        for one in traced:
            self._mend_sizes(one.node, one.output.axis)
            for number, units in one.inputs.items():
                if one.node.input_value(number).get_node().get_name() not in names:
                    self._pick_units(one.node.input(number), units, one.sizes[number])

    def _shrunk(self, size: int) -> int:
        return size // self.count * len(self.kept)

    def _pick_units(self, port: ov.Input, units: UnitAxis, size: int | None) -> None:
        """Let an input read only the kept units of a tensor that stays whole, such as weights or a shared bias."""
        source = port.get_source_output()
        kept = np.asarray(self.kept, dtype=np.int64)
        if size is None:
            length = opset13.gather(opset13.shape_of(source), np.int64(units.axis), np.int64(0))
            places = opset13.range(np.int64(0), length, np.int64(1), "i64")
            by_unit = opset13.reshape(places, np.array([-1, self.count, units.step]), special_zero=False)
            chosen = opset13.reshape(opset13.gather(by_unit, kept, np.int64(1)), np.array([-1]), special_zero=False)
        else:
            chosen = np.arange(size).reshape(-1, self.count, units.step)[:, kept].reshape(-1)
            values = stored_values(source)
            if values is not None:
                store(port, np.take(values, chosen, axis=units.axis))
                return
        port.replace_source_output(opset13.gather(source, chosen, np.int64(units.axis)).output(0))

    def _mend_sizes(self, node: ov.Node, axis: int) -> None:
        """Change the size of the units' axis wherever one of the node's inputs spells it out."""
        kind = node.get_type_name()
        if kind in ("Reshape", "Broadcast"):
            self._mend_target(node, axis)
        elif kind == "VariadicSplit":
            along = whole_numbers(node.input_value(1))
            if along and (along[0] - axis) % self.shapes.rank(node.output(0)) == 0:
                lengths = [self._shrunk(self.shapes.sizes(part, axis)[0]) for part in node.outputs()]
                node.input(2).replace_source_output(opset13.constant(np.array(lengths)).output(0))
        elif kind in SLICES and (bounds := slice_bounds(node, axis, self.shapes)):
            place, start, end = bounds
            for number, bound in ((1, start), (2, end)):
                port = node.input(number)
                port.replace_source_output(_with_entry(port.get_source_output(), place, self._shrunk(bound)))

    def _mend_target(self, node: ov.Node, axis: int) -> None:
        """Put the new size of the units' axis in the shape that a Reshape or a Broadcast is given."""
        target = node.input_value(1)
        # Only a Broadcast's target may have fewer entries than its output has axes.
        length = target.get_shape()[0] if target.get_partial_shape().is_static else self.shapes.rank(node.output(0))
        place = length + axis
        written = _stored_entry(target, place) if place >= 0 else -1
        # These stand for whatever size the input has.
        if written in (-1, 0):
            return
        size = self.shapes.fixed_size(node.output(0), axis)
        if size is not None:
            entry: int | ov.Output = self._shrunk(size)
        else:
            # Rounding down keeps a Reshape's -1 and 0.
            entry = _scaled(_entries(target, [place]), len(self.kept), self.count)
            if node.get_type_name() == "Broadcast":
                entry = opset13.maximum(entry, _integers([1], target)).output(0)
        node.input(1).replace_source_output(_with_entry(target, place, entry, length))

    def _report_old_shape(self, tensor: ov.Output, axis: int) -> None:
        """Let whatever asks for a shrinking tensor's shape be told the shape that it had.

        Other blocks may rely on the answer. The nodes that do need the new size have it put in by `_mend_sizes`.
        """
        rank, size = self.shapes.rank(tensor), self.shapes.fixed_size(tensor, axis)
        place = rank + axis
        for port in tensor.get_target_inputs():
            if port.get_node().get_type_name() != "ShapeOf":
                continue
            shape = port.get_node().output(0)
            readers = [reader for reader in shape.get_target_inputs() if _may_read(reader, place, rank)]
            if readers:
                entry = _scaled(_entries(shape, [place]), self.count, len(self.kept)) if size is None else size
                reroute(readers, _with_entry(shape, place, entry, rank))


def _may_read(reader: ov.Input, place: int, length: int) -> bool:
    """Return whether the result of a node that reads a shape may depend on the entry at `place`."""
    node = reader.get_node()
    numbers = [whole_numbers(source) for source in node.input_values()[1:]]
    given = [one for one in numbers if one is not None]
    if len(given) < len(numbers):
        return True
    if node.get_type_name() == "Gather":
        return place in (index % length for index in given[0])
    if node.get_type_name() == "Slice":
        return place in range(length)[given[0][0] : given[1][0] : given[2][0]]
    return True


def _integers(values: Sequence[int], like: ov.Output) -> ov.Output:
    return opset13.constant(np.array(values, dtype=like.get_element_type().to_dtype())).output(0)


def _entries(vector: ov.Output, places: Sequence[int]) -> ov.Output:
    return opset13.gather(vector, np.array(places, dtype=np.int64), np.int64(0)).output(0)


def _scaled(size: ov.Output, times: int, over: int) -> ov.Output:
    """Return size * times / over, rounded down."""
    return opset13.divide(opset13.multiply(size, _integers([times], size)), _integers([over], size)).output(0)


def _part_with(vector: ov.Output, place: int) -> tuple[int, int] | None:
    """Return the input of a Concat that holds the entry at `place`, and the entry's place in it.

    Return None if no Concat of known lengths makes the vector.
    """
    node = vector.get_node()
    if node.get_type_name() != "Concat":
        return None
    for number, part in enumerate(node.input_values()):
        if part.get_partial_shape().is_dynamic:
            return None
        if place < part.get_shape()[0]:
            return number, place
        place -= part.get_shape()[0]
    return None


def _stored_entry(vector: ov.Output, place: int) -> int | None:
    """Return one entry of a vector of integers, or None if the graph computes it."""
    if part := _part_with(vector, place):
        return _stored_entry(vector.get_node().input_value(part[0]), part[1])
    values = whole_numbers(vector)
    return None if values is None else values[place]


def _with_entry(vector: ov.Output, place: int, entry: int | ov.Output, length: int | None = None) -> ov.Output:
    """Return a new vector of integers that has `entry` at `place`, and is otherwise built as `vector` is.

    What was stored stays stored, since OpenVINO fuses attention only where it can read the sizes.
    """
    values = whole_numbers(vector)
    if values is not None and isinstance(entry, int):
        return _integers([*values[:place], entry, *values[place + 1 :]], vector)
    if part := _part_with(vector, place):
        parts = vector.get_node().input_values()
        parts[part[0]] = _with_entry(parts[part[0]], part[1], entry)
    else:
        length = length or vector.get_shape()[0]
        before, after = range(place), range(place + 1, length)
        parts = [_integers([entry], vector) if isinstance(entry, int) else entry]
        parts = [_entries(vector, before)] * bool(before) + parts + [_entries(vector, after)] * bool(after)
    return parts[0] if len(parts) == 1 else opset13.concat(parts, 0).output(0)
