"""Works out the shapes of all of a graph's tensors at two sizes of input, without running it."""

from __future__ import annotations

from collections.abc import Sequence

import openvino as ov

Shape = tuple[int, ...]
TensorKey = tuple[str, int]

# The sizes to try for an input's free axes. They suit texts, then images, then spectrograms and sound.
_LENGTHS = (24, 64, 224, 448, 256, 384, 512, 3000, 8000)
_COLOURS = 3


def tensor_key(tensor: ov.Output) -> TensorKey:
    """Return a key that tells a tensor from all others in this process."""
    return tensor.get_node().get_name(), tensor.get_index()


class ProbeShapes:
    """The shapes of a graph's tensors for two inputs that differ in their batch size and, where it is free, length.

    A graph's own shapes often leave an axis open although its size never changes. Two examples show that.
    """

    def __init__(self, model: ov.Model) -> None:
        length, self._first = _first_that_fits(model, 2, _LENGTHS)
        _, self._second = _first_that_fits(model, 3, [*(other for other in _LENGTHS if other > length), length])

    def knows(self, tensor: ov.Output) -> bool:
        """Return whether the inputs' shapes decide the tensor's shape."""
        return tensor_key(tensor) in self._first and tensor_key(tensor) in self._second

    def both(self, tensor: ov.Output) -> tuple[Shape, Shape]:
        """Return the tensor's shape for each of the two inputs."""
        return self._first[tensor_key(tensor)], self._second[tensor_key(tensor)]

    def rank(self, tensor: ov.Output) -> int:
        """Return the number of the tensor's axes."""
        return len(self._first[tensor_key(tensor)])

    def sizes(self, tensor: ov.Output, axis: int) -> tuple[int, int]:
        """Return the size of one of the tensor's axes for each of the two inputs."""
        first, second = self.both(tensor)
        return first[axis], second[axis]

    def fixed_size(self, tensor: ov.Output, axis: int) -> int | None:
        """Return the size of one of the tensor's axes, or None if it changes with the input."""
        first, second = self.sizes(tensor, axis)
        return first if first == second else None


def _first_that_fits(model: ov.Model, batch: int, lengths: Sequence[int]) -> tuple[int, dict[TensorKey, Shape]]:
    """Return the first of the lengths that the model takes, and the shapes that it gives. They are empty if none fits."""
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
        return length, {
            (node.get_name(), tensor.get_index()): tuple(tensor.get_shape())
            for node, copy in pairs
            for tensor in copy.outputs()
            if tensor.get_partial_shape().is_static
        }
    return lengths[-1], {}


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
