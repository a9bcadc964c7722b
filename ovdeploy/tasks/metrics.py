"""What a metric is, and what a check by class or by column is. The metrics themselves are in other modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.margins import TopClasses
from ovdeploy.tasks.samples import Sample


def mean(records: Sequence[Any]) -> float:
    return float(np.mean(records))


@dataclass(frozen=True)
class Parts:
    """What each sample adds to the score of each part, such as a class or a column.

    A part's score is the sum of its numerators over the sum of its denominators.

    Attributes:
        sample: Each entry's sample.
        part: Each entry's part.
        numerator: What each entry adds above the line.
        denominator: What each entry adds below it.
    """

    sample: Array
    part: Array
    numerator: Array
    denominator: Array

    @classmethod
    def of_tallies(cls, records: Sequence[Array]) -> Parts:
        """Return the `Parts` whose scores are each class's F1, from each sample's counts as `tally` packs them."""
        part, hits, wanted, given = np.concatenate(records, axis=1)
        return cls(np.repeat(np.arange(len(records)), [r.shape[1] for r in records]), part, 2 * hits, wanted + given)

    @classmethod
    def of_columns(cls, numerators: Array, denominators: Array) -> Parts:
        """Return the `Parts` of two arrays that have a row for each sample and a column for each part."""
        sample, part = np.indices(numerators.shape).reshape(2, -1)
        return cls(sample, part, numerators.ravel(), denominators.ravel())


@dataclass(frozen=True)
class Check:
    """Scores each class or column by itself, since a metric over all of them can hide that one is lost.

    Attributes:
        part_name: Gives the name of a part, from its index.
        score_name: What a part's score is called.
        record: Makes one sample's record from its outputs, the sample, and the metric's own record of it.
        parts: Turns the records of all samples into their `Parts`.
        baseline_problem: Says, from the float model's records, why its score means nothing, if that is so. It raises
            InputError where they show that the labels were misread, as in another order.
        is_of_classes: Whether the parts are classes, of which a sample has only a few.
        class_count: How many such classes the model has, if that is known.
    """

    part_name: Callable[[int], str]
    score_name: str
    record: Callable[[Tensors, Sample, Any], Any]
    parts: Callable[[Sequence[Any]], Parts] = Parts.of_tallies
    baseline_problem: Callable[[Sequence[Any]], str | None] | None = None
    is_of_classes: bool = True
    class_count: int | None = None

    @classmethod
    def of_baseline(
        cls, record: Callable[[Tensors, Sample, Any], Any], problem: Callable[[Sequence[Any]], str | None]
    ) -> Check:
        """Return a check that scores no class or column, and only tests whether the float model can be trusted.

        `record` summarises one sample. `problem` gets the float model's summaries, and returns a message or None.
        """

        def no_parts(records: Sequence[Any]) -> Parts:
            nothing = np.zeros((len(records), 0))
            return Parts.of_columns(nothing, nothing)

        return cls(
            part_name=str, score_name="", record=record, parts=no_parts, baseline_problem=problem, is_of_classes=False
        )


@dataclass(frozen=True)
class Metric:
    """A measure of accuracy, as a small record for each sample and a value for any set of records.

    That lets two models be compared on the same samples, and on subsets of them.

    Attributes:
        name: What `--metric` and the results call it.
        record: Makes one sample's record from its outputs and the sample.
        value: Computes the metric from records. The default is their mean.
        higher_is_better: False for an error.
        is_share: Whether the value lies from 0 to 1, and is shown as a percentage.
        imitate: For a label-free metric, makes a sample's target from the float model's outputs.
        step: Gives the most that one of these samples can move the value, where that may exceed its even share.
        largest_change: For a squared error, which has no upper limit: gives the most that the change in one sample's
            outputs could cost by itself, from both models' records.
        checks: What is scored by class or by column beside it.
        is_gradual: Whether a sample's share moves by degrees, as SSIM does, and never from right to wrong at once.
        top_classes: For top-1, gives a sample's best classes, whose margins estimate the drop with less noise.
        steadier: Computes from the same records a value that drops about as this one does, with less noise. It only
            steers searches.
        unscored: A label-free metric of the outputs that this one does not read. The budget holds for it too.
        guesses: For a metric with units of its own, gives its values for answers that ignore the inputs.
    """

    name: str
    record: Callable[[Tensors, Sample], Any]
    value: Callable[[Sequence[Any]], float] = mean
    higher_is_better: bool = True
    is_share: bool = True
    imitate: Callable[[Tensors, Sample], Any] | None = None
    step: Callable[[Sequence[Any]], float] | None = None
    checks: tuple[Check, ...] = ()
    is_gradual: bool = False
    largest_change: Callable[[Sequence[Any], Sequence[Any]], float] | None = None
    top_classes: Callable[[Tensors, Sample], TopClasses] | None = None
    unscored: Metric | None = None
    guesses: Callable[[Sequence[Any]], Sequence[float]] | None = None
    steadier: Callable[[Sequence[Any]], float] | None = None


class Unstacked(dict[str, Any]):
    """A dict of one sample's predictions or labels, such as its boxes, for a user's own metric.

    The type marks values that reach the metric as a list of dicts, and are not stacked into one array.
    """


def tail_step(squares: Array) -> float:
    """Estimate how much one badly predicted sample could lower R², from each sample's squared deviation from the mean.

    That is at least 1 / samples. It is more for heavy-tailed data, since quantization clips the extreme samples.
    """
    total = float(squares.sum())
    kurtosis = len(squares) * float(squares @ squares) / total**2 if total > 0 else 0.0
    return max(kurtosis / 2, 1.0) / len(squares)
