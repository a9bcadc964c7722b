"""Looks for a made-up example on which a model runs, where the usual sizes of its free axes are too small or odd."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.runtime.examples import made_up
from ovdeploy.signature import Tensors, TensorSpec

# An image's sides are rounded up to each of these strides in turn.
_STRIDES = (32, 64, 128, 14)
# A sound must hold at least one frame, or one window.
_LENGTHS = (512, 4096, 16000)


def running_example(run: Run, example: Tensors, free: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Return the made-up `example`, or one with other sizes on its `free` axes if the model runs only on that.

    If the model runs on none of them, the example is returned as it is.
    """
    if not any(axis for axes in free.values() for axis in axes) or attempt(run, example) is not None:
        return example
    rng = np.random.default_rng(0)
    tried = [{name: array.shape for name, array in example.items()}]
    for shapes in _other_shapes(example, free):
        if shapes in tried:
            continue
        tried.append(shapes)
        other = {name: made_up(TensorSpec(name, (), str(a.dtype)), shapes[name], rng) for name, a in example.items()}
        if attempt(run, other) is not None:
            return other
    return example


def _other_shapes(example: Tensors, free: Mapping[str, tuple[int, ...]]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield shapes for all inputs, the smallest first."""
    first = next(iter(example))

    def shape_of(name: str, stride: int, length: int | None) -> tuple[int, ...]:
        sizes = list(example[name].shape)
        for axis in filter(None, free[name]):
            if len(sizes) <= 3:
                sizes[axis] = length or sizes[axis]
            elif sizes[axis] > 3:
                sizes[axis] = -(-sizes[axis] // stride) * stride
        return tuple(sizes)

    for stride, length in zip(_STRIDES, (None, *_LENGTHS), strict=True):
        yield {name: shape_of(name, stride, length) for name in example}
        # In a recurrent model's state, a free axis is the batch.
        yield {name: shape_of(name, stride, length if name == first else 1) for name in example}
