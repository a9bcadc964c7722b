"""Regression: the first output holds one number for each target, and each target has a scale of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import ChecksParts, ChoosesLoss, DecodesInGraph, InferredFromLabels
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.baselines import refuse_swapped_columns
from ovdeploy.tasks.graph_decoding import Decoded, plain_values
from ovdeploy.tasks.metrics import Check, Metric, Parts, tail_step
from ovdeploy.tasks.model_facts import class_name
from ovdeploy.tasks.output_error import explained_variance
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction, prediction_of
from ovdeploy.tasks.samples import Sample, are_binary

_MOST_TARGETS = 4096


class Regression(Task, InferredFromLabels, ChecksParts, ChoosesLoss, DecodesInGraph):
    """Gives each sample a number for each target."""

    name = "regression"
    needs = f"a first output with a fixed count of up to {_MOST_TARGETS:,} numbers for each sample"
    decodes_first_output = True
    metrics: ClassVar = {
        **Task.metrics,
        "r2": lambda task: Metric("r2", task.values_and_targets, _mean_r2, step=_step, largest_change=_largest_change),
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and 0 < _width(outputs[0]) <= _MOST_TARGETS

    @property
    def class_count(self) -> int | None:
        """The number of targets, which --labels names as it does a classifier's classes."""
        return _width(self.outputs[0])

    def fits(self, targets: Sequence[Any]) -> bool:
        return self.manifest.task_known or (self._are_values(targets) and not are_binary(targets))

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        values = first_output(outputs).ravel()
        return prediction_of(self.manifest, np.arange(values.size), values, values=values)

    def values_and_targets(self, outputs: Tensors, sample: Sample) -> Array:
        """Return one sample's record: a row of the model's numbers, and a row of their targets."""
        values = first_output(outputs).ravel()
        target = np.asarray(sample.target)
        if not self._are_values([target]):
            raise InputError(
                f"The model gives {values.size} number(s), and the target of {sample.name} is "
                f"{format_shape(target.shape)} {target.dtype}. Give one number for each; in a table, with "
                "--label-column A,B."
            )
        return np.stack([values, target.ravel()]).astype(np.float64)

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return plain_values(self.manifest, outputs)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "r2"

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        if not self._are_values(targets):
            return ()
        return (
            Check(
                part_name=lambda index: f"target {class_name(self.manifest, index)!r}",
                score_name="R²",
                record=lambda outputs, sample, _: self.values_and_targets(outputs, sample),
                parts=_target_parts,
                baseline_problem=self._baseline_problem if metric.name in self.metrics else None,
                is_of_classes=False,
            ),
        )

    def agreement_metric(self) -> Metric:
        return explained_variance(self.outputs)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        return "mse"

    def _baseline_problem(self, records: Sequence[Array]) -> str | None:
        """Return a message if the float model only guesses. Raise InputError if the targets' columns are swapped."""
        errors, spreads = (side.sum(0) for side in _squares(records))
        missed = np.flatnonzero((errors >= spreads) & (spreads > 0))
        values, targets = np.stack(records, 1)[..., missed]
        # The squared error of each such output against each such target.
        crossed = np.square(values).sum(0)[:, None] + np.square(targets).sum(0) - 2 * values.T @ targets
        refuse_swapped_columns(self.manifest, missed, crossed < spreads[missed] / 2)
        return _guessing(records)

    def _are_values(self, targets: Sequence[Any]) -> bool:
        """Return whether each of these labels has a number for every target."""
        return all(y.dtype.kind in "iubf" and y.size == self.class_count for y in map(np.asarray, targets))


def _width(output: TensorSpec) -> int:
    """Return how many numbers an output has for each sample, or 0 if that is not fixed."""
    return math.prod(size or 0 for axis, size in enumerate(output.shape) if axis != output.batch_axis)


def _squares(records: Sequence[Array]) -> tuple[Array, Array]:
    """Return two arrays of [samples, targets]: the model's squared errors, and the targets' squared deviations.

    A deviation is from that target's mean. Both arrays are 0 for a target that never varies.
    """
    values, targets = np.stack(records, 1)
    varies = ~(np.ptp(targets, axis=0) == 0)
    return np.square(values - targets) * varies, np.square(targets - targets.mean(0)) * varies


def _r2(records: Sequence[Array]) -> Array:
    """Return the R² of each target that varies."""
    errors, spreads = (side.sum(0) for side in _squares(records))
    return np.asarray(1 - errors[spreads != 0] / spreads[spreads != 0])


def _mean_r2(records: Sequence[Array]) -> float:
    each = _r2(records)
    return float(each.mean()) if each.size else math.nan


def _step(records: Sequence[Array]) -> float:
    """Return what one ruined sample could cost of the mean R²."""
    return float(np.mean([tail_step(squares) for squares in _squares(records)[1].T]))


def _largest_change(before: Sequence[Array], after: Sequence[Array]) -> float:
    """Return the largest squared change in one sample's outputs, as a share of the targets' whole spread."""
    spreads = _squares(before)[1].sum(0)
    varies = spreads > 0
    changes = np.square(np.stack(after)[:, 0] - np.stack(before)[:, 0])
    return float((changes[:, varies] / spreads[varies]).mean(1).max()) if varies.any() else math.inf


def _target_parts(records: Sequence[Array]) -> Parts:
    """Return what each sample adds to the numerator and the denominator of each target's R²."""
    errors, spreads = _squares(records)
    return Parts.of_columns(spreads - errors, spreads)


def _guessing(records: Sequence[Array]) -> str | None:
    """Return a message if the model is no better than guessing each target's mean."""
    each = _r2(records)
    if not each.size or not np.median(each) <= 0:
        return None
    return (
        f"The model has an R² of {np.median(each):.3g} on {len(records):,} samples, and guessing the mean would have "
        "0. Likely causes: the targets are in other units or another order than in training, or the inputs are "
        "scaled differently."
    )
