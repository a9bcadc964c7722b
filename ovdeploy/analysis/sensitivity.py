"""Scores each variant of a model beside the untouched one."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.analysis.variants import Level, Variant
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.results import Result
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

# How much of the untouched model's outputs is kept, to measure the others' error against.
_KEPT_SAMPLES, _KEPT_VALUES = 1000, 32_000_000
_WORTH_A_NOTE_SECONDS = 60


@dataclass(frozen=True)
class LayerSensitivity:
    """One entry for each level, the untouched model first."""

    name: str
    kind: str
    # Its place among the layers, in the order they run.
    position: int
    values: tuple[float, ...]
    # Positive is worse.
    drops: tuple[float, ...]
    # The squared error of the model's outputs, over their variance.
    output_errors: tuple[float, ...]
    # The layers that had to be compressed with it.
    together_with: tuple[str, ...]


@dataclass(frozen=True)
class SensitivityResult(Result):
    model: str
    metric: str
    baseline: float
    samples: int
    device: str
    is_share: bool
    by: str
    levels: tuple[Level, ...]
    # The most sensitive first.
    layers: tuple[LayerSensitivity, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def level_names(self) -> list[str]:
        spelling = "{:g} bits" if self.by == "bits" else "{:g}%"
        factor = 1 if self.by == "bits" else 100
        return [level if isinstance(level, str) else spelling.format(level * factor) for level in self.levels]


class _OutputErrors:
    """Keeps some of each model's outputs while the metric is scored, which saves a second run.

    Every run over the same data sees its samples in the same order.
    """

    def __init__(self, metric: Metric) -> None:
        self._record = metric.record
        self._kept: list[Tensors] = []
        self._room = _KEPT_VALUES

    def record(self, outputs: Tensors, sample: Sample) -> Any:
        if self._room > 0 and len(self._kept) < _KEPT_SAMPLES:
            self._kept.append({name: array.copy() for name, array in outputs.items()})
            self._room -= sum(array.size for array in outputs.values())
        return self._record(outputs, sample)

    def take(self) -> list[Tensors]:
        """The outputs of the last run."""
        kept, self._kept, self._room = self._kept, [], _KEPT_VALUES
        return kept


class Scorer:
    def __init__(self, reference: Engine, data: Indexed, metric: Metric, task: Task, settings: Settings) -> None:
        self._task = task
        self._errors, self._settings, self._indices = _OutputErrors(metric), settings, shuffled(len(data))
        self._scorer = PairedScorer(reference, data, replace(metric, record=self._errors.record))
        # Run in random order, so that the outputs kept are of every class; summed in the data's own.
        self.float_scores = self._scorer.baseline(self._indices)
        self.baseline, self._float_outputs = self.float_scores.value, self._errors.take()

    def score(
        self, variants: Sequence[Variant], levels: Sequence[Level], order: Sequence[str]
    ) -> list[LayerSensitivity]:
        """`order` names the layers as they run."""
        found, started = [], time.perf_counter()
        for number, variant in enumerate(journal.track(variants, "Trying each layer")):
            columns = [(self.baseline, 0.0, 0.0), *(self._measure(variant, level) for level in levels)]
            values, drops, errors = zip(*columns, strict=True)
            for layer in variant.layers:
                others = tuple(other.name for other in variant.layers if other is not layer)
                position = order.index(layer.name)
                found.append(LayerSensitivity(layer.name, layer.kind, position, values, drops, errors, others))
            remaining = (time.perf_counter() - started) * (len(variants) - 1)
            if number == 0 and remaining > _WORTH_A_NOTE_SECONDS:
                journal.note(
                    f"This will take about {math.ceil(remaining / 60)} more minutes on {len(self._indices):,} "
                    "samples; --samples, --levels and --only shorten it"
                )
        return found

    def _measure(self, variant: Variant, level: Level) -> tuple[float, float, float]:
        engine = Engine(variant.build(level), self._scorer.reference.signature, self._settings)
        scores = self._scorer.compare(engine, self._indices, "Scoring")
        outputs = self._errors.take()[: len(self._float_outputs)]
        return scores.achieved, scores.drop, self._task.distance(self._float_outputs[: len(outputs)], outputs)


def most_sensitive_first(layers: Sequence[LayerSensitivity], by: str, task: Task) -> tuple[LayerSensitivity, ...]:
    """By the metric lost. One layer's INT8 drop is below the metric's noise, so there the output error decides.

    Not for a detector, whose outputs are lists that change their order.
    """

    def harm(layer: LayerSensitivity) -> list[float]:
        drop, error = np.nan_to_num([np.mean(layer.drops), np.mean(layer.output_errors)], nan=np.inf)
        return [error, drop] if by == "int8" and not task.lists_objects else [drop, error]

    return tuple(sorted(layers, key=harm, reverse=True))
