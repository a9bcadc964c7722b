"""The error of a model's outputs against the float model's. It needs no labels, and suits any outputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.metrics import Check, Metric, Parts, tail_step
from ovdeploy.tasks.samples import Sample

# The most parts that one axis is cut into.
_MOST_PARTS = 1024
# With this many parts of like spread, a part's variance is floored at the lower quartile.
_MANY_PARTS = 32
# Two spreads are not alike if one is so many times the other.
_SPREAD_GAP = 100


class OutputError:
    """Measures how far a model's outputs are from the float model's, as squared error over the float model's variance.

    Each part of an output, such as a column, is measured against its own variance across the samples. Otherwise large
    values, such as pixel coordinates, would hide the errors in the scores beside them.
    """

    def __init__(self, outputs: Sequence[TensorSpec], whole: Collection[str] = ()) -> None:
        """Prepare to measure these outputs. Those named in `whole`, such as logits, are not divided into parts."""
        self._specs = {spec.name: spec for spec in outputs}
        self._axes = {spec.name: [] if spec.name in whole else _part_axes(spec) for spec in outputs}
        self._means: dict[str, tuple[int, Array]] = {}

    def reference(self, outputs: Tensors, _: object = None) -> dict[str, tuple[Array, Array]]:
        """Return what `record` needs of one sample's float outputs, and add them to the running means.

        That is each output, with what it adds to each part's variance and sum of squares. Call it once for each sample.
        """
        kept = {}
        for name in self._specs:
            values = np.nan_to_num(outputs[name].astype(np.float64), posinf=0, neginf=0)
            kept[name] = (
                outputs[name],
                np.stack([self._by_part(name, a) for a in (self._spread(name, values), values**2)]),
            )
        return kept

    def record(self, outputs: Tensors, reference: Mapping[str, tuple[Array, Array]]) -> dict[str, Array]:
        """Compare one sample's outputs with the float model's, which the method `reference` has prepared.

        Return, for each output, three rows with a column for each part: the squared error, and what the sample adds to
        the float model's variance and to its sum of squares.
        """
        rows = {}
        for name, (wanted, sizes) in reference.items():
            error = sizes[1]
            if outputs[name].shape == wanted.shape:
                with np.errstate(all="ignore"):
                    squares = np.where(np.isfinite(wanted), np.square(outputs[name] - wanted.astype(np.float64)), 0)
                error = self._by_part(name, squares) if np.isfinite(squares).all() else error
            rows[name] = np.vstack([error, sizes])
        return rows

    def shares(self, records: Sequence[Mapping[str, Array]]) -> dict[str, float]:
        """Return each output's error: 0 if it equals the float model's, and 1 if it is no better than a constant.

        That is the mean over its parts, along the axis where the mean is worst. Beyond 1 a part's share grows slowly,
        so that one part does not hide the rest.
        """
        found = {}
        for name in self._specs:
            error, spread, energy = np.sum([record[name] for record in records], 0)
            shares = error / self._scales(name, spread, energy)
            shares = np.minimum(shares, 1 + np.log(np.maximum(shares, 1)))
            found[name] = max(float(part.mean()) for part in self._split(name, shares))
        return found

    def worst(self, records: Sequence[Mapping[str, Array]]) -> float:
        """Return the error of the output that differs most."""
        return max(self.shares(records).values())

    def between(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> dict[str, float]:
        """Return each output's error between two models' outputs on the same samples."""
        return self.shares(
            [self.record(got, self.reference(wanted)) for wanted, got in zip(reference, outputs, strict=True)]
        )

    def step(self, records: Sequence[Mapping[str, Array]]) -> float:
        """Return what one ruined sample could add to the share of error, in the output with the longest tail."""
        return max(tail_step(np.array([record[name][1].sum() for record in records])) for name in self._specs)

    def largest_share(self, records: Sequence[Mapping[str, Array]]) -> float:
        """Return the most that any one of these samples adds to an output's share of error."""
        largest = 0.0
        for name in self._specs:
            error, spread, energy = np.stack([record[name] for record in records], 1)
            shares = error / self._scales(name, spread.sum(0), energy.sum(0))
            largest = max(largest, *(float(part.mean(0).max()) for part in self._split(name, shares.T)))
        return largest

    def check(self, record_in: Callable[[Any], Mapping[str, Array]] = lambda record: record) -> Check:
        """Return a `Check` that scores how well each part of the outputs, such as a column, matches the float model's.

        `record_in` takes the metric's record of a sample, and returns the piece of it that this object's `record` made.
        """

        def parts(records: Sequence[Mapping[str, Array]]) -> Parts:
            errors = []
            scales = []
            for name in self._specs:
                error, spread, energy = np.stack([record[name] for record in records], 1)
                errors.append(error)
                scales.append(
                    np.broadcast_to(self._scales(name, spread.sum(0), energy.sum(0)) / len(records), error.shape)
                )
            return Parts.of_columns(np.hstack(scales) - np.hstack(errors), np.hstack(scales))

        def name_of(part: int) -> str:
            return [name for output in self._specs for name in self._part_names(output)][part]

        return Check(
            name_of, "agreement", lambda outputs, sample, record: record_in(record), parts, is_of_classes=False
        )

    def _spread(self, name: str, values: Array) -> Array:
        """Return what each element adds to the variance, by Welford's method. A free axis shares one mean."""
        shape = self._specs[name].shape
        free = tuple(
            axis for axis in range(values.ndim) if len(shape) != values.ndim or shape[axis] != values.shape[axis]
        )
        count = math.prod(values.shape[axis] for axis in free)
        own = values.sum(free, keepdims=True)
        seen, mean = self._means.get(name, (0, np.zeros_like(own)))
        if not count or mean.shape != own.shape:
            return np.zeros_like(values)
        step = own / count - mean
        self._means[name] = seen + count, mean + step * count / (seen + count)
        return np.asarray(np.square(values - own / count) + step**2 * seen / (seen + count))

    def _by_part(self, name: str, values: Array) -> Array:
        """Sum an output's values within each of its parts."""
        sums = []
        for axis, starts in self._axes[name]:
            slices = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).sum(1) if values.size else np.zeros(1)
            sums.append(np.add.reduceat(slices, starts) if len(slices) > starts[-1] else np.zeros(len(starts)))
        return np.concatenate(sums) if sums else np.array([values.sum()])

    def _split(self, name: str, values: Array) -> list[Array]:
        """Divide a vector with a value for each part into one vector for each axis."""
        return np.split(values, np.cumsum([len(starts) for _, starts in self._axes[name]][:-1], dtype=int))

    def _scales(self, name: str, spread: Array, energy: Array) -> Array:
        """Return the divisor of each part's squared error in the output `name`: its variance (`spread`), with a floor.

        A part that never varies uses its sum of squares (`energy`).
        """
        return np.concatenate(list(map(_floored, self._split(name, spread), self._split(name, energy))))

    def _part_names(self, name: str) -> list[str]:
        rank = len(self._specs[name].shape)
        places = [
            f"column {n}" if rank <= 2 else f"slice {n} along axis {axis}"
            for axis, starts in self._axes[name]
            for n in starts
        ]
        return [f"{place} of output '{name}'" for place in places] or [f"output '{name}'"]


