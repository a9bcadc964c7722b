"""Scores a model on data, whether it is torch, ONNX or IR: by which metric, and sample by sample."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.dataset import Indexed, batches, stack, unstack
from ovdeploy.errors import InputError, choose, first_few, gist
from ovdeploy.evaluation.budget import PairedScores
from ovdeploy.imports import import_named
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.base import TASKS, Task
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric, Unstacked
from ovdeploy.tasks.samples import Sample

# Enough to tell labels of 0 and 1 from numbers to regress.
SAMPLES_TO_SEE = 16
_MIN_SAMPLES = 20
_SOUNDS_LIKE_A_COST = re.compile(
    r"(\b|_)(errors?|loss|r?mse|mae|mape|distance|deviance|perplexity)(\b|_)", re.IGNORECASE
)
_TRUTH_FIRST = ("y_true", "targets", "target", "labels", "references")


def resolve_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample], *, lower_is_better: bool = False) -> Metric:
    task = Task.of(manifest)
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        if wanted is None:
            targets = [sample.target for sample in some if sample.target is not None]
            wanted = "agreement" if some[0].target is None else task.default_metric(targets)
        metric = _named(wanted, task)
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
        _tell_what_is_not_judged(metric, task)
    else:
        metric = own_metric(wanted, task, lower_is_better=lower_is_better)
    if some[0].target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric


def accuracy_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample]) -> Metric | None:
    """For a model that is scored by itself. None where the data has no labels, and no metric was asked for."""
    if wanted is None and some[0].target is None:
        return None
    metric = resolve_metric(wanted, manifest, some)
    if metric.imitate:
        raise InputError("Agreement is between two models: see 'ovdeploy quantize' and 'ovdeploy compare'.")
    return metric


def _tell_what_is_not_judged(metric: Metric, task: Task) -> None:
    names, exits = [spec.name for spec in task.outputs], task.exits
    if len(names) == 1 or task.lists_objects:
        return
    if metric.imitate:
        others = [name for name in names[1:] if name not in exits]
        if others and task.chooses_classes:
            journal.assume(f"agreement is on the classes, so the metric ignores {first_few(others)}")
    elif len(exits) > 1 and metric.is_share:
        journal.warn(
            f"Of {len(exits)} outputs with class scores, only the first, '{exits[0]}', is scored, as predict uses "
            f"it. If they are exits, that is the earliest: to score '{exits[-1]}', make forward return it first. "
            "'evaluate --exit-thresholds' scores each exit, and 'quantize --metric agreement' holds all to the budget."
        )
    else:
        journal.assume(f"the labels are for the first output, '{names[0]}'; the others are not scored")


def _named(name: str, task: Task) -> Metric:
    known = {"agreement": task.name} | {
        name: owner.name for owner in reversed(TASKS.values()) for name in owner.metrics
    }
    spellings = {re.sub("[-_]", "", name): name for name in known} | {"accuracy": "top1"}
    name = choose("metric", spellings.get(re.sub("[-_]", "", name.lower()), name), known)
    if name == "agreement":
        return task.agreement_metric()
    if name not in task.metrics:
        outputs = ", ".join(map(str, task.outputs))
        raise InputError(
            f"The metric {name} is for {known[name]}, and this model's task is '{task.name}', with the outputs "
            f"{outputs}. Choose another task with --task."
        )
    return task.metrics[name](task)


def near_chance_warning(metric: Metric, records: Sequence[Any]) -> str | None:
    """A message if the score is no better than guessing, as far as these samples can tell."""
    chance, count = metric.chance, len(records)
    if chance is None or count < _MIN_SAMPLES:
        return None
    value = metric.value(records)
    luck = 2 * math.sqrt(chance * (1 - chance) / count)
    if value > chance + max(min(luck, 0.1), min(chance, 0.02), 1 / count):
        return None
    return (
        f"The model scores {value:.1%} {metric.name} on {count:,} samples, and guessing would score {chance:.1%}. "
        "Likely causes: the label order differs from the model's (export with --labels), the normalisation "
        "is wrong (--mean, --std), or the channel order is (--channel-order BGR)."
    )


def own_metric(measure: Any, task: Task, *, lower_is_better: bool) -> Metric:
    """A function of all predictions and targets, or a torchmetrics object. Each sample's outputs are its record."""
    is_object = all(hasattr(measure, method) for method in ("update", "compute", "clone"))
    if isinstance(measure, type) or not callable(measure):
        raise InputError(f"The metric must be a name, a function or a torchmetrics object, not {measure!r}.")
    name = getattr(measure, "__name__", type(measure).__name__)

    def value(records: Sequence[tuple[Any, Any]]) -> float:
        try:
            if is_object:
                return _torchmetrics_value(measure, records)
            arguments = [_stacked(side) for side in zip(*records, strict=True)]
            return float(measure(*(arguments[::-1] if _takes_truth_first(measure) else arguments)))
        except Exception as error:
            raise InputError(
                f"The metric {name} failed with {type(error).__name__}: {gist(error)}. It gets the model's outputs "
                "and the targets of all samples, and must give one number."
            ) from error

    higher = False if lower_is_better else getattr(measure, "higher_is_better", None)
    if higher is None:
        higher = not _SOUNDS_LIKE_A_COST.search(name)
        way = (
            "higher is better for {} (override with --lower-is-better)"
            if higher
            else "lower is better for {}, by its name"
        )
        journal.assume(way.format(name))
    return Metric(name, task.for_own_metric, value, higher, is_share=False)


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Unstacked):
        return list(values)
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.stack(values) if len({np.shape(value) for value in values}) == 1 else list(values)


def _takes_truth_first(function: Any) -> bool:
    with contextlib.suppress(ValueError):
        return next(iter(inspect.signature(function).parameters), "") in _TRUTH_FIRST
    return False


def _torchmetrics_value(original: Any, records: Sequence[tuple[Any, Any]]) -> float:
    # Whoever made the object has loaded torch.
    torch = sys.modules["torch"]

    def tensors(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tensors(item) for key, item in value.items()}
        return [tensors(item) for item in value] if isinstance(value, list) else torch.tensor(value)

    metric = original.clone()
    metric.reset()
    predictions, targets = (_stacked(side) for side in zip(*records, strict=True))
    if isinstance(predictions, list) and not isinstance(predictions[0], dict):
        for prediction, target in records:
            metric.update(tensors(prediction)[None], tensors(target)[None])
    else:
        is_column = getattr(predictions, "shape", ())[1:] == (1,) and np.ndim(targets) == 1
        metric.update(tensors(predictions[:, 0] if is_column else predictions), tensors(targets))
    result = metric.compute()
    return float(result["map"] if isinstance(result, dict) and "map" in result else result)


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
