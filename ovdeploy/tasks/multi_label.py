"""Multi-label classification: the first output scores each label by itself, through a sigmoid."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesLoss,
    ConvertsLabels,
    Decides,
    DecodesInGraph,
    InferredFromLabels,
    ReportsChanges,
)
from ovdeploy.tasks.array_ops import NUMPY
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.baselines import no_better_than_guessing, refuse_swapped_columns
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.class_metrics import class_check, mean_ratio
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.tasks.graph_decoding import Decoded, labels_that_apply
from ovdeploy.tasks.judging import beside_other_outputs
from ovdeploy.tasks.metrics import Check, Metric, Parts
from ovdeploy.tasks.model_facts import class_title
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction, prediction_of
from ovdeploy.tasks.reporting import class_changes, largest_changes
from ovdeploy.tasks.samples import LabelSet, Sample, are_binary
from ovdeploy.tasks.scores import label_probabilities

# The probability from which a label applies.
_THRESHOLD = 0.5
# So many samples show the form of the data's labels.
_LABELS_SEEN = 64
# An output belongs to another label if it follows that so closely, and the label applies to so many samples.
_PLAIN_CORRELATION = 0.6
_LEAST_TO_MATCH = 8


class MultiLabel(
    Task, InferredFromLabels, ConvertsLabels, ChecksParts, ChoosesLoss, ReportsChanges, Decides, DecodesInGraph
):
    """Gives each sample every label whose probability reaches a threshold."""

    name = "multi-label"
    needs = "a first output with one score for each label"
    label_type = LabelSet
    decodes_first_output = True
    metrics: ClassVar = {
        "f1": lambda task: Metric("f1", task.scores_and_truth, _macro_f1, step=_rarest_step),
        "map": lambda task: Metric("map", task.scores_and_truth, _mean_average_precision, step=_rarest_step),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return Classification.accepts(outputs) and len(outputs[0].shape) > 1 and outputs[0].shape[1] is not None

    @property
    def class_count(self) -> int | None:
        return self.outputs[0].shape[1]

    @property
    def answer_outputs(self) -> list[str]:
        return [self.outputs[0].name]

    def decisions(self) -> Decisions | None:
        return Decisions.of_classes(self.manifest, self.class_count or 1, is_yes_or_no=True)

    def fits(self, targets: Sequence[Any]) -> bool:
        return self.manifest.task_known or (self.class_count != 1 and self._are_vectors(targets))

    def probabilities(self, outputs: Tensors) -> Array:
        """Return one sample's probability for each label."""
        scores = first_output(outputs).ravel()
        shares: Array = label_probabilities(NUMPY, scores, are_probabilities=self.manifest.probabilities)
        return shares

    def decode(self, outputs: Tensors, context: Any, *, threshold: float | None = None, **options: Any) -> Prediction:
        shares = self.probabilities(outputs)
        least = _THRESHOLD if threshold is None else threshold
        indices = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares >= least)]
        return prediction_of(self.manifest, indices, shares[indices])

    def scores_and_truth(self, outputs: Tensors, sample: Sample) -> Array:
        """Return one sample's record: a row of each label's probability, and a row of whether it applies."""
        shares = self.probabilities(outputs)
        target = np.asarray(sample.target).ravel()
        if target.size != shares.size or not are_binary([target]):
            raise InputError(
                f"The label of {sample.name} is {first_few(target)}. A multi-label model needs {shares.size} zeros "
                f"and ones, or a list of indices from 0 to {shares.size - 1}."
            )
        return np.stack([shares, target])

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        """Return a function that turns lists of the labels' indices or names into zeros and ones, if that is needed."""
        if self._are_vectors(list(itertools.islice(targets, _LABELS_SEEN))):
            return None
        indices = np.arange(self.class_count or 0)
        by_name = {name: n for n, name in enumerate(self.manifest.labels or ())}

        def as_vector(target: Any) -> Any:
            given = [by_name.get(one, one) for one in np.asarray(target).ravel().tolist()]
            return np.isin(indices, given).astype(np.float32) if set(given) <= set(indices.tolist()) else target

        return as_vector

    def _are_vectors(self, targets: Sequence[Any]) -> bool:
        """Return whether each of these targets has a 0 or a 1 for every label."""
        return are_binary(targets) and all(np.size(y) == self.class_count for y in targets)

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return labels_that_apply(self.manifest, outputs, _THRESHOLD)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "f1"

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        return (
            class_check(
                self.manifest, self.scores_and_truth, parts=_label_parts, baseline_problem=self._baseline_problem
            ),
        )

    def _baseline_problem(self, records: Sequence[Array]) -> str | None:
        """Return a message if the float model only guesses. Raise InputError if the labels' columns are swapped."""
        hits, wanted, given = _tallies(records)
        # A label is missed if it is right hardly more often than an answer given at random would be.
        lift = hits.sum(0) - wanted.sum(0) * given.mean(0)
        missed = np.flatnonzero((lift < 0.2 * wanted.sum(0) * (1 - given.mean(0))) & (wanted.sum(0) >= _LEAST_TO_MATCH))
        wanted, given = (side[:, missed] - side[:, missed].mean(0) for side in (wanted, given))
        scales = np.outer(np.linalg.norm(given, axis=0), np.linalg.norm(wanted, axis=0))
        refuse_swapped_columns(self.manifest, missed, given.T @ wanted > _PLAIN_CORRELATION * scales)
        return _guessing(records)

    def agreement_metric(self) -> Metric:
        """Return the F1 over all labels together, with the float model's labels as the truth."""

        def value(records: Sequence[Array]) -> float:
            hits, wanted, given = (side.sum() for side in _tallies(records))
            return float(2 * hits / (wanted + given)) if wanted + given else math.nan

        agreement = Metric(
            "agreement",
            self.scores_and_truth,
            value,
            imitate=lambda outputs, _: self.probabilities(outputs) >= _THRESHOLD,
            step=lambda records: 1 / max(int(_tallies(records)[1].any(1).sum()), 1),
            checks=(class_check(self.manifest, self.scores_and_truth, parts=_label_parts),),
        )
        return beside_other_outputs(self, agreement)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        return "binary-cross-entropy"

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        return Answer(sample.name, np.flatnonzero(self.probabilities(outputs) >= _THRESHOLD))

    def changes(self, pairs: AnswerPairs) -> Changes:
        before = Counter[int]()
        after = Counter[int]()
        moved = []
        for old, new in pairs:
            was = old.values.tolist()
            now = new.values.tolist()
            before.update(was)
            after.update(now)
            if count := len(set(was) ^ set(now)):
                change = SampleChange(old.sample, self._in_words(was), self._in_words(now), outcome=f"{count} differ")
                moved.append((float(count), change))
        return Changes(
            compared=len(pairs),
            changed=len(moved),
            counted="samples given the label",
            classes=class_changes(self.manifest, before, after, Counter()),
            samples=largest_changes(moved),
        )

    def _in_words(self, indices: Sequence[int]) -> str:
        """Return the names of the first few of these labels."""
        return first_few((class_title(self.manifest, index) for index in indices), 3) or "no label"


