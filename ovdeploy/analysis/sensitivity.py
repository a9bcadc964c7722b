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
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

# How much of the untouched model's outputs is kept, to measure the others' error against.
_KEPT_SAMPLES = 1000
_KEPT_VALUES = 32_000_000
# The user is told how long the rest will take, if it is longer than this.
_WORTH_A_NOTE_SECONDS = 60


@dataclass(frozen=True)
class LayerSensitivity:
    """What compressing one layer alone does to the model. Each tuple has the untouched model, then each level.

    Attributes:
        name: The layer's module.
        kind: "convolution", "linear" or "recurrent".
        position: Its place among the layers, in the order in which they run.
        values: The metric at each level.
        drops: The metric lost at each level. Positive is worse.
        output_errors: The squared error of the model's outputs at each level, over their variance.
        together_with: The names of the layers that had to be compressed with it.
    """

    name: str
    kind: str
    position: int
    values: tuple[float, ...]
    drops: tuple[float, ...]
    output_errors: tuple[float, ...]
    together_with: tuple[str, ...]


@dataclass(frozen=True)
class SensitivityResult(Result):
    """How much the model loses when each of its layers is compressed alone.

    Attributes:
        model: The model's name.
        metric: The name of the metric.
        baseline: The metric of the untouched model.
        samples: The number of samples that were scored.
        device: The device that ran the models.
        is_share: Whether the metric is a share from 0 to 1.
        by: What was done to each layer: "element", "filter" or "channel" sparsity, "bits" or "int8".
        levels: The sparsities or bit widths that were tried, after the untouched model's.
        layers: One entry for each layer, the most sensitive first.
        assumptions: What was guessed on the way, as sentences.
        warnings: The warnings that were given, as sentences.
    """

    model: str
    metric: str
    baseline: float
    samples: int
    device: str
    is_share: bool
    by: str
    levels: tuple[Level, ...]
    layers: tuple[LayerSensitivity, ...]
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def level_names(self) -> list[str]:
        """The levels as they are printed, such as "8 bits" or "50%"."""
        spelling = "{:g} bits" if self.by == "bits" else "{:g}%"
        factor = 1 if self.by == "bits" else 100
        return [level if isinstance(level, str) else spelling.format(level * factor) for level in self.levels]


class _OutputErrors:
    """Wraps a metric's `record` to keep the model's outputs on the first samples, while the metric is scored.

    Two models' outputs can then be compared without a second run. Every run over the same data sees its samples in the
    same order.
    """

    def __init__(self, metric: Metric) -> None:
        self._record = metric.record
        self._kept: list[Tensors] = []
        self._room = _KEPT_VALUES

    def record(self, outputs: Tensors, sample: Sample) -> Any:
        """Return the metric's record of one sample, and keep a copy of its outputs while there is room."""
        if self._room > 0 and len(self._kept) < _KEPT_SAMPLES:
            self._kept.append({name: array.copy() for name, array in outputs.items()})
            self._room -= sum(array.size for array in outputs.values())
        return self._record(outputs, sample)

    def take(self) -> list[Tensors]:
        """Return the outputs that were kept in the last run, and make room for the next."""
        kept = self._kept
        self._kept = []
        self._room = _KEPT_VALUES
        return kept


class Scorer:
    """Scores the untouched model once, and then each variant on the same samples."""

    def __init__(self, reference: Engine, data: Indexed, metric: Metric, task: Task, settings: Settings) -> None:
        self._task = task
        self._errors = _OutputErrors(metric)
        self._settings = settings
        self._indices = shuffled(len(data))
        self._signature = reference.signature
        self._scorer = PairedScorer(reference, data, replace(metric, record=self._errors.record))
        # Run in random order, so that the outputs kept are of every class; summed in the data's own.
        self.float_scores = self._scorer.baseline(self._indices)
        self.baseline = self.float_scores.value
        self._float_outputs = self._errors.take()

    def score(
        self, variants: Sequence[Variant], levels: Sequence[Level], order: Sequence[str]
    ) -> list[LayerSensitivity]:
        """Score each variant at each level, and return one entry for each layer.

        `order` has the names of all the layers, in the order in which they run.
        """
        found = []
        started = time.perf_counter()
        for number, variant in enumerate(journal.track(variants, "Trying each layer")):
            columns = [(self.baseline, 0.0, 0.0), *(self._measure(variant, level) for level in levels)]
            values, drops, errors = zip(*columns, strict=True)
            for layer in variant.layers:
                others = tuple(other.name for other in variant.layers if other is not layer)
                sensitivity = LayerSensitivity(
                    name=layer.name,
                    kind=layer.kind,
                    position=order.index(layer.name),
                    values=values,
                    drops=drops,
                    output_errors=errors,
                    together_with=others,
                )
                found.append(sensitivity)
            remaining = (time.perf_counter() - started) * (len(variants) - 1)
            if number == 0 and remaining > _WORTH_A_NOTE_SECONDS:
                journal.note(
                    f"This will take about {math.ceil(remaining / 60)} more minutes on {len(self._indices):,} "
                    "samples; --samples, --levels and --only shorten it"
                )
        return found

    def _measure(self, variant: Variant, level: Level) -> tuple[float, float, float]:
        """Return the metric, the drop and the output error of one variant at one level."""
        engine = Engine(variant.build(level), self._signature, self._settings)
        scores = self._scorer.compare(engine, self._indices, "Scoring")
        outputs = self._errors.take()[: len(self._float_outputs)]
        return scores.achieved, scores.drop, self._task.distance(self._float_outputs[: len(outputs)], outputs)


def most_sensitive_first(layers: Sequence[LayerSensitivity], by: str, task: Task) -> tuple[LayerSensitivity, ...]:
    """Return the layers sorted by the metric that they lose, largest loss first.

    One layer's INT8 drop is below the metric's noise, so there the output error decides. A detector is the exception,
    since its outputs are lists that change their order.
    """

    def harm(layer: LayerSensitivity) -> list[float]:
        """Return a layer's sort key: [mean drop, mean output error], or the reverse where the output error decides."""
        drop, error = np.nan_to_num([np.mean(layer.drops), np.mean(layer.output_errors)], nan=np.inf)
        return [error, drop] if by == "int8" and not isinstance(task, ListsObjects) else [drop, error]

    return tuple(sorted(layers, key=harm, reverse=True))
