"""A classifier's margins: by how much its top class leads, and so what a changed answer is likely to cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.signature import Array

_CLASSES_KEPT = 8
# Without labels, a model is taken to be at least so sure that its second class is right on only this share of the
# samples. Its own probabilities would understate the cost of a change if it was trained with label smoothing.
ASSUMED_ERROR = 0.02


@dataclass(frozen=True, slots=True)
class TopClasses:
    """One sample's best few classes with their logits, best first, and its true class if that is known."""

    classes: Array
    logits: Array
    truth: int | None = None

    @classmethod
    def of(cls, logits: Array, truth: int | None = None) -> TopClasses:
        """Keep the best few classes of one sample's logits."""
        logits = np.nan_to_num(logits.astype(np.float64), nan=-1e30, posinf=1e30, neginf=-1e30)
        # A stable sort gives ties to the first class, as argmax does.
        classes = np.argsort(-logits, kind="stable")[:_CLASSES_KEPT].copy()
        return cls(classes, logits[classes], truth)

    @property
    def best(self) -> int:
        """The index of the top class."""
        return int(self.classes[0])

    def best_other_than(self, excluded: int) -> int:
        """Return the best class apart from `excluded`."""
        return int(self.classes[1] if self.best == excluded else self.classes[0])

    def lead(self, first: int, second: int) -> float:
        """Return the logit of `first` less that of `second`. A class that was not kept is infinitely far behind."""
        kept = dict(zip(self.classes.tolist(), self.logits.tolist(), strict=True))
        return float(kept.get(first, -math.inf) - kept.get(second, -math.inf))


def _cost_of_change(margins: Array, sharpness: float) -> Array:
    """Return the expected loss of accuracy, from 0 to 1, if the top class gives way to one that it led by each margin.

    The margins are differences of logits. `sharpness` multiplies them, as the inverse of a softmax's temperature.
    """
    return np.asarray(np.tanh(sharpness * margins / 2))


def margins_of(before: TopClasses, after: TopClasses) -> tuple[float, float]:
    """Return two gaps in the float model's logits (`before`) on one sample, both measured from its top class.

    The first is the gap to its second class. The other is the gap to the class that the candidate (`after`) chose, and
    is 0 if the two models agree.
    """
    return before.lead(before.best, before.best_other_than(before.best)), before.lead(before.best, after.best)


def weighted_agreement(records: Sequence[tuple[float, float]]) -> float:
    """Return 1 minus the estimated top-1 accuracy that a candidate's changed answers lose, without using labels.

    Each record is one sample's pair from `margins_of`. A change costs more the surer the float model was.
    """
    over_second, over_answer = np.array(records).T
    return 1 - float(_cost_of_change(over_answer, _sharpness_without_labels(over_second)).mean())


def _sharpness_without_labels(margins: Array) -> float:
    """Return the least factor on the logits, from 1 up, at which the model expects an error of `ASSUMED_ERROR` or less.

    `margins` are each sample's gap between the logits of its two best classes.
    """
    low, high = 0.0, math.log(1e9)
    for _ in range(40):
        middle = (low + high) / 2
        expected_error = (1 - _cost_of_change(margins, math.exp(middle)).mean()) / 2
        low, high = (middle, high) if expected_error > ASSUMED_ERROR else (low, middle)
    return math.exp(high)
