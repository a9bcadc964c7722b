"""The one routine that runs a model over data, whether the model is torch, ONNX or IR."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from ovdeploy.data.batching import batches, stack, unstack
from ovdeploy.signature import Signature, Tensors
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
