"""Works out the shapes of all of a graph's tensors at two sizes of input, without running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.graph.nodes import whole_numbers
from ovdeploy.graph.operators import SLICES

Shape = tuple[int, ...]
Bounds = tuple[list[int], list[int]]

# The sizes to try for an input's free axes. They suit texts, then images, then spectrograms and sound.
_LENGTHS = (24, 64, 224, 448, 256, 384, 512, 3000, 8000)
_COLOURS = 3


@dataclass(frozen=True)
class _Probe:
    """The shapes of a graph's tensors, and the bounds of its slices by their names, at one length of input."""

    length: int
    shapes: dict[tuple[str, int], Shape]
    bounds: dict[str, Bounds | None]


def _key(tensor: ov.Output) -> tuple[str, int]:
    return tensor.get_node().get_name(), tensor.get_index()


class ProbeShapes:
    """The shapes of a graph's tensors for two inputs that differ in their batch size and, where it is free, length.

    A graph's own shapes often leave an axis open although its size never changes. Two examples show that.
    """

    def __init__(self, model: ov.Model) -> None:
        self._first = _first_that_fits(model, 2, _LENGTHS)
        longer = [length for length in _LENGTHS if length > self._first.length]
        # A short table of positions may allow no longer input.
        shorter = self._first.length * 2 // 3
        self._second = _first_that_fits(model, 3, [*longer, shorter, self._first.length])

    def knows(self, tensor: ov.Output) -> bool:
        """Return whether the inputs' shapes decide the tensor's shape."""
        return _key(tensor) in self._first.shapes and _key(tensor) in self._second.shapes

    def both(self, tensor: ov.Output) -> tuple[Shape, Shape]:
        """Return the tensor's shape for each of the two inputs."""
        return self._first.shapes[_key(tensor)], self._second.shapes[_key(tensor)]

    def rank(self, tensor: ov.Output) -> int:
        """Return the number of the tensor's axes."""
        return len(self.both(tensor)[0])

    def sizes(self, tensor: ov.Output, axis: int) -> tuple[int, int]:
        """Return the size of one of the tensor's axes for each of the two inputs."""
        first, second = self.both(tensor)
        return first[axis], second[axis]

    def fixed_size(self, tensor: ov.Output, axis: int) -> int | None:
        """Return the size of one of the tensor's axes, or None if it changes with the input."""
        first, second = self.sizes(tensor, axis)
        return first if first == second else None

    def fixed_bounds(self, node: ov.Node) -> Bounds | None:
        """Return the starts and the ends that a slice is given, or None if they change with the input."""
        first, second = (probe.bounds.get(node.get_name()) for probe in (self._first, self._second))
        return first if first == second else None


def _first_that_fits(model: ov.Model, batch: int, lengths: Sequence[int]) -> _Probe:
    """Return the shapes at the first of the lengths that the model takes. There are none if it takes no length."""
    for length in lengths:
        sized = model.clone()
        pairs = list(zip(model.get_ordered_ops(), sized.get_ordered_ops(), strict=True))
        try:
            # Model.reshape would also rewrite some of the nodes.
            for parameter in sized.get_parameters():
                parameter.set_partial_shape(_filled(parameter.get_partial_shape(), batch, length))
            sized.validate_nodes_and_infer_types()
        except RuntimeError:
            continue
        shapes = {
            (node.get_name(), tensor.get_index()): tuple(tensor.get_shape())
            for node, copy in pairs
            for tensor in copy.outputs()
            if tensor.get_partial_shape().is_static
        }
        bounds = {node.get_name(): _bounds(copy) for node, copy in pairs if node.get_type_name() in SLICES}
        return _Probe(length, shapes, bounds)
    return _Probe(lengths[-1], {}, {})


def _bounds(node: ov.Node) -> Bounds | None:
    """Return the starts and the ends of a slice, if OpenVINO had to work them out for its shape."""
    starts, ends = (_inferred_integers(node.input_value(number)) for number in (1, 2))
    return None if starts is None or ends is None or node.get_output_partial_shape(0).is_dynamic else (starts, ends)


def _inferred_integers(tensor: ov.Output) -> list[int] | None:
    if (stored := whole_numbers(tensor)) is not None:
        return stored
    try:
        return [int(value) for value in tensor.get_tensor().get_lower_value().data.reshape(-1)]
    except RuntimeError:
        # The tensor of a value that was not worked out is empty, and cannot be read.
        return None


def _filled(shape: ov.PartialShape, batch: int, length: int) -> ov.PartialShape:
    """Return an input's shape with a size for each free axis, within the limits that the axis has."""
    if shape.rank.is_dynamic:
        return shape
    wanted = [batch, _COLOURS, length, length] if len(shape) == 4 else [batch] + [length] * len(shape)
    sizes = []
    for axis, size in zip(shape, wanted, strict=False):
        largest = axis.get_max_length()
        sizes.append(max(axis.get_min_length(), size if largest < 0 else min(size, largest)))
    return ov.PartialShape(sizes)
