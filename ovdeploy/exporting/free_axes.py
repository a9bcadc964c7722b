"""Groups a model's free input axes, and makes inputs at other sizes of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ovdeploy.signature import Signature, Tensors


@dataclass(frozen=True)
class Axis:
    """An input axis that may have any size: its position, its size in the example, and the inputs that have it.

    Inputs whose axes have the same position and size, such as token ids and their mask, share one Axis and are resized
    together. The model takes only sizes that lie a multiple of `step` from the example's.
    """

    index: int
    size: int
    inputs: tuple[str, ...]
    is_batch: bool
    step: int = 1

    def nearest_size(self, size: int) -> int:
        """Return the size nearest to `size` that keeps the step, and is above zero."""
        least = self.size % self.step or self.step
        return max(self.size + round((size - self.size) / self.step) * self.step, least)


def free_axes(signature: Signature, example: Tensors) -> list[Axis]:
    """Return the axes that the signature leaves free, with their sizes in `example`."""
    groups: dict[tuple[int, int], list[str]] = defaultdict(list)
    for spec in signature.inputs:
        for axis, size in enumerate(spec.shape):
            if size is None:
                groups[axis, example[spec.name].shape[axis]].append(spec.name)
    batch = {(spec.name, spec.batch_axis) for spec in signature.inputs}
    steps = {(limit.input, limit.axis): limit.step for limit in signature.limits if limit.step > 1}
    return [
        Axis(index, size, tuple(names), is_batch=(names[0], index) in batch, step=steps.get((names[0], index), 1))
        for (index, size), names in groups.items()
    ]


def resized(example: Tensors, sizes: Mapping[Axis, int]) -> Iterator[Tensors]:
    """Yield up to two versions of the example, with each axis repeated or cut to its size in `sizes`.

    In the first, integer inputs that look like lengths or offsets are scaled with the axis. In the second they keep
    their values; it is left out if they would then point past the axis's end.
    """
    inputs = dict(example)
    # The factor for each input that holds lengths or offsets.
    scaled: dict[str, float] = {}
    has_shrunk = False
    for axis, size in sizes.items():
        if size == axis.size:
            continue
        # Rows stay in their order, as they may be sorted by length.
        rows = np.arange(size) * axis.size // size if axis.index == 0 else np.arange(size) % axis.size
        inputs |= {name: inputs[name].take(rows, axis.index) for name in axis.inputs}
        if axis.is_batch:
            continue
        for name, array in example.items():
            if name not in axis.inputs and array.dtype.kind in "iu" and array.ndim < 2 and (array <= axis.size).all():
                scaled[name] = min(scaled.get(name, math.inf), size / axis.size)
                has_shrunk |= size < array.max(initial=0)
    if scaled:
        yield inputs | {n: np.asarray(np.ceil(inputs[n] * by - 1e-9), inputs[n].dtype) for n, by in scaled.items()}
    if not has_shrunk:
        yield inputs
