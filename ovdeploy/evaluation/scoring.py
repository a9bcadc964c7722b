"""Scores a model on data, whether it is torch, ONNX or IR, sample by sample."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed, batches, stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.kept_outputs import keep_outputs, with_kept_outputs
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.modalities.text import warn_of_truncation
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.sequences import Runner, map_by_length, run_by_length, takes_sequences
from ovdeploy.runtime.towers import LazyTower, towers_of
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.baselines import LEAST_FOR_BASELINE, no_better_than_guessing
from ovdeploy.tasks.changes import Answer
from ovdeploy.tasks.margins import TopClasses
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.reporting import hidden_change, reporter_of
from ovdeploy.tasks.samples import Corpus, Sample

_NEXT_TO_NOTHING = 0.01
_indexes = weakref.WeakKeyDictionary[Runner, dict[Corpus, Array]]()
_indexes_by_tower = weakref.WeakKeyDictionary[Corpus, dict[Hashable, Array]]()


def run_over(
    model: Runner, samples: Iterable[Sample], float_model: Runner | None = None
) -> Iterator[tuple[int, Sample, Tensors]]:
    """Run the model on the samples, and yield each one's position, itself and its outputs, in any order.

    A graph that was compiled alone, as in a search, has the further towers of `float_model`, which it left unchanged.
    """
    towers = {**(towers_of(float_model) if float_model else {}), **towers_of(model)}
    for position, sample, outputs in _in_batches(model, samples):
        if corpus := sample.corpus:
            index = _index_by_tower(towers, corpus.tower, corpus) if corpus.tower else _index(model, corpus)
            sample = dataclasses.replace(sample, context=index)
        yield position, sample, outputs


def _index(model: Runner, corpus: Corpus) -> Array:
    """Return the model's vector for each document of the corpus. They are computed once for each model."""
    own = _indexes.setdefault(model, {})
    if corpus not in own:
        documents = map(corpus.encode, range(corpus.count))
        made = map_by_length(
            with_kept_outputs(model), documents, lambda document, outputs: (corpus.keep(outputs), document.truncated)
        )
        rows, cuts = zip(*journal.track(made, "Embedding the corpus", corpus.count), strict=True)
        warn_of_truncation(cuts, "document(s)")
        own[corpus] = np.stack(rows)
    return own[corpus]


def _index_by_tower(towers: Mapping[str, LazyTower], name: str, corpus: Corpus) -> Array:
    """Return the named tower's vector for each document of the corpus. Models that have the same tower share them."""
    if name not in towers:
        raise InputError(f"Scoring this data takes a {name} tower, and the model was loaded without one.")
    tower = towers[name]
    if tower.identity is None:
        return _index(tower.engine, corpus)
    own = _indexes_by_tower.setdefault(corpus, {})
    if tower.identity not in own:
        if isinstance(tower.engine, Engine):
            keep_outputs(tower.engine, tower.identity)
        own[tower.identity] = _index(tower.engine, corpus)
    return own[tower.identity]


def outputs_with_documents(model: Runner, samples: Sequence[Sample]) -> list[Tensors]:
    """Return each sample's outputs in order, with a further tower's on the first document that came with the sample.

    That is an image's vector with its caption's. For most samples it is the same as `outputs_in_order`.
    """
    outputs = outputs_in_order(model, samples)
    for name, tower in towers_of(model).items():
        documents = own_documents(samples, name)
        if len(documents) == len(samples):
            outputs = [own | more for own, more in zip(outputs, outputs_in_order(tower.engine, documents), strict=True)]
    return outputs


def own_documents(samples: Iterable[Sample], tower: str) -> list[Sample]:
    """Return the first document that came with each sample, if it has one for the named tower, as a sample of that."""
    return [
        Sample.of(sample.corpus.encode(sample.documents[0]), None, sample.name)
        for sample in samples
        if sample.corpus and sample.corpus.tower == tower and sample.documents
    ]


