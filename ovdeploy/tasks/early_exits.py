"""Early-exit classifiers: a sample is answered by the first output that is sure enough of it."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.outputs import softmax


@dataclass(frozen=True)
class Exit:
    """One exit of an early-exit classifier, as a manifest stores it.

    Attributes:
        output: The name of the output with its class scores.
        threshold: The top probability from which it answers. None for the last exit, which takes whatever is left.
        probabilities: Whether that output has been through a softmax or a sigmoid.
    """

    output: str
    threshold: float | None
    probabilities: bool

    def is_sure(self, outputs: Tensors) -> bool:
        """Return whether this exit is sure enough to answer for one sample."""
        shares = self.scores_in(outputs, as_probabilities=True)
        surest = max(shares.max(), 1 - shares.max() if shares.size == 1 else 0)
        return self.threshold is None or bool(surest >= self.threshold)

    def scores_in(self, outputs: Tensors, *, as_probabilities: bool) -> Array:
        """Return this exit's output, converted to probabilities if `as_probabilities` and otherwise to logits."""
        scores = outputs[self.output]
        if self.probabilities == as_probabilities:
            return scores
        if as_probabilities:
            # A single score is that of class 1 against class 0.
            shares = softmax(np.append(0, scores))[1:] if scores.size == 1 else softmax(scores.ravel())
            return shares.reshape(scores.shape)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(scores) - (np.log1p(-scores) if scores.size == 1 else 0))


def exit_taken(exits: Sequence[Exit], outputs: Tensors) -> Exit:
    """Return the first exit that is sure enough to answer for one sample."""
    return next(one for one in exits if one.is_sure(outputs))


def exits_of(
    outputs: Sequence[TensorSpec],
    names: Sequence[str],
    thresholds: float | Sequence[float],
    probabilities: Mapping[str, bool],
) -> tuple[Exit, ...]:
    """Return an `Exit` for each of `names`, with the user's confidence threshold; the last exit has none.

    Raise InputError if there are fewer than two exits, or if the thresholds do not fit them.

    Args:
        outputs: All of the model's outputs.
        names: The outputs that could each be the answer, the earliest first.
        thresholds: One for each exit but the last, or one for all.
        probabilities: Whether each output has been through a softmax or a sigmoid.
    """
    if len(names) < 2:
        raise InputError(
            "--exit-thresholds needs a model that returns class scores for each exit, the earliest first; this "
            f"one gives {', '.join(map(str, outputs))}. Make forward return them all, and export again."
        )
    if others := [spec.name for spec in outputs if spec.name not in names]:
        journal.assume(f"the exits are {first_few(names)}, and not {first_few(others)}, whose shapes differ")
    limits = [*_checked(thresholds, names), None]
    return tuple(Exit(name, limit, probabilities[name]) for name, limit in zip(names, limits, strict=True))


def _checked(thresholds: Any, exits: Sequence[str]) -> list[float]:
    """Return a threshold for each exit but the last, or raise InputError if the given ones do not fit."""
    given = list(thresholds) if hasattr(thresholds, "__iter__") else [thresholds]
    if not all(isinstance(value, numbers.Real) and 0 <= float(value) <= 1 for value in given):
        raise InputError(f"An exit threshold is a probability from 0 to 1, such as 0.9; got {thresholds!r}.")
    if len(given) not in (1, len(exits) - 1):
        raise InputError(
            f"The model has {len(exits)} exits ({first_few(exits)}), and {len(given)} thresholds were given. Give "
            "one for each exit but the last, which takes what is left, or one for all."
        )
    if len(given) == 1:
        given *= len(exits) - 1
    return [float(value) for value in given]
