"""Makes a convolutional graph follow the size of its input, so that `reshape` gives it any smaller size.

An export writes the input's size into reshapes, into the sizes of upsampled maps, and into a detector's grids and
anchors. Each of those is computed from the input's shape instead, which costs nothing once that shape is fixed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import constant_nodes
from ovdeploy.graph.operators import CONVOLUTIONS, ELEMENT_WISE
from ovdeploy.graph.tokens import Shape, key_of, shapes_at
from ovdeploy.symbolic import Symbol, concatenate, symbol, vector

# The graph is followed at twice its height and three times its width. The factor by which an axis grows then tells
# whether it holds rows, columns or cells.
_FIXED = 1
_ROWS = 2
_COLUMNS = 3
_CELLS = _ROWS * _COLUMNS


def strides_of(model: ov.Model, size: tuple[int, int]) -> list[int]:
    """Return how many pixels a cell spans in each of the feature maps that the graph makes of an image of `size`.

    They are in rising order. Raise InputError if there are no such maps, or if their cells do not tile the image.
    """
    shapes = shapes_at(model, 1)
    maps = {shapes.get(key_of(node.output(0)), ())[2:] for node in _convolutions(model)}
    spans = {Fraction(size[0], rows) for rows, columns in filter(None, maps) if rows * size[1] == columns * size[0]}
    # A map of one cell is a pooled one.
    strides = sorted(span for span in spans if span < max(size))
    if not strides or any(stride.denominator > 1 or strides[-1] % stride for stride in strides):
        raise InputError(f"its feature maps do not divide a {size[0]}×{size[1]} image into whole cells")
    return [int(stride) for stride in strides]


def with_free_size(model: ov.Model, axes: slice) -> ov.Model:
    """Return a copy of a graph of fixed size that can be reshaped to smaller multiples of its largest stride.

    Args:
        model: A graph with one input, an image. Only its batch may be free.
        axes: Where the height and the width are among the input's axes.

    Raises:
        InputError: Naming the node, if the size is written into the graph in a way that cannot be followed.
    """
    return _SizeFollower(model.clone(), axes).freed()


def _convolutions(model: ov.Model) -> list[ov.Node]:
    return [
        node
        for node in model.get_ops()
        if node.get_type_name() in CONVOLUTIONS and node.output(0).partial_shape.rank == 4
    ]


class _SizeFollower:
    """Goes through a graph at a larger size, and mends each node that holds the old size, in place."""

    def __init__(self, model: ov.Model, axes: slice) -> None:
        self._model = model
        self._axes = axes
        self._input = model.get_parameters()[0]
        self._height, self._width = (side.get_length() for side in list(self._input.partial_shape)[axes])
        self._strides = strides_of(model, (self._height, self._width))
        self._old = shapes_at(model, 2)
        self._at_another_batch = shapes_at(model, 3)
        self._constant = constant_nodes(model)
        shape = Symbol(ops.shape_of(self._input))
        self._new_height = shape[axes.start]
        self._new_width = shape[axes.start + 1]

    def freed(self) -> ov.Model:
        """Mend the graph, and return it at its own size."""
        own = ov.PartialShape(list(self._input.partial_shape))
        larger = list(self._old[key_of(self._input.output(0))])
        larger[self._axes] = self._height * _ROWS, self._width * _COLUMNS
        nodes = self._model.get_ordered_ops()
        self._input.set_partial_shape(ov.PartialShape(larger))
        self._input.validate_and_infer_types()
        for added in (self._new_height, self._new_width):
            added.port.get_node().input_value(0).get_node().validate_and_infer_types()
            added.port.get_node().validate_and_infer_types()
        for node in nodes:
            try:
                self._mend(node)
                node.validate_and_infer_types()
            except RuntimeError as error:
                raise _refusal(node) from error
        if not any(self._growth(node.output(0))[2:] == [_ROWS, _COLUMNS] for node in _convolutions(self._model)):
            raise InputError("its graph resizes the image by itself")
        self._input.set_partial_shape(own)
        self._model.validate_nodes_and_infer_types()
        return self._model

    def _mend(self, node: ov.Node) -> None:
        kind = node.get_type_name()
        if kind == "Reshape":
            self._mend_reshape(node)
        elif kind == "Interpolate" and node.get_attributes()["shape_calculation_mode"] == "sizes":
            self._mend_upsampling(node)
        elif kind in ELEMENT_WISE and node.get_input_size() == 2:
            for own, other in itertools.permutations(node.inputs()):
                if own.get_source_output().get_node().get_name() in self._constant:
                    self._mend_table(own, other.get_source_output())

    def _growth(self, value: ov.Output) -> list[Fraction]:
        """Return the factor by which each axis of a tensor has grown, or no factors if its shape is not known."""
        old = self._old.get(key_of(value), ())
        if not old or 0 in old or value.partial_shape.is_dynamic:
            return []
        return [Fraction(new, size) for new, size in zip(value.shape, old, strict=True)]

    def _length(self, old: int, growth: Fraction | int, node: ov.Node) -> Symbol | int:
        """Return an axis's length for any input, given its `old` length and the factor by which it has grown."""
        if growth == _FIXED:
            return old
        step = self._strides[-1]
        if growth not in (_ROWS, _COLUMNS, _CELLS):
            raise _refusal(node)
        # The length is a multiple of the rows, the columns or the cells of the coarsest map.
        length = symbol(1, np.int64)
        old_count = 1
        if growth != _COLUMNS:
            length = length * _divided(self._new_height, step)
            old_count *= self._height // step
        if growth != _ROWS:
            length = length * _divided(self._new_width, step)
            old_count *= self._width // step
        if old % old_count:
            raise _refusal(node)
        multiple: Symbol = length * (old // old_count)
        return multiple

    def _mend_reshape(self, node: ov.Node) -> None:
        """Compute a reshape's target from the input's size, if the tensor that it reshapes depends on that."""
        source = node.input_value(0)
        growth = self._growth(source)
        key = key_of(node.output(0))
        if set(growth) <= {_FIXED} or key not in self._old:
            return
        after = self._old[key]
        factors: list[Fraction | int] = [_FIXED] * len(after)
        for own, made in _same_values(self._old[key_of(source)], after):
            factor = math.prod(growth[axis] for axis in own)
            if factor == _FIXED:
                continue
            if len(made) == 1:
                factors[made[0]] = factor
            elif factor == _CELLS and made and self._is_map(after[made[-2]], after[made[-1]]):
                factors[made[-2]] = _ROWS
                factors[made[-1]] = _COLUMNS
            else:
                raise _refusal(node)
        lengths = [
            self._length(size, factor, node) if size == other else -1
            for size, other, factor in zip(after, self._at_another_batch[key], factors, strict=True)
        ]
        node.input(1).replace_source_output(vector(*lengths, dtype=np.int64).port)

    def _mend_upsampling(self, node: ov.Node) -> None:
        """Compute the height and width of an upsampled map from the input's size."""
        if self._growth(node.input_value(0))[2:] == [_ROWS, _COLUMNS]:
            rows, columns = self._old[key_of(node.output(0))][2:]
            sides = vector(self._length(rows, _ROWS, node), self._length(columns, _COLUMNS, node), dtype=np.int64)
            sizes = Symbol(node.input_value(1))
            if sizes.fixed_size(0) != 2:
                sides = concatenate([sizes[:2].astype(np.int64), sides])
            node.input(1).replace_source_output(sides.port)

    def _mend_table(self, port: ov.Input, partner: ov.Output) -> None:
        """Cut a constant with a value for each cell, such as a grid, down to the cells that the input has."""
        node = port.get_node()
        table = Symbol(port.get_source_output())
        growth = self._growth(partner)
        shape = tuple(table.port.shape)
        for axis in range(-min(len(shape), len(growth)), 0):
            if shape[axis] == 1 or growth[axis] == _FIXED:
                continue
            if growth[axis] == _CELLS:
                table = table.take(self._cells_left(shape[axis], node), axis)
            else:
                table = table.take(_range(self._length(shape[axis], growth[axis], node)), axis)
        port.replace_source_output(table.port)

    def _cells_left(self, count: int, node: ov.Node) -> Symbol:
        """Return which of a head's `count` anchors the input has: those at the top left of each level of its pyramid.

        The anchors lie level by level from the finest, and there anchor by anchor and row by row.
        """
        parts = []
        start = 0
        anchors, strides = self._levels(count, node)
        for stride in strides:
            width = self._width // stride
            rows = _range(_divided(self._new_height, stride))
            columns = _range(_divided(self._new_width, stride))
            cells = (rows[:, None] * width + columns[None]).reshape(-1)
            for _ in range(anchors):
                parts.append(cells + start)
                start += self._height // stride * width
        return concatenate(parts)

    def _levels(self, count: int, node: ov.Node) -> tuple[int, list[int]]:
        """Return the fewest anchors in a cell, and the neighbouring strides, that make `count` anchors in all."""
        spans = itertools.combinations(range(len(self._strides) + 1), 2)
        pyramids = [self._strides[first:last] for first, last in spans]
        sizes = [sum(self._height * self._width // stride**2 for stride in strides) for strides in pyramids]
        fitting = [(count // size, strides) for size, strides in zip(sizes, pyramids, strict=True) if count % size == 0]
        if not fitting:
            raise _refusal(node)
        return min(fitting)

    def _is_map(self, rows: int, columns: int) -> bool:
        return any((rows * stride, columns * stride) == (self._height, self._width) for stride in self._strides)


def _same_values(before: Shape, after: Shape) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """Yield the smallest groups of a reshape's axes, before and after it, that hold the same values.

    Axes of length 1 are in no group.
    """
    sides = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after)]
    while sides[0]:
        own = [sides[0].pop(0)]
        made = [sides[1].pop(0)]
        while (held := math.prod(before[axis] for axis in own)) != (wanted := math.prod(after[axis] for axis in made)):
            if held < wanted:
                own.append(sides[0].pop(0))
            else:
                made.append(sides[1].pop(0))
        yield own, made


def _divided(length: Symbol, divisor: int) -> Symbol:
    return length.apply(ops.divide, np.int64(divisor))


def _range(count: Symbol | int) -> Symbol:
    return Symbol(ops.range(np.int64(0), symbol(count, np.int64).port, np.int64(1), "i64"))


def _refusal(node: ov.Node) -> InputError:
    return InputError(
        f"its {node.get_type_name()} '{node.get_friendly_name()}' holds for one image size only; export the model with "
        "a free height and width"
    )