def _in_batches(model: Runner, samples: Iterable[Sample]) -> Iterator[tuple[int, Sample, Tensors]]:
    model = with_kept_outputs(model)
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
    """Collects one model's results by sample index: the records of the metric and of its checks, and its answers."""

    def __init__(self, metric: Metric, task: Task | None = None) -> None:
        """Start with no samples. With a `task`, each sample's answer is kept too, for the report."""
        self.metric = metric
        self._reporter = reporter_of(task) if task else None
        self.records: dict[int, Any] = {}
        self.checked: dict[int, list[Any]] = {}
        self.answers: dict[int, Answer] = {}
        # The count of NaNs and infinities in each sample's outputs.
        self.not_finite: dict[int, int] = {}
        self.truncated: dict[int, int] = {}
        self.top_classes: dict[int, TopClasses] = {}
        # Only a comparison of two models fills these.
        self.unscored = Scores(metric.unscored) if metric.unscored else None

    def add(self, index: int, outputs: Tensors, sample: Sample, target: Any = None) -> None:
        """Score one sample's outputs, against `target` if that is given and else against its own label."""
        self.truncated[index] = sample.truncated
        self.not_finite[index] = sum(
            a.size - int(np.count_nonzero(np.isfinite(a))) for a in outputs.values() if a.dtype.kind == "f"
        )
        scored = with_target(sample if target is None else dataclasses.replace(sample, target=target))
        with np.errstate(all="ignore") if self.not_finite[index] else contextlib.nullcontext():
            if self._reporter:
                self.answers[index] = self._reporter.answer(outputs, sample, self.metric)
            if self._reporter and self.metric.top_classes:
                self.top_classes[index] = self.metric.top_classes(outputs, scored)
            record = self.records[index] = self.metric.record(outputs, scored)
            self.checked[index] = [check.record(outputs, scored, record) for check in self.metric.checks]

    def with_unscored(self) -> list[Scores]:
        """Return these scores, and those by each further metric that the budget holds for."""
        return [self, *(self.unscored.with_unscored() if self.unscored else ())]

    @property
    def value(self) -> float:
        return self.metric.value([self.records[index] for index in sorted(self.records)])

    def of_checks(self, indices: Iterable[int]) -> list[list[Any]]:
        """Return, for each of the metric's checks, its records of the samples at `indices`."""
        return [list(records) for records in zip(*(self.checked[index] for index in indices), strict=True)]

    def problem(self) -> str | None:
        """Say why the score means nothing, as when it is no better than guessing; None if it does mean something."""
        is_accuracy = self.metric.is_share and self.metric.higher_is_better and not self.metric.imitate
        if len(self.records) >= LEAST_FOR_BASELINE:
            for check, records in zip(self.metric.checks, self.of_checks(self.records), strict=True):
                if check.baseline_problem and (found := check.baseline_problem(records)):
                    return found
            if self.metric.imitate and self._has_one_answer:
                return (
                    f"The float model gives the same answer on all {len(self.records):,} samples, so a model that "
                    "always gives it would agree fully. Add samples with other answers, and check the preprocessing "
                    "and the --task."
                )
        if is_accuracy and self.value < _NEXT_TO_NOTHING and (self.value >= 0 or self.metric.is_gradual):
            return no_better_than_guessing(f"{self.value:.1%} {self.metric.name}", len(self.records), "about as much")
        return None

    @property
    def _has_one_answer(self) -> bool:
        answers = [answer.values for answer in self.answers.values()]
        return bool(answers) and all(np.array_equal(answer, answers[0]) for answer in answers)

    def warn_of_problems(self) -> None:
        warn_of_truncation(self.truncated.values(), "sample(s)")
        if count := np.count_nonzero(list(self.not_finite.values())):
            journal.warn(
                f"The outputs hold NaN or infinity on {count:,} of {len(self.records):,} samples, which are scored as "
                "they are. Check those inputs."
            )
        if found := self.problem():
            journal.warn(found)


