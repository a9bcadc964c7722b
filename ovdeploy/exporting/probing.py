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
    larger = attempt(run, _with_another_row(example, dict.fromkeys(batched, 0)))
    if larger is None and batched and 0 in free.get(batched[0], ()):
        # A fixed axis, as of a recurrent state, shares no batch with a free one, although it has the same size.
        same = [name for name in batched if 0 in free.get(name, ())]
        larger = attempt(run, _with_another_row(example, dict.fromkeys(same, 0))) if same != batched else None
        batched = same if larger or size == 1 else batched
    axes = _grown_axes(outputs, larger, size)
    is_flexible = any(axis is not None for axis in axes.values())
    if is_flexible and larger:
        has_batch = _same_rows(outputs, larger, axes, size)
    else:
        axes = {name: 0 if array.shape[:1] == (size,) else None for name, array in outputs.items()}
        has_batch = size == 1
        if size > 1:
            swapped = {name: np.concatenate([_other_row(example[name], 0), example[name][1:]]) for name in batched}
            changed = attempt(run, example | swapped)
            has_batch = changed is not None and 0 in axes.values() and _same_rows(outputs, changed, axes, size - 1)
    if has_decoded_boxes(outputs) and outputs["scores"].ndim == 1:
        # A list of objects has no batch axis, whatever its length.
        axes = dict.fromkeys(outputs)
    input_axes = dict.fromkeys(batched, 0) if has_batch else {}
    # A state whose batch is one may also serve a larger batch.
    may_have_state = any(1 in free.get(name, ()) for name in example if name not in batched)
    if (may_have_state or not (is_flexible and has_batch)) and not has_decoded_boxes(outputs):
        input_axes = _with_second_axes(run, example, outputs, input_axes)
    inputs = tuple(
        describe_input(name, array, free.get(name, ()), input_axes.get(name)) for name, array in example.items()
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


def _with_second_axes(run: Run, example: Tensors, outputs: Tensors, known: dict[str, int]) -> dict[str, int]:
    """Return each input's batch axis: the `known` first ones, and second ones if a trial shows that they are the batch.

    That is where a recurrent state has it, and a sequence whose steps come first.
    """
    first = next(iter(example.values()))
    if not known and first.ndim < 2:
        return known
    size = len(example[next(iter(known))]) if known else first.shape[1]
    second = {name: 1 for name, array in example.items() if name not in known and array.shape[1:2] == (size,)}
    trial = second | (known or {name: 0 for name, array in example.items() if array.shape == (size,)})
    larger = attempt(run, _with_another_row(example, trial)) if second and size else None
    axes = _grown_axes(outputs, larger, size)
    is_shown = larger and any(axis is not None for axis in axes.values()) and _same_rows(outputs, larger, axes, size)
    return trial if is_shown else known


def _with_another_row(example: Tensors, axes: dict[str, int]) -> Tensors:
    """Return the example with one more row on each of these axes.

    The row goes in front, where on a sequence's axis it would change the rows behind it.
    """
    return example | {
        name: np.concatenate([_other_row(example[name], axis), example[name]], axis) for name, axis in axes.items()
    }


def _other_row(array: Array, axis: int) -> Array:
    row = np.split(array, [1], axis)[0]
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
