"""What a metric is, and the measures of error that suit any outputs. Other metrics are in their task's module."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, format_shape
from ovdeploy.tasks.samples import Sample

# Larger outputs are centred as a whole, so that a record stays small.
_CENTRED_BY_ELEMENT = 4096


def mean(records: Sequence[Any]) -> float:
    return float(np.mean(records))


@dataclass(frozen=True)
class Metric:
    """Records are kept by sample so that two models can be compared on the same samples, and on subsets."""

    name: str
    record: Callable[[Tensors, Sample], Any]
    value: Callable[[Sequence[Any]], float] = mean
    higher_is_better: bool = True
    # The value lies in 0–1, and is shown as a percentage.
    is_share: bool = True
    # Set for a label-free metric: makes a sample's target from the float model's outputs.
    imitate: Callable[[Tensors, Sample], Any] | None = None
    # The most that one of these samples can move the value, where that is not its even share.
    step: Callable[[Sequence[Any]], float] | None = None
    # What guessing would score, where that is known.
    chance: float | None = None


class Unstacked(dict[str, Any]):
    """One sample's part of what a user's own metric gets, where that is a list of dicts and not one array."""


def first_output(outputs: Tensors) -> Array:
    return next(iter(outputs.values()))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    shares: Array = powers / powers.sum(-1, keepdims=True)
    return shares


def class_tallies(truth: Array, predicted: Array, count: int) -> list[Array]:
    """For each class: how often it was answered rightly, was the truth, and was answered."""
    return [np.bincount(side, minlength=count) for side in (truth[truth == predicted], truth, predicted)]


def mean_ratio(parts: Array, wholes: Array) -> float:
    return float(np.mean(parts[wholes > 0] / wholes[wholes > 0])) if wholes.any() else math.nan


def mean_error(name: str, power: int) -> Metric:
    def error(outputs: Tensors, sample: Sample) -> float:
        predicted, target = first_output(outputs).astype(np.float64), np.asarray(sample.target)
        if predicted.size != target.size or target.dtype.kind not in "iubf":
            raise InputError(
                f"{name} compares the output, of shape {format_shape(predicted.shape)}, with a target of the "
                f"same size; that of {sample.name} has shape {format_shape(target.shape)}. Choose a --metric."
            )
        return float(np.mean(np.abs(predicted.ravel() - target.ravel()) ** power))

    return Metric(name, error, higher_is_better=False, is_share=False)


@dataclass(frozen=True)
class Gap:
    """One output on one sample."""

    error: float
    energy: float
    totals: Array
    size: int


def gaps(reference: Tensors, outputs: Tensors) -> dict[str, Gap]:
    found = {}
    for name, array in reference.items():
        wanted = array.astype(np.float64).ravel()
        energy = float(wanted @ wanted)
        error = np.square(outputs[name].ravel() - wanted).sum() if outputs[name].shape == array.shape else np.nan
        totals = wanted if wanted.size <= _CENTRED_BY_ELEMENT else wanted.sum(keepdims=True)
        found[name] = Gap(float(error) if np.isfinite(error) else energy, energy, totals, wanted.size)
    return found


def unexplained_by_output(records: Sequence[dict[str, Gap]]) -> dict[str, float]:
    """Each output's squared error over the reference's variance: 0 if equal, 1 if no better than its mean.

    The variance, not the energy, because a constant offset would make a ruined regressor look close.
    """
    shares = {}
    for name in records[0]:
        rows = [record[name] for record in records]
        energy, size = sum(row.energy for row in rows), sum(row.size for row in rows)
        if all(row.totals.size == row.size == rows[0].size for row in rows):
            of_the_mean = np.square(np.sum([row.totals for row in rows], 0)).sum() / len(rows)
        else:
            of_the_mean = sum(row.totals.sum() for row in rows) ** 2 / size
        # An output that is the same on every sample has only its size to go by.
        variance = energy - of_the_mean if energy - of_the_mean > 1e-12 * energy else energy
        shares[name] = float(np.nan_to_num(sum(row.error for row in rows) / max(variance, 1e-30), nan=1.0))
    return shares


def unexplained(records: Sequence[dict[str, Gap]]) -> float:
    return float(np.mean(list(unexplained_by_output(records).values())))


def explained_variance() -> Metric:
    return Metric(
        "agreement",
        lambda outputs, sample: gaps(sample.target, outputs),
        lambda records: 1 - unexplained(records),
        imitate=lambda outputs, _: outputs,
        step=lambda _: 0.0,
    )
