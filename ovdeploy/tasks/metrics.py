"""What a metric is, and the measures of error that suit any outputs. Other metrics are in their task's module."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.margins import TopClasses
from ovdeploy.tasks.outputs import first_output, softmax  # noqa: F401
from ovdeploy.tasks.samples import Sample

_MOST_PARTS = 1024
# An interval leaves room for about so many more samples, and together those can take no more than a class's score.
_UNSEEN_SAMPLES = 4
# With this many parts of like spread, a part's variance is floored at the lower quartile.
_MANY_PARTS, _SPREAD_GAP = 32, 100


def mean(records: Sequence[Any]) -> float:
    return float(np.mean(records))


@dataclass(frozen=True)
class Parts:
    """Entries by sample and part. A part's score is the sum of its numerators over the sum of its denominators."""

    sample: Array
    part: Array
    numerator: Array
    denominator: Array

    @classmethod
    def of_tallies(cls, records: Sequence[Array]) -> Parts:
        """Each class's F1, from `tally` for each sample."""
        part, hits, wanted, given = np.concatenate(records, axis=1)
        return cls(np.repeat(np.arange(len(records)), [r.shape[1] for r in records]), part, 2 * hits, wanted + given)

    @classmethod
    def none(cls, records: Sequence[Any]) -> Parts:
        """For a check of the baseline alone."""
        return cls.of_columns(*np.zeros((2, len(records), 0)))

    @classmethod
    def of_columns(cls, numerators: Array, denominators: Array) -> Parts:
        """From arrays with a row for each sample and a column for each part."""
        sample, part = np.indices(numerators.shape).reshape(2, -1)
        return cls(sample, part, numerators.ravel(), denominators.ravel())


@dataclass(frozen=True)
class Check:
    """Scores each class or column by itself, since a metric over all of them can hide that one is lost."""

    # What a part is called, and its score.
    part_name: Callable[[int], str]
    score_name: str
    # From one sample's outputs, the sample, and the metric's own record of it.
    record: Callable[[Tensors, Sample, Any], Any]
    parts: Callable[[Sequence[Any]], Parts] = Parts.of_tallies
    # From the float model's records: why its score means nothing, if that is so. Where they show that the labels were
    # misread, as in another order, it raises InputError.
    baseline_problem: Callable[[Sequence[Any]], str | None] | None = None
    # Whether the parts are classes, of which a sample has only a few.
    is_of_classes: bool = True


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
    # The most that one of these samples can move the value, where that may be more than its even share.
    step: Callable[[Sequence[Any]], float] | None = None
    checks: tuple[Check, ...] = ()
    # Whether a sample's share moves by degrees, as SSIM does, and never from right to wrong at once.
    is_gradual: bool = False
    # Set for top-1, whose drop the margins between these classes estimate with less noise.
    top_classes: Callable[[Tensors, Sample], TopClasses] | None = None
    # A label-free metric of the outputs that this one does not read. The budget holds for it too.
    unscored: Metric | None = None
    # For a metric with units of its own: its values for answers that ignore the inputs, from the records of a model.
    guesses: Callable[[Sequence[Any]], Sequence[float]] | None = None


class Unstacked(dict[str, Any]):
    """One sample's part of what a user's own metric gets, where that is a list of dicts and not one array."""


def class_tallies(truth: Array, predicted: Array, count: int) -> list[Array]:
    """For each class: how often it was answered rightly, was the truth, and was answered."""
    return [np.bincount(side, minlength=count) for side in (truth[truth == predicted], truth, predicted)]


def mean_ratio(parts: Array, wholes: Array) -> float:
    return float(np.mean(parts[wholes > 0] / wholes[wholes > 0])) if wholes.any() else math.nan


def rarest_class_step(scores: Array, sizes: Array) -> float:
    """Return how far one sample can move a mean of class scores, through the class that rests on the fewest samples.

    `sizes` has a row for each sample, with how much of each class it holds.
    """
    occurs = sizes.any(0)
    if not occurs.any():
        return 0.0
    sizes = sizes[:, occurs].astype(np.float64)
    # Kish's count: a few large regions outweigh many specks.
    samples = np.square(sizes.sum(0)) / np.square(sizes).sum(0)
    return float(np.max(scores[occurs] / (samples + _UNSEEN_SAMPLES)) / np.count_nonzero(occurs))


