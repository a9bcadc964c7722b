"""Scores a model on data, whether it is torch, ONNX or IR: by which metric, and sample by sample."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.dataset import Indexed, batches, stack, unstack
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.evaluation.budget import PairedScores
from ovdeploy.imports import import_named
from ovdeploy.modalities.text import warn_of_truncation
from ovdeploy.runtime.sequences import Runner, map_by_length, run_by_length, takes_sequences
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.base import LEAST_FOR_BASELINE, TASKS, Task, no_better_than_guessing
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.metrics import Metric, Unstacked
from ovdeploy.tasks.samples import Corpus, Sample

# Enough to tell classes from sets of labels, and those from numbers to regress.
SAMPLES_TO_SEE = 64
_NEXT_TO_NOTHING = 0.01
_SOUNDS_LIKE_A_COST = re.compile(
    r"(\b|_)(errors?|loss|r?mse|mae|mape|distance|deviance|perplexity)(\b|_)", re.IGNORECASE
)
_TRUTH_FIRST = ("y_true", "targets", "target", "labels", "references")
_OTHER_SPELLINGS = {"accuracy": "top1", "macrof1": "f1", "em": "exact-match"} | {
    f"{name}10": name for name in ("ndcg", "mrr", "recall")
}
_indexes = weakref.WeakKeyDictionary[Runner, dict[Corpus, Array]]()


def resolve_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample], *, lower_is_better: bool = False) -> Metric:
    targets = [sample.target for sample in some if sample.target is not None]
    task = Task.of(manifest).for_labels(targets)
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        if wanted is None:
            wanted = "agreement" if some[0].target is None else task.default_metric(targets)
        metric = _named(wanted, task)
        metric = (not targets and task.without_labels(metric)) or metric
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
        _tell_what_is_not_judged(metric, task)
    else:
        metric = own_metric(wanted, task, lower_is_better=lower_is_better)
    if some[0].target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric if metric.imitate else dataclasses.replace(metric, checks=task.checks(metric, targets))


def accuracy_metric(wanted: Any, manifest: Manifest, some: Sequence[Sample]) -> Metric | None:
    """For a model that is scored by itself. None where the data has no labels, and no metric was asked for."""
    if wanted is None and some[0].target is None:
        return None
    metric = resolve_metric(wanted, manifest, some)
    if metric.imitate and metric.name != "agreement":
        raise InputError(f"The metric {metric.name} needs targets to score one model, and the data has none.")
    if metric.imitate:
        raise InputError("Agreement is between two models: see 'ovdeploy quantize' and 'ovdeploy compare'.")
    return metric


def _tell_what_is_not_judged(metric: Metric, task: Task) -> None:
    names, exits = [spec.name for spec in task.outputs], task.exits
    if len(names) == 1 or task.lists_objects or task.judges_all_outputs or metric.imitate or task.manifest.exits:
        return
    if len(exits) > 1 and metric.is_share:
        journal.warn(
            f"Of {len(exits)} outputs with class scores, only the first, '{exits[0]}', is scored, as predict uses it. "
            "If they are exits, that is the earliest, and the answers that you use may be worse. Pass "
            f"--exit-thresholds to score the exit that each sample takes; to score '{exits[-1]}' alone, make forward "
            "return it first."
        )
    else:
        journal.assume(f"the labels are for the first output, '{names[0]}'; the others are not scored")


def _named(name: str, task: Task) -> Metric:
    known = {"agreement": task.name} | {
        name: owner.name for owner in reversed(TASKS.values()) for name in owner.metrics
    }
    spellings = {re.sub("[-_]", "", name): name for name in known} | _OTHER_SPELLINGS
    name = choose("metric", spellings.get(re.sub("[-_@]", "", name.lower()), name), known)
    if name == "agreement":
        return task.agreement_metric()
    if name not in task.metrics:
        outputs = ", ".join(map(str, task.outputs))
        raise InputError(
            f"The metric {name} is for {known[name]}, and this model's task is '{task.name}', with the outputs "
            f"{outputs}. Choose another task with --task."
        )
    return task.metrics[name](task)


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


def run_over(model: Runner, samples: Iterable[Sample]) -> Iterator[tuple[int, Sample, Tensors]]:
    """Each sample's position, the sample as it is scored, and its outputs. Batching may change the order."""
    for position, sample, outputs in _in_batches(model, samples):
        if sample.corpus:
            sample = dataclasses.replace(sample, context=_index(model, sample.corpus))
        yield position, sample, outputs


def _index(model: Runner, corpus: Corpus) -> Array:
    """A row for each document, made once for as long as the model lives."""
    own = _indexes.setdefault(model, {})
    if corpus not in own:
        documents = map(corpus.encode, range(corpus.count))
        made = map_by_length(model, documents, lambda document, outputs: (corpus.keep(outputs), document.truncated))
        rows, cuts = zip(*journal.track(made, "Embedding the corpus", corpus.count), strict=True)
        warn_of_truncation(cuts, "document(s)")
        own[corpus] = np.stack(rows)
    return own[corpus]


