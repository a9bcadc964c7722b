"""Classification: the first output scores each class, or class 1 against class 0."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesAmongScores,
    ChoosesLabelFreeMetric,
    ChoosesLoss,
    CountsConfusion,
    Decides,
    DecodesInGraph,
    FeedsOwnMetrics,
    HasExits,
    InferredFromLabels,
    MeasuresDisagreement,
    RecognisesOutputs,
    ReportsChanges,
    ReviewsLabels,
)
from ovdeploy.tasks.array_ops import NUMPY
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.choosing import inferred_task
from ovdeploy.tasks.class_baseline import baseline_problem
from ovdeploy.tasks.class_metrics import class_check, class_tallies, mean_ratio
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.tasks.early_exits import exit_taken
from ovdeploy.tasks.graph_decoding import Decoded, top_classes
from ovdeploy.tasks.judging import agreement_of, beside_other_outputs, outputs_and_target, plain_loss
from ovdeploy.tasks.margins import ASSUMED_ERROR, TopClasses, margins_of, weighted_agreement
from ovdeploy.tasks.metrics import Check, Metric, Parts
from ovdeploy.tasks.model_facts import class_title
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction, prediction_of
from ovdeploy.tasks.reporting import PLAIN_NUMBERS, class_changes, largest_changes
from ovdeploy.tasks.samples import ClassIndex, Sample, are_binary
from ovdeploy.tasks.scores import class_probabilities, class_scores

WEIGHTED_AGREEMENT = "weighted-agreement"
# Up to so many classes, sorting them all is as quick as picking the best first.
_FEW_CLASSES = 200


class Classification(
    Task,
    RecognisesOutputs,
    InferredFromLabels,
    ReviewsLabels,
    HasExits,
    Decides,
    ChecksParts,
    ChoosesLabelFreeMetric,
    MeasuresDisagreement,
    ChoosesAmongScores,
    FeedsOwnMetrics,
    CountsConfusion,
    ChoosesLoss,
    ReportsChanges,
    DecodesInGraph,
):
    """Gives each sample one class."""

    name = "classification"
    needs = "a first output with one score for each class"
    label_type = ClassIndex
    confusion_unit = "samples"
    metrics: ClassVar = {
        "top1": lambda task: task.top_k(1),
        "top5": lambda task: task.top_k(5),
        "f1": lambda task: task.over_classes("f1", lambda hits, wanted, given: mean_ratio(2 * hits, wanted + given)),
        "balanced-accuracy": lambda task: task.over_classes(
            "balanced-accuracy", lambda hits, wanted, _: mean_ratio(hits, wanted)
        ),
        WEIGHTED_AGREEMENT: lambda task: task.weighted_agreement_metric(),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and all(size == 1 for size in outputs[0].shape[2:])

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs) and (len(outputs[0].shape) > 1 or (len(outputs) == 1 and _is_one_score(outputs[0])))

    @property
    def class_count(self) -> int | None:
        return 2 if self.has_one_score else classes_in(self.outputs[0])

    @property
    def has_one_score(self) -> bool:
        """Whether the first output is a single score, that of class 1 against class 0."""
        return _is_one_score(self.outputs[0])

    @property
    def chooses_classes(self) -> bool:
        """Whether the outputs can be read as classes even without labels to confirm it."""
        return not self.has_one_score and self.manifest.task_known

    def exit_outputs(self) -> list[str]:
        forms = {spec.name: (spec.shape[1:] or spec.shape, spec.dtype.startswith("float")) for spec in self.outputs}
        return [name for name, form in forms.items() if form == forms[self.outputs[0].name]]

    @property
    def answer_outputs(self) -> list[str]:
        return self.exit_outputs() if self.chooses_classes else []

    def competing_outputs(self) -> list[str]:
        return self.answer_outputs

    def decisions(self) -> Decisions | None:
        if not self.manifest.task_known or not self.class_count:
            return None
        return Decisions.of_classes(self.manifest, self.class_count, is_yes_or_no=self.has_one_score)

    def fits(self, targets: Sequence[Any]) -> bool:
        if self.has_one_score:
            return are_binary(targets) and all(np.size(y) == 1 for y in targets)
        labels = map(np.asarray, targets)
        return all(y.dtype.kind in "iubf" and (y % 1 == 0 if y.size == 1 else is_one_hot(y)) for y in labels)

    def for_labels(self, targets: Sequence[Any]) -> Task:
        if self.fits(targets):
            return type(self)(dataclasses.replace(self.manifest, task_known=True))
        return inferred_task(self.manifest, targets) or self

    def answer_in(self, outputs: Tensors) -> Array:
        """Return a sample's class scores: the first output, or an early-exit model's first confident exit."""
        if not self.manifest.exits:
            return first_output(outputs)
        return exit_taken(self.manifest.exits, outputs).scores_in(outputs, as_probabilities=self.manifest.probabilities)

    def class_scores(self, outputs: Tensors) -> Array:
        """Return one sample's score for each class. A single output is the score of class 1 against class 0."""
        flat = self.answer_in(outputs).reshape(-1)
        scores: Array = class_scores(NUMPY, flat, are_probabilities=self.manifest.probabilities)
        return scores

    @property
    def decoded_outputs(self) -> list[str]:
        return [one.output for one in self.manifest.exits] or [self.outputs[0].name]

    def decode(self, outputs: Tensors, context: Any, *, top_k: int = 5, **options: Any) -> Prediction:
        shares = self._probabilities(self.class_scores(outputs))
        indices = _best_first(shares, top_k)
        return prediction_of(self.manifest, indices, shares[indices])

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return top_classes(self.manifest, outputs)

    def disagreement(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return the mean KL divergence from the float model's probabilities.

        A smaller input shifts every logit, which a squared error would count as damage.
        """
        wanted, got = (
            np.array([self._probabilities(self.class_scores(one)) for one in side], np.float64).clip(1e-12)
            for side in (reference, outputs)
        )
        return float((wanted * np.log(wanted / got)).sum(1).mean())

    def default_metric(self, targets: Sequence[Any]) -> str:
        if self.has_one_score and self.fits(targets):
            journal.assume("the one output scores class 1 against class 0, since the labels are 0 or 1")
        return "top1" if self.fits(targets) else super().default_metric(targets)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        classes = range(self.manifest.class_count or 2)
        if not self.fits(targets) or not all(np.size(y) > 1 or np.asarray(y).item() in classes for y in targets):
            return ()
        problem = functools.partial(
            baseline_problem, self.manifest, metric.name, is_built_in=metric.name in self.metrics
        )
        return (class_check(self.manifest, self._classes, parts=_class_parts, baseline_problem=problem),)

    def top_k(self, k: int) -> Metric:
        """Return the metric that counts a sample as right if its true class is among the `k` best.

        Raise InputError if the model has no more than `k` classes.
        """

        def is_hit(outputs: Tensors, sample: Sample) -> bool:
            scores = self.class_scores(outputs)
            label = true_class(sample, len(scores))
            # Ties go to the first class, as in argmax, so that a constant output does not score.
            ahead = np.count_nonzero(scores > scores[label]) + np.count_nonzero(scores[:label] == scores[label])
            return bool(ahead < k and not np.isnan(scores).any())

        count = self.manifest.class_count
        if count and count <= k:
            raise InputError(f"top{k} is always 100% on a model with {count} classes; use top1.")
        return Metric(f"top{k}", is_hit, top_classes=self._labelled_top_classes if k == 1 else None)

    def over_classes(self, name: str, ratio: Callable[[Array, Array, Array], float]) -> Metric:
        """Return a metric that averages over the classes, such as macro F1.

        `ratio` is called with each class's counts of right answers, true samples and predictions, and gives the value.
        """

        def value(records: Sequence[tuple[int, int]]) -> float:
            truth, predicted = np.array(records).T
            return ratio(*class_tallies(truth, predicted, max(truth.max(), predicted.max()) + 1))

        def step(records: Sequence[tuple[int, int]]) -> float:
            counts = Counter(truth for truth, _ in records)
            return 1 / (len(counts) * min(counts.values()))

        return Metric(name, self._classes, value, step=step)

    def agreement_metric(self) -> Metric:
        """Return the label-free metric that is the share of samples which keep the float model's top class.

        An early-exit model without thresholds must agree at every exit. Outputs that are not known to be class scores
        are compared as plain numbers.
        """
        if not self.chooses_classes:
            return super().agreement_metric()
        later = [] if self.manifest.exits else self.exit_outputs()[1:]

        def classes(outputs: Tensors, _: Sample) -> list[int]:
            return [int(scores.argmax()) for scores in (self.answer_in(outputs), *(outputs[name] for name in later))]

        def pair(outputs: Tensors, sample: Sample) -> tuple[int, int]:
            return sample.target[0], int(self.answer_in(outputs).argmax())

        agreement = Metric(
            "agreement",
            lambda outputs, sample: classes(outputs, sample) == sample.target,
            imitate=classes,
            checks=(class_check(self.manifest, pair, parts=_class_parts),),
        )
        return beside_other_outputs(self, agreement)

    def label_free_metric(self) -> Metric:
        has_one_answer = self.manifest.exits or len(self.exit_outputs()) == 1
        return self.weighted_agreement_metric() if self.chooses_classes and has_one_answer else self.agreement_metric()

    def weighted_agreement_metric(self) -> Metric:
        """Return a label-free metric of agreement with the float model's top class, in which close calls count less.

        A changed answer costs more the surer the float model was. Raise InputError if the outputs are not known to be
        class scores.
        """
        if not self.chooses_classes:
            raise InputError(
                f"{WEIGHTED_AGREEMENT} needs a score for each class. If the outputs are that, pass --task {self.name}."
            )
        journal.assume(
            f"the float model is wrong on {ASSUMED_ERROR:.0%} of the samples or more, or no surer than it says, so a "
            "close call that changes costs less than a whole answer (--metric agreement counts every change in full)"
        )

        def pair(outputs: Tensors, sample: Sample) -> tuple[int, int]:
            return sample.target.best, int(self.answer_in(outputs).argmax())

        answers = [one.output for one in self.manifest.exits] or [self.outputs[0].name]
        return Metric(
            WEIGHTED_AGREEMENT,
            lambda outputs, sample: margins_of(sample.target, self._top_classes(outputs)),
            weighted_agreement,
            imitate=lambda outputs, _: self._top_classes(outputs),
            checks=(class_check(self.manifest, pair, parts=_class_parts),),
            unscored=agreement_of(self, [spec for spec in self.outputs if spec.name not in answers]),
        )

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        if self.manifest.exits:
            return self.answer_in(outputs)[0], sample.target
        return outputs_and_target(self.outputs, outputs, sample)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        classes = range(self.manifest.class_count or 2)
        if metric.imitate:
            is_of_classes = self.chooses_classes
        else:
            is_of_classes = metric.name not in Task.metrics and all(
                y.item() in classes if y.size == 1 else is_one_hot(y) for y in targets
            )
        return "cross-entropy" if is_of_classes else plain_loss(targets)

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int] | None:
        scores = self.class_scores(outputs)
        if np.isnan(scores).any():
            return None
        return np.array([true_class(sample, len(scores))]), np.array([scores.argmax()]), len(scores)

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        is_of_classes = self.chooses_classes if metric.imitate else self.manifest.task_known
        if not is_of_classes:
            return PLAIN_NUMBERS.answer(outputs, sample, metric)
        scores = np.nan_to_num(self.class_scores(outputs))
        truth = None
        if sample.target is not None:
            # The user's own metric may take labels that are not classes.
            with contextlib.suppress(InputError, ValueError):
                truth = true_class(sample, len(scores))
        with np.errstate(over="ignore"):
            return Answer(sample.name, np.array([scores.argmax()]), float(self._probabilities(scores).max()), truth)

    def changes(self, pairs: AnswerPairs) -> Changes:
        if pairs[0][0].values.dtype.kind == "f":
            return PLAIN_NUMBERS.changes(pairs)
        is_labelled = all(old.truth is not None for old, _ in pairs)
        total = Counter[int]()
        before = Counter[int]()
        after = Counter[int]()
        flips = []
        for old, new in pairs:
            was = int(old.values[0])
            now = int(new.values[0])
            wanted = int(old.truth or 0) if is_labelled else was
            total[wanted] += 1
            before[wanted] += int(was == wanted)
            after[wanted] += int(now == wanted)
            if was != now:
                outcome = {was: "lost", now: "gained"}.get(wanted, "changed") if is_labelled else "changed"
                change = SampleChange(
                    old.sample,
                    before=f"{class_title(self.manifest, was)} ({old.confidence:.0%})",
                    after=f"{class_title(self.manifest, now)} ({new.confidence:.0%})",
                    truth=class_title(self.manifest, wanted) if is_labelled else None,
                    outcome=outcome,
                )
                flips.append((old.confidence + new.confidence, change))
        return Changes(
            compared=len(pairs),
            changed=len(flips),
            counted="samples answered correctly" if is_labelled else "samples that keep the float model's class",
            classes=class_changes(self.manifest, before, after, total),
            samples=largest_changes(flips),
        )

    def _top_classes(self, outputs: Tensors, truth: int | None = None) -> TopClasses:
        """Return one sample's best few classes with their logits, from which its margins are measured."""
        scores = self.class_scores(outputs).astype(np.float64)
        return TopClasses.of(np.log(scores.clip(1e-300)) if self.manifest.probabilities else scores, truth)

    def _labelled_top_classes(self, outputs: Tensors, sample: Sample) -> TopClasses:
        return self._top_classes(outputs, true_class(sample, len(self.class_scores(outputs))))

    def _classes(self, outputs: Tensors, sample: Sample) -> tuple[int, int]:
        """Return one sample's true class and its predicted one."""
        scores = self.class_scores(outputs)
        return true_class(sample, len(scores)), int(scores.argmax())

    def _probabilities(self, scores: Array) -> Array:
        shares: Array = class_probabilities(NUMPY, scores, are_probabilities=self.manifest.probabilities)
        return shares


def _best_first(scores: Array, count: int) -> Array:
    """Return the places of the `count` highest scores, best first. Of equal scores the first wins, and NaN is last."""
    if len(scores) <= max(count, _FEW_CLASSES):
        return np.argsort(-scores, kind="stable")[:count]
    last = -np.partition(-scores, count - 1)[count - 1]
    contenders = np.flatnonzero(~(scores < last))
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def _is_one_score(output: TensorSpec) -> bool:
    """Return whether an output is a single number for each sample, even after a squeeze()."""
    if len(output.shape) > 1:
        return output.shape[1] == 1
    return output.batch_axis == 0 or output.shape in ((), (1,))


def classes_in(output: TensorSpec) -> int | None:
    """Return the number of classes that an output scores along its second axis. A single score stands for two."""
    return max(output.shape[1], 2) if len(output.shape) > 1 and output.shape[1] is not None else None


def is_one_hot(target: Any) -> bool:
    """Return whether a label is a vector with a single 1 among zeros."""
    return bool(target.size > 1 and np.count_nonzero(target) == 1 and target.sum() == 1)


def true_class(sample: Sample, count: int) -> int:
    """Return a sample's label as a class index, or raise InputError if it is none of `count` classes."""
    target = np.asarray(sample.target)
    label = target.argmax() if target.size == count and is_one_hot(target) else target
    if label.size != 1 or label.dtype.kind not in "iubf" or label.item() not in range(count):
        seen = label.item() if label.size == 1 else f"an array of shape {format_shape(target.shape)}"
        raise InputError(
            f"The label of {sample.name} is {seen}; the model's classes are 0 to {count - 1}. "
            "If the labels are no classes, name the task with --task."
        )
    return int(label.item())


def _class_parts(records: Sequence[tuple[int, int]]) -> Parts:
    """Return what each sample adds to the numerator and denominator of each class's F1, from (true, predicted)."""
    classes = np.array(records)
    hits = np.stack([2.0 * (classes[:, 0] == classes[:, 1]), np.zeros(len(classes))], 1)
    return Parts(np.arange(len(classes)).repeat(2), classes.ravel(), hits.ravel(), np.ones(classes.size))
