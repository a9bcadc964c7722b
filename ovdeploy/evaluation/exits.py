"""Early-exit classifiers: a sample leaves at the first output that is sure enough of it."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.bundle.graph import ends_in_probabilities
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Metric, softmax
from ovdeploy.tasks.samples import Sample


@dataclass(frozen=True)
class ExitScore:
    output: str
    # None for the last exit, which takes whatever is left.
    threshold: float | None
    samples: int
    share: float
    # The metric on the samples that left here, if any did; and on all, had they all left here.
    value: float | None
    value_on_all: float


class Exits:
    def __init__(self, model: ov.Model, manifest: Manifest, thresholds: float | Sequence[float]) -> None:
        outputs, names = manifest.signature.outputs, Task.of(manifest).exits
        found = {spec.name: index for index, spec in enumerate(outputs) if spec.name in names}
        if len(found) < 2:
            raise InputError(
                "--exit-thresholds needs a model that returns class scores for each exit, the earliest first; this "
                f"one gives {', '.join(map(str, outputs))}. Make forward return them all, and export again."
            )
        if others := [spec.name for spec in outputs if spec.name not in found]:
            journal.assume(f"the exits are {first_few(found)}, and not {first_few(others)}, whose shapes differ")
        self._thresholds = dict(zip(found, [*_checked(thresholds, list(found)), None], strict=True))
        self._gives_probabilities = {name: ends_in_probabilities(model, index) for name, index in found.items()}
        self._gives_probabilities[outputs[0].name] = manifest.probabilities
        self._records: dict[str, list[Any]] = {name: [] for name in found}
        self._taken: list[str] = []
        # The model as a metric sees it: one output, that of the exit taken.
        self.manifest = dataclasses.replace(manifest, signature=Signature(manifest.signature.inputs, outputs[:1]))

    def take(self, outputs: Tensors, sample: Sample, metric: Metric) -> Tensors:
        """The scores of the exit at which this sample leaves."""
        first = self.manifest.signature.outputs[0].name
        answers = {name: {first: self._like_the_first(name, outputs[name])} for name in self._thresholds}
        for name, answer in answers.items():
            self._records[name].append(metric.record(answer, sample))
        self._taken.append(next(name for name in answers if self._is_sure(name, outputs[name])))
        return answers[self._taken[-1]]

    def scores(self, metric: Metric) -> tuple[ExitScore, ...]:
        scores = []
        for name, records in self._records.items():
            own = [record for record, taken in zip(records, self._taken, strict=True) if taken == name]
            value, share = metric.value(own) if own else None, len(own) / len(records)
            scores.append(ExitScore(name, self._thresholds[name], len(own), share, value, metric.value(records)))
        return tuple(scores)

    def _is_sure(self, name: str, scores: Array) -> bool:
        threshold, shares = self._thresholds[name], self._probabilities(name, scores)
        return threshold is None or bool(max(shares.max(), 1 - shares.max() if shares.size == 1 else 0) >= threshold)

    def _probabilities(self, name: str, scores: Array) -> Array:
        if self._gives_probabilities[name]:
            return scores
        # A single score is that of class 1 against class 0.
        shares = softmax(np.append(0, scores))[1:] if scores.size == 1 else softmax(scores.ravel())
        return shares.reshape(scores.shape)

    def _like_the_first(self, name: str, scores: Array) -> Array:
        """--softmax changes only the first output, and a metric expects one form."""
        if self._gives_probabilities[name] == self.manifest.probabilities:
            return scores
        if self.manifest.probabilities:
            return self._probabilities(name, scores)
        with np.errstate(divide="ignore"):
            logits: Array = np.log(scores) - (np.log1p(-scores) if scores.size == 1 else 0)
        return logits


def _checked(thresholds: Any, exits: Sequence[str]) -> list[float]:
    given = list(thresholds) if hasattr(thresholds, "__iter__") else [thresholds]
    if not all(isinstance(value, numbers.Real) and 0 <= float(value) <= 1 for value in given):
        raise InputError(f"An exit threshold is a probability from 0 to 1, such as 0.9; got {thresholds!r}.")
    if len(given) not in (1, len(exits) - 1):
        raise InputError(
            f"The model has {len(exits)} exits ({first_few(exits)}), and {len(given)} thresholds were given. Give "
            "one for each exit but the last, which takes what is left, or one for all."
        )
    return [float(value) for value in given] * (len(exits) - 1 if len(given) == 1 else 1)
