"""Makes up inputs of the right shape and type, for timing and for checks; never for calibration."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.signature import Array, Shape, Signature, Tensors, TensorSpec, format_shape


def made_up(spec: TensorSpec, shape: Sequence[int], rng: np.random.Generator) -> Array:
    """Return a random array of `shape` whose type and values are valid for the input `spec`."""
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape, np.float32).astype(dtype)
    # 0 and 1 are valid as token ids, masks and indices alike.
    low, high = spec.value_range or ((0, 255) if dtype == np.uint8 else (0, 1))
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def sized(shape: Shape, image_size: tuple[int, int] | None = None) -> tuple[int, ...]:
    """Return `shape` with a modest size in the place of each free axis."""
    sides = image_size or (224, 224)
    if len(shape) != 4:
        usual = (1, *[16] * len(shape))
    elif shape[1] is None and shape[3] in (1, 3):
        usual = (1, *sides, 3)
    else:
        usual = (1, 3, *sides)
    return tuple(size or usual[axis] for axis, size in enumerate(shape))


def example_inputs(signature: Signature, batch: int = 1) -> Tensors:
    """Return random inputs in the shapes of the exported example, with `batch` rows where the batch is free."""
    rng = np.random.default_rng(0)
    inputs = {}
    for spec in signature.inputs:
        sizes = list(spec.example_shape or sized(spec.shape))
        if spec.example_shape is None and None in spec.shape[1:]:
            journal.assume(f"the shape {format_shape(sizes)} for '{spec.name}' (set it with --input-shape)")
        if spec.batch_axis is not None and spec.shape[spec.batch_axis] is None:
            sizes[spec.batch_axis] = batch
        is_mask = spec.name == "attention_mask"
        inputs[spec.name] = np.ones(sizes, spec.dtype) if is_mask else made_up(spec, sizes, rng)
    return inputs