def _in_batches(model: Runner, samples: Iterable[Sample]) -> Iterator[tuple[int, Sample, Tensors]]:
    if takes_sequences(model.signature):
        yield from run_by_length(model, samples)
        return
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
    return [outputs for _, _, outputs in sorted(_in_batches(model, samples), key=lambda row: row[0])]


class Scores:
    """One model's records by sample: the metric's, each check's, and what it answered."""

    def __init__(self, metric: Metric, task: Task | None = None) -> None:
        """With a `task`, each answer is kept too, for the report."""
        self.metric, self._task = metric, task
        self.records: dict[int, Any] = {}
        self.checked: dict[int, list[Any]] = {}
        self.answers: dict[int, Answer] = {}
        # The count of NaNs and infinities in each sample's outputs.
        self.not_finite: dict[int, int] = {}
        self.truncated: dict[int, int] = {}

    def add(self, index: int, outputs: Tensors, sample: Sample, target: Any = None) -> None:
        """`target` takes the place of the sample's own."""
        self.truncated[index] = sample.truncated
        self.not_finite[index] = sum(
            a.size - int(np.count_nonzero(np.isfinite(a))) for a in outputs.values() if a.dtype.kind == "f"
        )
        scored = with_target(sample if target is None else dataclasses.replace(sample, target=target))
        with np.errstate(all="ignore") if self.not_finite[index] else contextlib.nullcontext():
            if self._task:
                self.answers[index] = self._task.answer(outputs, sample, self.metric)
            record = self.records[index] = self.metric.record(outputs, scored)
            self.checked[index] = [check.record(outputs, scored, record) for check in self.metric.checks]

    @property
    def value(self) -> float:
        return self.metric.value([self.records[index] for index in sorted(self.records)])

    def of_checks(self, indices: Iterable[int]) -> list[list[Any]]:
        """For each check, its records of these samples."""
        return [list(records) for records in zip(*(self.checked[index] for index in indices), strict=True)]

    def problem(self) -> str | None:
        """Why the model and the data cannot belong together, as far as these samples can tell."""
        if len(self.records) < LEAST_FOR_BASELINE:
            return None
        for check, records in zip(self.metric.checks, self.of_checks(self.records), strict=True):
            if check.baseline_problem and (found := check.baseline_problem(records)):
                return found
        is_accuracy = self.metric.is_share and self.metric.higher_is_better and not self.metric.imitate
        if is_accuracy and self.value < _NEXT_TO_NOTHING and (self.value >= 0 or self.metric.is_gradual):
            return no_better_than_guessing(f"{self.value:.1%} {self.metric.name}", len(self.records), "about as much")
        return None

    def warn_of_problems(self) -> None:
        warn_of_truncation(self.truncated.values(), "sample(s)")
        if count := np.count_nonzero(list(self.not_finite.values())):
            journal.warn(
                f"The outputs hold NaN or infinity on {count:,} of {len(self.records):,} samples, so the score cannot "
                "be trusted. Check those inputs."
            )
        if found := self.problem():
            journal.warn(found)


class PairedScorer:
    """Scores models beside the float one. Each runs on a sample only once, for as long as it lives."""

    def __init__(
        self, reference: Runner, data: Indexed, metric: Metric, task: Task | None = None, groups: Array | None = None
    ) -> None:
        """`groups` numbers each sample's group, where some samples are related."""
        self.reference, self.data, self.metric, self._task, self._groups = reference, data, metric, task, groups
        self._scores = weakref.WeakKeyDictionary[Runner, Scores]()
        self._imitated: dict[int, Any] = {}

    def baseline(self, indices: Sequence[int]) -> Scores:
        return self._score(self.reference, indices, "Scoring the float model")

    def compare(self, model: Runner, indices: Sequence[int], title: str) -> PairedScores:
        old, new = self.baseline(indices), self._score(model, indices, title)
        return PairedScores(
            self.metric,
            [old.records[index] for index in indices],
            [new.records[index] for index in indices],
            [(old.answers[index], new.answers[index]) for index in indices if index in new.answers],
            None if self._groups is None else self._groups[list(indices)],
            list(zip(old.of_checks(indices), new.of_checks(indices), strict=True)),
            # The float model may have its own, as where it masks scores with -inf.
            sum(new.not_finite[index] > old.not_finite[index] for index in indices),
            indices,
        )

    def _score(self, model: Runner, indices: Sequence[int], title: str) -> Scores:
        scores = self._scores.setdefault(model, Scores(self.metric, self._task))
        missing = [index for index in indices if index not in scores.records]
        scored = journal.track(run_over(model, self.data.subset(missing)), title, len(missing)) if missing else ()
        for position, sample, outputs in scored:
            if self.metric.imitate and model is self.reference:
                self._imitated[missing[position]] = self.metric.imitate(outputs, sample)
            scores.add(missing[position], outputs, sample, self._imitated.get(missing[position]))
        return scores


def with_target(sample: Sample) -> Sample:
    if sample.target is None:
        raise InputError(f"There is no label for {sample.name}, though the first sample has one.")
    return sample
