"""Counts each class's right and wrong answers, for the metrics and checks of every task that has classes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.metrics import Check, Parts
from ovdeploy.tasks.model_facts import ModelFacts, class_name
from ovdeploy.tasks.samples import Sample

# An interval leaves room for about so many more samples, and together those can take no more than a class's score.
_UNSEEN_SAMPLES = 4


def class_tallies(truth: Array, predicted: Array, count: int) -> list[Array]:
    """Return three counts for each class: how often it was answered rightly, was the truth, and was answered."""
    return [np.bincount(side, minlength=count) for side in (truth[truth == predicted], truth, predicted)]


def mean_ratio(parts: Array, wholes: Array) -> float:
    """Return the mean of `parts / wholes` over the classes whose whole is not zero, or NaN if there are none."""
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


def tally(hits: Array, wanted: Array, given: Array) -> Array:
    """Pack each class's counts of right answers, true samples and predictions into one array of four rows.

    The first row is the class index, and the others are the three counts. Classes that never occur have no column.
    """
    classes = np.flatnonzero(wanted + given)
    return np.stack([classes, hits[classes], wanted[classes], given[classes]]).astype(np.int64)


def class_check(
    model: ModelFacts,
    record: Callable[[Tensors, Sample], Any],
    *,
    parts: Callable[[Sequence[Any]], Parts] = Parts.of_tallies,
    baseline_problem: Callable[[Sequence[Any]], str | None] | None = None,
) -> Check:
    """Return a `Check` that scores each class's F1 by itself, to catch a lost class that the overall metric hides.

    `record` summarises one sample's outputs, by default as a `tally`. `parts` turns all those summaries into each
    class's counts. `baseline_problem` may say, from the float model's summaries, why its score cannot be trusted.
    """
    return Check(
        part_name=lambda index: f"class {class_name(model, index)!r}",
        score_name="F1",
        record=lambda outputs, sample, _: record(outputs, sample),
        parts=parts,
        baseline_problem=baseline_problem,
        class_count=model.class_count,
    )
