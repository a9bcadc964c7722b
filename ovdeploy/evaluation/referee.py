"""Scores candidates against the float model, which is run on each sample only once."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError
from ovdeploy.evaluation.drops import PairedScores
from ovdeploy.evaluation.scoring import Runner, run_over
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample


class Referee:
    def __init__(self, reference: Runner, data: Indexed, metric: Metric, manifest: Manifest | None = None) -> None:
        """With a `manifest` to read outputs by, it also notes each answer, for as long as the model lives."""
        self.reference, self.data, self.metric = reference, data, metric
        self._manifest = manifest
        self._answers = weakref.WeakKeyDictionary[Runner, dict[int, Answer]]()
        self.latest: PairedScores | None = None
        self._baseline: dict[int, Any] = {}
        self._imitated: dict[int, Any] = {}

    def baseline(self, indices: Sequence[int]) -> list[Any]:
        self._score(self.reference, indices, self._baseline, "Scoring the float model")
        return [self._baseline[index] for index in indices]

    def compare(self, candidate: Runner, indices: Sequence[int], known: dict[int, Any], title: str) -> PairedScores:
        """`known` holds the candidate's records by index; it is read, and added to."""
        before = self.baseline(indices)
        self._score(candidate, indices, known, title)
        answers = []
        if self._manifest:
            old, new = (self._answers.get(model, {}) for model in (self.reference, candidate))
            answers = [(old[index], new[index]) for index in indices if index in new]
        self.latest = PairedScores(self.metric, before, [known[index] for index in indices], answers)
        return self.latest

    def _score(self, model: Runner, indices: Sequence[int], records: dict[int, Any], title: str) -> None:
        missing = [index for index in indices if index not in records]
        if not missing:
            return
        for position, sample, outputs in journal.track(run_over(model, self.data.subset(missing)), title, len(missing)):
            index = missing[position]
            if self._manifest:
                self._answers.setdefault(model, {})[index] = Task.of(self._manifest).answer(
                    outputs, sample, self.metric
                )
            if self.metric.imitate:
                if model is self.reference:
                    self._imitated[index] = self.metric.imitate(outputs, sample)
                sample = dataclasses.replace(sample, target=self._imitated[index])
            records[index] = self.metric.record(outputs, with_target(sample))


def with_target(sample: Sample) -> Sample:
    if sample.target is None:
        raise InputError(f"There is no label for {sample.name}, though the first sample has one.")
    return sample
