"""Runs a model to learn its signature: its outputs, and whether it has a batch axis that can be freed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.parity import Parity
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.heads import has_decoded_boxes

Run = Callable[[Tensors], Tensors]


def run_example(run: Run, example: Tensors) -> Tensors:
    """Run the model on `example` and return its outputs. If it fails, raise an InputError that describes the inputs."""
    try:
        return run(example)
    except OvdeployError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {format_shape(array.shape)} {array.dtype}" for name, array in example.items())
        raise InputError(
            f"The model does not run on {given}: {gist(error)}. Check --input-shape, or give an --example."
        ) from error


def attempt(run: Run, inputs: Tensors) -> Tensors | None:
    """Run the model on `inputs` and return its outputs, or None if it fails on them."""
    try:
        return run(inputs)
    except Exception:
        return None


def describe_input(name: str, array: Array, free: tuple[int, ...], batch_axis: int | None) -> TensorSpec:
    is_integer = array.dtype.kind in "iu" and array.size > 0
    return TensorSpec(
        name=name,
        shape=tuple(None if axis in free else size for axis, size in enumerate(array.shape)),
        dtype=str(array.dtype),
        batch_axis=batch_axis,
        example_shape=array.shape,
        value_range=(int(array.min()), int(array.max())) if is_integer else None,
    )


def probe_signature(
    run: Run, example: Tensors, outputs: Tensors, free: dict[str, tuple[int, ...]]
) -> tuple[Signature, bool]:
    """Return the model's signature, and whether the model also runs with other batch sizes than the example's.

    The model is run with one more sample, to find which axes are batch axes. `outputs` are its outputs for `example`.
    `free` lists the axes of each input that may have any size; the signature fixes all others, even a batch axis.
    """
    size = next((len(array) for array in example.values() if array.ndim), 0)
    batched = [name for name, array in example.items() if array.ndim and len(array) == size]
    # One more row, in front: a sequence axis would let it change the rows behind it.
    extra = {name: _other_row(example[name]) for name in batched}
    larger = attempt(run, example | {name: np.concatenate([extra[name], example[name]]) for name in batched})
    axes = _grown_axes(outputs, larger, size)
    is_flexible = any(axis is not None for axis in axes.values())
    if is_flexible and larger:
        has_batch = _same_rows(outputs, larger, axes, size)
    else:
        axes = {name: 0 if array.shape[:1] == (size,) else None for name, array in outputs.items()}
        has_batch = size == 1
        if size > 1:
            swapped = {name: np.concatenate([extra[name], example[name][1:]]) for name in batched}
            changed = attempt(run, example | swapped)
            has_batch = changed is not None and 0 in axes.values() and _same_rows(outputs, changed, axes, size - 1)
    if has_decoded_boxes(outputs) and outputs["scores"].ndim == 1:
        # A list of objects has no batch axis, whatever its length.
        axes = dict.fromkeys(outputs)
    inputs = tuple(
        describe_input(name, array, free.get(name, ()), 0 if has_batch and name in batched else None)
        for name, array in example.items()
    )
    results = tuple(
        TensorSpec(name, array.shape, str(array.dtype), axes[name] if has_batch else None)
        for name, array in outputs.items()
    )
    return Signature(inputs, results), is_flexible and has_batch


def with_free_batch(signature: Signature) -> Signature:
    inputs = tuple(
        dataclasses.replace(spec, shape=(None, *spec.shape[1:])) if spec.batch_axis == 0 else spec
        for spec in signature.inputs
    )
    return dataclasses.replace(signature, inputs=inputs)


def _other_row(array: Array) -> Array:
    row = array[:1]
    return np.roll(row, 1) * np.float32(0.5) if array.dtype.kind == "f" else row


def _grown_axes(before: Tensors, after: Tensors | None, size: int) -> dict[str, int | None]:
    axes: dict[str, int | None] = dict.fromkeys(before)
    if after is not None and after.keys() == before.keys():
        for name, array in before.items():
            grown = [
                a for a, pair in enumerate(zip(array.shape, after[name].shape, strict=False)) if len(set(pair)) > 1
            ]
            if len(grown) == 1 and (array.shape[grown[0]], after[name].shape[grown[0]]) == (size, size + 1):
                axes[name] = grown[0]
    return axes


def _same_rows(first: Tensors, second: Tensors, axes: dict[str, int | None], count: int) -> bool:
    """Return whether the last `count` samples of two batches got the same outputs."""
    ends = [
        {name: side[name].take(np.arange(-count, 0), axis) for name, axis in axes.items() if axis is not None}
        for side in (first, second)
    ]
    return Parity.of([compare_outputs(ends[0], ends[1], "", TOLERANCES["int8"])]).passed