def _part_axes(spec: TensorSpec) -> list[tuple[int, Array]]:
    """Return how an output is divided into parts: each fixed axis but the batch, with the indices at which parts start.

    Each index is a part of its own, except on a very long axis, where neighbours share one.
    """
    sizes = [(axis, size) for axis, size in enumerate(spec.shape) if axis != spec.batch_axis and size and size > 1]
    return [(axis, np.linspace(0, size, min(size, _MOST_PARTS), endpoint=False).astype(int)) for axis, size in sizes]


def _floored(spread: Array, energy: Array) -> Array:
    """Return the divisor of each part's squared error: its variance (`spread`), raised where that is unusually small.

    A part that never varies uses its sum of squares (`energy`).
    """
    is_live = spread > 1e-12 * energy
    live = np.flatnonzero(is_live)
    order = live[np.argsort(spread[live])]
    scales: Array = energy.copy()
    for alike in np.split(order, np.flatnonzero(spread[order[1:]] > _SPREAD_GAP * spread[order[:-1]]) + 1):
        # A feature that is seldom active has next to no spread, and says little of the rest.
        scales[alike] = np.maximum(spread[alike], spread[alike[len(alike) // 4]] if len(alike) >= _MANY_PARTS else 0)
    floor = np.quantile(scales[live], 0.25 if live.size >= _MANY_PARTS else 0) if live.size else 1e-30
    scales[~is_live] = np.maximum(energy[~is_live], floor)
    return scales


def explained_variance(outputs: Sequence[TensorSpec], name: str = "agreement", whole: Collection[str] = ()) -> Metric:
    """Return a label-free metric of the share of the float model's variance that a model reproduces; 1 is equal.

    The worst of `outputs` counts. Each column is judged by itself, except in the outputs that `whole` names.
    """
    error = OutputError(outputs, whole)
    return Metric(
        name,
        lambda outputs, sample: error.record(outputs, sample.target),
        lambda records: 1 - error.worst(records),
        imitate=error.reference,
        step=error.step,
        largest_change=lambda _, records: error.largest_share(records),
        checks=(error.check(),),
    )


def with_other_outputs(agreement: Metric, others: Sequence[TensorSpec]) -> Metric:
    """Return a metric that is the lower of `agreement` and of how closely the outputs `others` match the float model's.

    With no `others`, return `agreement` itself.
    """
    if not others or (imitate := agreement.imitate) is None:
        return agreement
    error = OutputError(others)

    def own(sample: Sample) -> Sample:
        return dataclasses.replace(sample, target=sample.target[0])

    def on_own_target(check: Check) -> Check:
        return dataclasses.replace(
            check, record=lambda outputs, sample, both: check.record(outputs, own(sample), both[0])
        )

    return Metric(
        agreement.name,
        lambda outputs, sample: (agreement.record(outputs, own(sample)), error.record(outputs, sample.target[1])),
        lambda records: min(agreement.value([r[0] for r in records]), 1 - error.worst([r[1] for r in records])),
        imitate=lambda outputs, sample: (imitate(outputs, sample), error.reference(outputs)),
        checks=(*map(on_own_target, agreement.checks), error.check(lambda both: both[1])),
    )