def _tallies(records: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Return three 0-or-1 arrays of [samples, labels]: the right predictions, the truth, and all predictions."""
    shares, truth = np.stack(records, 1)
    given = (shares >= _THRESHOLD).astype(np.float64)
    return given * truth, truth, given


def _macro_f1(records: Sequence[Array]) -> float:
    hits, wanted, given = (side.sum(0) for side in _tallies(records))
    return mean_ratio(2 * hits, wanted + given)


def _label_parts(records: Sequence[Array]) -> Parts:
    """Return what each sample adds to the numerator and the denominator of each label's F1."""
    hits, wanted, given = _tallies(records)
    sample, label = np.nonzero(wanted + given)
    return Parts(sample, label, 2 * hits[sample, label], (wanted + given)[sample, label])


def _rarest_step(records: Sequence[Array]) -> float:
    """Return how far one sample of the rarest label can move a mean over the labels."""
    counts = np.sum([truth for _, truth in records], 0)
    return 1 / float(np.count_nonzero(counts) * counts[counts > 0].min()) if counts.any() else 1.0


def _mean_average_precision(records: Sequence[Array]) -> float:
    """Return the mean average precision of the labels that occur. The order of tied samples earns nothing."""
    precisions = []
    for shares, truth in np.stack(records, 2).swapaxes(0, 1):
        if truth.any():
            at_least, true_at_least = (
                len(side) - np.searchsorted(np.sort(side), shares[truth > 0]) for side in (shares, shares[truth > 0])
            )
            precisions.append(np.mean(true_at_least / at_least))
    return float(np.mean(precisions)) if precisions else math.nan


def _guessing(records: Sequence[Array]) -> str | None:
    """Return a message if the model is no better than guessing, by its mean AUC, which no threshold changes."""
    areas = []
    variance = 0.0
    for shares, truth in np.stack(records, 2).swapaxes(0, 1):
        true = shares[truth > 0]
        false = np.sort(shares[truth == 0])
        if true.size and false.size:
            areas.append(np.mean(np.searchsorted(false, true) + np.searchsorted(false, true, "right")) / 2 / false.size)
            variance += (len(truth) + 1) / (12 * true.size * false.size)
    if not areas or np.mean(areas) > 0.5 + min(max(2 * math.sqrt(variance) / len(areas), 0.03), 0.1):
        return None
    return no_better_than_guessing(f"a mean AUC of {np.mean(areas):.2f}", len(records), "0.50")
