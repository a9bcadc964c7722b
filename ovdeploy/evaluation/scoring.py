"""Runs a model over data and scores it, whether the model is torch, ONNX or IR."""

from __future__ import annotations

import dataclasses
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed, batches, stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import PairedScores
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample


class Runner(Protocol):
    signature: Signature

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]: ...


def run_over(model: Runner, samples: Iterable[Sample]) -> Iterator[tuple[int, Sample, Tensors]]:
    """Each sample's position, the sample and its outputs. Batching by shape may change the order."""
    waiting: deque[list[tuple[int, Sample]]] = deque()

    def feeds() -> Iterator[Tensors]:
        for group in batches(samples, model.signature):
            waiting.append(group)
            yield stack([sample for _, sample in group])

    for outputs in model.map(feeds()):
        group = waiting.popleft()
        for (position, sample), own in zip(group, unstack(outputs, model.signature, len(group)), strict=True):
            yield position, sample, own


def outputs_in_order(model: Runner, samples: Iterable[Sample]) -> list[Tensors]:
    return [outputs for _, _, outputs in sorted(run_over(model, samples), key=lambda row: row[0])]


class PairedScorer:
    """Scores models beside the float one. Each runs on a sample only once, for as long as it lives."""

    def __init__(self, reference: Runner, data: Indexed, metric: Metric, task: Task | None = None) -> None:
        """With a `task`, each answer is kept too, for the report."""
        self.reference, self.data, self.metric, self._task = reference, data, metric, task
        self._records = weakref.WeakKeyDictionary[Runner, dict[int, Any]]()
        self._answers = weakref.WeakKeyDictionary[Runner, dict[int, Answer]]()
        self._imitated: dict[int, Any] = {}

    def baseline(self, indices: Sequence[int]) -> list[Any]:
        return self._score(self.reference, indices, "Scoring the float model")

    def compare(self, model: Runner, indices: Sequence[int], title: str) -> PairedScores:
        before, after = self.baseline(indices), self._score(model, indices, title)
        old, new = (self._answers.get(side, {}) for side in (self.reference, model))
        return PairedScores(self.metric, before, after, [(old[i], new[i]) for i in indices if i in new])

    def _score(self, model: Runner, indices: Sequence[int], title: str) -> list[Any]:
        records = self._records.setdefault(model, {})
        missing = [index for index in indices if index not in records]
        scored = journal.track(run_over(model, self.data.subset(missing)), title, len(missing)) if missing else ()
        for position, sample, outputs in scored:
            index = missing[position]
            if self._task:
                self._answers.setdefault(model, {})[index] = self._task.answer(outputs, sample, self.metric)
            if self.metric.imitate:
                if model is self.reference:
                    self._imitated[index] = self.metric.imitate(outputs, sample)
                sample = dataclasses.replace(sample, target=self._imitated[index])
            records[index] = self.metric.record(outputs, with_target(sample))
        return [records[index] for index in indices]


def with_target(sample: Sample) -> Sample:
    if sample.target is None:
        raise InputError(f"There is no label for {sample.name}, though the first sample has one.")
    return sample
