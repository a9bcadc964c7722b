"""The metrics that compare the first output with targets that are plain numbers: R², MSE and MAE."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, format_shape
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample


def _values_and_target(metric_name: str, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
    """Return the first output and the target as two flat arrays of one length."""
    predicted = first_output(outputs).astype(np.float64)
    target = np.asarray(sample.target)
    shapes = predicted.squeeze().shape, target.squeeze().shape
    is_transposed = shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1])
    if predicted.size != target.size or is_transposed or target.dtype.kind not in "iubf":
        raise InputError(
            f"{metric_name} compares the output, of shape {format_shape(predicted.shape)}, with a target of the "
            f"same shape; that of {sample.name} has shape {format_shape(target.shape)}. Reshape the targets, "
            "or choose another --metric."
        )
    return predicted.ravel(), target.ravel().astype(np.float64)


def mean_error(name: str, power: int) -> Metric:
    """Return the metric that is the mean of `abs(output - target) ** power`: MAE for a power of 1, and MSE for 2."""

    def error(outputs: Tensors, sample: Sample) -> float:
        predicted, target = _values_and_target(name, outputs, sample)
        return float(np.mean(np.abs(predicted - target) ** power))

    def largest_change(before: Sequence[float], after: Sequence[float]) -> float:
        return _largest_squared_change(before, after) / len(before)

    return Metric(
        name, error, higher_is_better=False, is_share=False, largest_change=largest_change if power == 2 else None
    )


def error_sums(outputs: Tensors, sample: Sample) -> Array:
    """Return one sample's count of targets, their sum, the sum of their squares, and its squared error."""
    predicted, target = _values_and_target("r2", outputs, sample)
    return np.array([target.size, target.sum(), target @ target, np.square(predicted - target).sum()])


def error_and_variance(records: Sequence[Array]) -> tuple[float, float]:
    """Return the mean squared error and the targets' variance, from `error_sums`."""
    count, total, squares, error = np.sum(records, 0)
    return float(error / count), float(squares / count - (total / count) ** 2)


def pooled_r2() -> Metric:
    """Return the R² of all the first output's numbers together."""

    def value(records: Sequence[Array]) -> float:
        error, variance = error_and_variance(records)
        return 1 - error / variance if variance > 0 else math.nan

    def largest_change(before: Sequence[Array], after: Sequence[Array]) -> float:
        counts, *_, old_errors = np.transpose(before)
        total = counts.sum() * error_and_variance(before)[1]
        return _largest_squared_change(old_errors, np.transpose(after)[-1]) / total if total > 0 else math.inf

    return Metric("r2", error_sums, value, largest_change=largest_change)


def _largest_squared_change(old_errors: Any, new_errors: Any) -> float:
    """Return the largest squared change in any sample's error, from each one's squared error under two models."""
    return float(np.square(np.sqrt(new_errors) - np.sqrt(old_errors)).max())


def constant_guess_check() -> Check:
    """Return the check that the float model's squared error is below that of guessing the targets' mean."""
    return Check.of_baseline(lambda outputs, sample, _: error_sums(outputs, sample), _no_better_than_a_constant)


def _no_better_than_a_constant(records: Sequence[Array]) -> str | None:
    error, variance = error_and_variance(records)
    if not error >= variance > 0:
        return None
    return (
        f"The model's mean squared error is {error:.3g}, and guessing the targets' mean would give {variance:.3g}. "
        "Check the targets' order and units, and the inputs' scale."
    )
