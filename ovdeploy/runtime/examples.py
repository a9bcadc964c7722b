"""Made-up inputs of the right shape and type, for timing and for checks; never for calibration."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ovdeploy.bundle.signature import Array, Signature, Tensors, TensorSpec, format_shape
from ovdeploy.errors import InputError


def made_up(spec: TensorSpec, shape: Sequence[int], rng: np.random.Generator) -> Array:
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape, np.float32).astype(dtype)
    # 0 and 1 are valid as token ids, masks and indices alike.
    low, high = spec.value_range or ((0, 255) if dtype == np.uint8 else (0, 1))
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def example_shape(spec: TensorSpec, batch: int = 1) -> tuple[int, ...]:
    sizes = list(spec.example_shape or spec.shape)
    if spec.batch_axis is not None and spec.shape[spec.batch_axis] is None:
        sizes[spec.batch_axis] = batch
    if None in sizes:
        raise InputError(
            f"Input '{spec.name}' has free axes, {format_shape(spec.shape)}, and no example. "
            "Give their sizes with --input-shape."
        )
    return tuple(size or 1 for size in sizes)


def example_inputs(signature: Signature, batch: int = 1) -> Tensors:
    rng = np.random.default_rng(0)
    return {spec.name: made_up(spec, example_shape(spec, batch), rng) for spec in signature.inputs}