def _values_and_target(metric_name: str, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
    """Return the first output and the target as two flat arrays of one length."""
    predicted, target = first_output(outputs).astype(np.float64), np.asarray(sample.target)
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
    def error(outputs: Tensors, sample: Sample) -> float:
        predicted, target = _values_and_target(name, outputs, sample)
        return float(np.mean(np.abs(predicted - target) ** power))

    return Metric(name, error, higher_is_better=False, is_share=False)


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

    return Metric("r2", error_sums, value)


def tally(hits: Array, wanted: Array, given: Array) -> Array:
    """`class_tallies` as rows of class, hits, wanted and given, for only the classes that occur."""
    classes = np.flatnonzero(wanted + given)
    return np.stack([classes, hits[classes], wanted[classes], given[classes]]).astype(np.int64)


class OutputError:
    """The squared error of outputs over the float model's variance across samples, for each part by itself.

    A part is a slice along one fixed axis, such as a column. Over a whole output, pixel coordinates would hide the
    scores beside them. Against the energy, and not the variance, an offset would make a ruined regressor look close.
    """

    def __init__(self, outputs: Sequence[TensorSpec], whole: Collection[str] = ()) -> None:
        """The outputs in `whole` have one unit throughout, as class scores do, and are one part each."""
        self._specs = {spec.name: spec for spec in outputs}
        self._axes = {spec.name: [] if spec.name in whole else _part_axes(spec) for spec in outputs}
        self._means: dict[str, tuple[int, Array]] = {}

    def reference(self, outputs: Tensors, _: object = None) -> dict[str, tuple[Array, Array]]:
        """Call it once for each sample: the float outputs, with what they add to each part's variance and energy."""
        kept = {}
        for name in self._specs:
            values = np.nan_to_num(outputs[name].astype(np.float64), posinf=0, neginf=0)
            kept[name] = (
                outputs[name],
                np.stack([self._by_part(name, a) for a in (self._spread(name, values), values**2)]),
            )
        return kept

    def record(self, outputs: Tensors, reference: Mapping[str, tuple[Array, Array]]) -> dict[str, Array]:
        """For each output, rows of error, variance and energy, with a column for each part."""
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
        """For each output, the mean over its parts, along the axis where that is worst: 0 if equal, 1 if no better
        than a constant. Beyond 1 a part's share grows slowly, so that one part does not hide the rest."""
        found = {}
        for name in self._specs:
            error, spread, energy = np.sum([record[name] for record in records], 0)
            shares = error / self._scales(name, spread, energy)
            shares = np.minimum(shares, 1 + np.log(np.maximum(shares, 1)))
            found[name] = max(float(part.mean()) for part in self._split(name, shares))
        return found

    def worst(self, records: Sequence[Mapping[str, Array]]) -> float:
        return max(self.shares(records).values())

    def between(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> dict[str, float]:
        return self.shares(
            [self.record(got, self.reference(wanted)) for wanted, got in zip(reference, outputs, strict=True)]
        )

    def check(self, record_in: Callable[[Any], Mapping[str, Array]] = lambda record: record) -> Check:
        """`record_in` finds this object's record in the metric's."""

        def parts(records: Sequence[Mapping[str, Array]]) -> Parts:
            errors, scales = [], []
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
        """Each element's part in the variance, by Welford's method. Elements along a free axis share one mean."""
        shape = self._specs[name].shape
        free = tuple(
            axis for axis in range(values.ndim) if len(shape) != values.ndim or shape[axis] != values.shape[axis]
        )
        count, own = math.prod(values.shape[axis] for axis in free), values.sum(free, keepdims=True)
        seen, mean = self._means.get(name, (0, np.zeros_like(own)))
        if not count or mean.shape != own.shape:
            return np.zeros_like(values)
        step = own / count - mean
        self._means[name] = seen + count, mean + step * count / (seen + count)
        return np.asarray(np.square(values - own / count) + step**2 * seen / (seen + count))

    def _by_part(self, name: str, values: Array) -> Array:
        sums = []
        for axis, starts in self._axes[name]:
            slices = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).sum(1) if values.size else np.zeros(1)
            sums.append(np.add.reduceat(slices, starts) if len(slices) > starts[-1] else np.zeros(len(starts)))
        return np.concatenate(sums) if sums else np.array([values.sum()])

    def _split(self, name: str, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([len(starts) for _, starts in self._axes[name]][:-1], dtype=int))

    def _scales(self, name: str, spread: Array, energy: Array) -> Array:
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
    """Each fixed axis, with where its parts start. A long one is cut into runs, so that a record stays small."""
    sizes = [(axis, size) for axis, size in enumerate(spec.shape) if axis != spec.batch_axis and size and size > 1]
    return [(axis, np.linspace(0, size, min(size, _MOST_PARTS), endpoint=False).astype(int)) for axis, size in sizes]


def _floored(spread: Array, energy: Array) -> Array:
    """What each part's error is measured against. One that is the same on every sample has only its size to go by."""
    live = np.flatnonzero(is_live := spread > 1e-12 * energy)
    order = live[np.argsort(spread[live])]
    scales: Array = energy.copy()
    for alike in np.split(order, np.flatnonzero(spread[order[1:]] > _SPREAD_GAP * spread[order[:-1]]) + 1):
        # A feature that is seldom active has next to no spread, and says little of the rest.
        scales[alike] = np.maximum(spread[alike], spread[alike[len(alike) // 4]] if len(alike) >= _MANY_PARTS else 0)
    floor = np.quantile(scales[live], 0.25 if live.size >= _MANY_PARTS else 0) if live.size else 1e-30
    scales[~is_live] = np.maximum(energy[~is_live], floor)
    return scales


def explained_variance(outputs: Sequence[TensorSpec], name: str = "agreement", whole: Collection[str] = ()) -> Metric:
    error = OutputError(outputs, whole)
    return Metric(
        name,
        lambda outputs, sample: error.record(outputs, sample.target),
        lambda records: 1 - error.worst(records),
        imitate=error.reference,
        checks=(error.check(),),
    )


def with_other_outputs(agreement: Metric, others: Sequence[TensorSpec]) -> Metric:
    """The worse of a task's label-free metric and the agreement of the outputs that it does not read."""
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