class PairedScorer:
    """Scores models and the float model on the same samples. Results are cached, so no model runs a sample twice."""

    def __init__(
        self, reference: Runner, data: Indexed, metric: Metric, task: Task | None = None, groups: Array | None = None
    ) -> None:
        """Take the float model and the data. `groups` numbers each sample's group, where some are related."""
        # Its owner may set it to None, or to another engine of the same model, once it has scored every sample.
        self.reference: Runner | None = reference
        self.data = data
        self.metric = metric
        self._task = task
        self._groups = groups
        self._baseline = Scores(metric, task)
        self._scores = weakref.WeakKeyDictionary[Runner, Scores]()
        # The targets that the float model's outputs stand for, by the metric's name and the sample.
        self._imitated: dict[tuple[str, int], Any] = {}

    def baseline(self, indices: Sequence[int], title: str = "Scoring the float model") -> Scores:
        """Return the float model's scores, which cover the samples at `indices`."""
        return self._baseline if self.reference is None else self._score(self.reference, indices, title)

    def unchanged(self, indices: Sequence[int]) -> PairedScores:
        """Return the scores of a model that gives exactly the float model's outputs."""
        baseline = self.baseline(indices)
        return self._paired(baseline, baseline, indices)

    def for_other_model(self, data: Indexed, metric: Metric, task: Task | None) -> PairedScorer:
        """Return a scorer for a model that takes the samples as `data` has them, and whose outputs are read otherwise.

        It shares this one's scores of the reference, which must be complete already.
        """
        other = copy.copy(self)
        other.data = data
        other.metric = metric
        other._task = task
        return other

    def compare(self, model: Runner, indices: Sequence[int], title: str) -> PairedScores:
        return self._paired(self.baseline(indices), self._score(model, indices, title), indices)

    def compare_outputs(
        self, indices: Sequence[int], samples: Sequence[Sample], outputs: Sequence[Tensors]
    ) -> PairedScores:
        """Score outputs that are at hand, one set for each of `samples`, which are those at `indices`."""
        baseline = self.baseline(indices)
        scores = Scores(self.metric, self._task)
        for index, sample, given in zip(indices, samples, outputs, strict=True):
            for own in scores.with_unscored():
                own.add(index, given, sample, self._imitated.get((own.metric.name, index)))
        return self._paired(baseline, scores, indices)

    def _paired(self, old: Scores, new: Scores, indices: Sequence[int]) -> PairedScores:
        answers = [(old.answers[index], new.answers[index]) for index in indices if index in new.answers]
        return PairedScores(
            old.metric,
            before=[old.records[index] for index in indices],
            after=[new.records[index] for index in indices],
            answers=answers,
            groups=None if self._groups is None else self._groups[list(indices)],
            checked=list(zip(old.of_checks(indices), new.of_checks(indices), strict=True)),
            # The float model may have its own, as where it masks scores with -inf.
            not_finite=sum(new.not_finite[index] > old.not_finite[index] for index in indices),
            indices=indices,
            top_classes=[(old.top_classes[i], new.top_classes[i]) for i in indices if i in new.top_classes],
            unscored=self._paired(old.unscored, new.unscored, indices) if old.unscored and new.unscored else None,
            hidden_change=hidden_change(self._task, answers) if self._task and answers else None,
        )

    def _score(self, model: Runner, indices: Sequence[int], title: str) -> Scores:
        is_reference = model is self.reference
        scores = self._baseline if is_reference else self._scores.setdefault(model, Scores(self.metric, self._task))
        missing = [index for index in indices if index not in scores.records]
        running = run_over(model, self.data.subset(missing), self.reference)
        scored = journal.track(running, title, len(missing)) if missing else ()
        for position, sample, outputs in scored:
            for own in scores.with_unscored():
                key = own.metric.name, missing[position]
                if own.metric.imitate and is_reference:
                    self._imitated[key] = own.metric.imitate(outputs, sample)
                own.add(missing[position], outputs, sample, self._imitated.get(key))
        return scores


def with_target(sample: Sample) -> Sample:
    if sample.target is None:
        raise InputError(f"There is no label for {sample.name}, though the first sample has one.")
    return sample
