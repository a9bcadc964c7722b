"""How an early-exit classifier does at each of its exits."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.early_exits import Exit, exit_taken
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample


@dataclass(frozen=True)
class ExitScore:
    """How many samples left a model at one of its early exits, and how well they were answered.

    Attributes:
        output: The name of the exit's output.
        threshold: The confidence that a sample needs to leave here. None for the last exit, which takes what is left.
        samples: How many samples left here.
        share: Their share of all samples.
        value: The metric on those samples, or None if there were none.
        value_on_all: The metric on all samples, had they all left here.
    """

    output: str
    threshold: float | None
    samples: int
    share: float
    value: float | None
    value_on_all: float


class ExitCounter:
    def __init__(self, manifest: Manifest) -> None:
        self._exits = manifest.exits
        self._taken = list[Exit]()
        self._records: dict[Exit, list[Any]] = {one: [] for one in self._exits}
        # The model as a metric sees it: one output, that of the exit taken.
        signature = Signature(manifest.signature.inputs, manifest.signature.outputs[:1])
        self.manifest = dataclasses.replace(manifest, signature=signature, exits=())

    def take(self, outputs: Tensors, sample: Sample, metric: Metric) -> Tensors:
        """Note the exit at which this sample leaves, and return that exit's scores as the model's outputs."""
        first = self._exits[0].output
        form = self.manifest.probabilities
        answers = {one: {first: one.scores_in(outputs, as_probabilities=form)} for one in self._exits}
        for one, answer in answers.items():
            self._records[one].append(metric.record(answer, sample))
        self._taken.append(exit_taken(self._exits, outputs))
        return answers[self._taken[-1]]

    def scores(self, metric: Metric) -> tuple[ExitScore, ...]:
        scores = []
        for one, records in self._records.items():
            own = [record for record, taken in zip(records, self._taken, strict=True) if taken == one]
            value = metric.value(own) if own else None
            share = len(own) / len(records)
            scores.append(ExitScore(one.output, one.threshold, len(own), share, value, metric.value(records)))
        return tuple(scores)
