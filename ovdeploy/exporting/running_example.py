"""Fits a made-up example to a model by trial: sizes at which it runs, and more ids than 0 and 1."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.exporting.reference import is_mask
from ovdeploy.runtime.examples import made_up
from ovdeploy.signature import Tensors, TensorSpec

# An image's sides are rounded up to each of these strides in turn.
_STRIDES = (32, 64, 128, 14)
# A sound must hold at least one frame, or one window.
_LENGTHS = (512, 4096, 16000)
_LARGEST_IDS = (255, 63, 15, 3)
_BEYOND_A_SMALL_TABLE = 1000


def running_example(run: Run, example: Tensors, free: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Return the made-up `example`, with other sizes on its `free` axes if the model needs them, and varied ids."""
    return _with_varied_ids(run, _at_sizes_that_run(run, example, free))


def _with_varied_ids(run: Run, example: Tensors) -> Tensors:
    """Return the example with each input of ids drawn from as wide a range as the model takes, up to a byte's.

    A long row of only 0 and 1 tests little, and is so even that normalising it may amplify rounding. An input holds
    ids, and is no mask, if it is the only one with several axes, or if the model fails on large values in it.
    """
    rng = np.random.default_rng(0)
    rows = {name: array for name, array in example.items() if array.ndim > 1}
    for name, array in rows.items():
        if array.dtype.name not in ("int32", "int64") or not is_mask(array):
            continue
        if len(rows) > 1 and attempt(run, example | {name: array + _BEYOND_A_SMALL_TABLE}) is not None:
            continue
        for largest in _LARGEST_IDS:
            ids = rng.integers(0, largest, array.shape, array.dtype, endpoint=True)
            # A table that is too small must not be missed by chance.
            ids.flat[0] = largest
            if attempt(run, example | {name: ids}) is not None:
                example = example | {name: ids}
                break
    return example


def _at_sizes_that_run(run: Run, example: Tensors, free: Mapping[str, tuple[int, ...]]) -> Tensors:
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
    rank = next(iter(example.values())).ndim

    def shape_of(name: str, stride: int, length: int | None) -> tuple[int, ...]:
        sizes = list(example[name].shape)
        for axis in filter(None, free[name]):
            if len(sizes) <= 3:
                sizes[axis] = length or sizes[axis]
            elif sizes[axis] > 3:
                sizes[axis] = -(-sizes[axis] // stride) * stride
        return tuple(sizes)

    for stride, length in zip(_STRIDES, (None, *_LENGTHS), strict=True):
        # In a recurrent model's state, which has another rank than its input, a free axis is the batch.
        yield {name: shape_of(name, stride, length if array.ndim == rank else 1) for name, array in example.items()}
        yield {name: shape_of(name, stride, length) for name in example}
