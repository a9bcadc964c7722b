"""Classification: the first output scores each class, or class 1 against class 0."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.base import Prediction, Task, are_binary, largest_changes
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.metrics import Metric, class_tallies, first_output, mean_ratio, softmax
from ovdeploy.tasks.samples import Objects, Sample


class Classification(Task):
    name = "classification"
    needs = "a first output with one score for each class"
    target_kind = "classes"
    confusion_unit = "samples"
    metrics: ClassVar = {
        "top1": lambda task: task.top_k(1),
        "top5": lambda task: task.top_k(5),
        "f1": lambda task: task.macro_f1(),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and all(size == 1 for size in outputs[0].shape[2:])

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs) and len(outputs[0].shape) > 1

    @property
    def class_count(self) -> int | None:
        return classes_in(self.outputs[0])

    @property
    def has_one_score(self) -> bool:
        """Whether the first output is a single number for each sample, even after a squeeze()."""
        first = self.outputs[0]
        return first.shape[1] == 1 if len(first.shape) > 1 else first.batch_axis == 0 or first.shape in ((), (1,))

    @property
    def chooses_classes(self) -> bool:
        return not self.has_one_score

    @property
    def exits(self) -> list[str]:
        forms = {spec.name: (spec.shape[1:] or spec.shape, spec.dtype.startswith("float")) for spec in self.outputs}
        return [name for name, form in forms.items() if form == forms[self.outputs[0].name]]

    def class_scores(self, outputs: Tensors) -> Array:
        """One sample's score for each class. A single output is the score of class 1 against class 0."""
        scores = first_output(outputs).reshape(-1)
        if scores.size == 1:
            return np.array([1 - scores[0] if self.manifest.probabilities else 0, scores[0]])
        return scores

    def decode(self, outputs: Tensors, context: Any, *, top_k: int = 5, **options: Any) -> Prediction:
        shares = self._probabilities(self.class_scores(outputs))
        indices = np.argsort(-shares, kind="stable")[:top_k]
        return self.prediction(indices, shares[indices])

    def default_metric(self, targets: Sequence[Any]) -> str:
        if self.has_one_score and are_binary(targets):
            journal.assume("the one output scores class 1 against class 0, since the labels are 0 or 1")
            return "top1"
        are_classes = all(y.size == 1 or is_one_hot(y) for y in map(np.asarray, targets))
        is_usual = are_classes and not self.has_one_score and not isinstance(targets[0], Objects)
        return "top1" if is_usual else super().default_metric(targets)

    def top_k(self, k: int) -> Metric:
        def is_hit(outputs: Tensors, sample: Sample) -> bool:
            scores = self.class_scores(outputs)
            label = true_class(sample, len(scores))
            # Ties go to the first class, as in argmax, so that a constant output does not score.
            ahead = np.count_nonzero(scores > scores[label]) + np.count_nonzero(scores[:label] == scores[label])
            return bool(ahead < k and not np.isnan(scores).any())

        count = self.manifest.class_count
        if count and count <= k:
            raise InputError(f"top{k} is always 100% on a model with {count} classes; use top1.")
        return Metric(f"top{k}", is_hit, chance=k / count if count else None)

    def macro_f1(self) -> Metric:
        """The mean of each class's F1, over the classes that occur."""

        def classes(outputs: Tensors, sample: Sample) -> tuple[int, int]:
            scores = self.class_scores(outputs)
            return true_class(sample, len(scores)), int(scores.argmax())

        def value(records: Sequence[tuple[int, int]]) -> float:
            truth, predicted = np.array(records).T
            hits, wanted, given = class_tallies(truth, predicted, max(truth.max(), predicted.max()) + 1)
            return mean_ratio(2 * hits, wanted + given)

        def step(records: Sequence[tuple[int, int]]) -> float:
            counts = Counter(truth for truth, _ in records)
            return 1 / (len(counts) * min(counts.values()))

        return Metric("f1", classes, value, step=step)

    def agreement_metric(self) -> Metric:
        """A sample agrees if it keeps its class at every exit."""
        if not self.chooses_classes:
            return super().agreement_metric()
        exits = self.exits

        def classes(outputs: Tensors, _: Sample) -> list[int]:
            return [int(outputs[name].argmax()) for name in exits]

        def agrees(outputs: Tensors, sample: Sample) -> bool:
            return classes(outputs, sample) == sample.target and not any(
                np.isnan(outputs[name]).any() for name in exits
            )

        return Metric("agreement", agrees, imitate=classes)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        classes = range(self.manifest.class_count or 2)
        fit = metric.name not in Task.metrics and all(
            y.item() in classes if y.size == 1 else is_one_hot(y) for y in targets
        )
        return "cross-entropy" if (self.chooses_classes if metric.imitate else fit) else super().loss(metric, targets)

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int] | None:
        scores = self.class_scores(outputs)
        if np.isnan(scores).any():
            return None
        return np.array([true_class(sample, len(scores))]), np.array([scores.argmax()]), len(scores)

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        # A regressor's outputs have the shape of class scores, so only the labels or the metric tell them apart.
        if not (self.manifest.labels or metric.is_share):
            return super().answer(outputs, sample, metric)
        scores, truth = np.nan_to_num(self.class_scores(outputs)), None
        if sample.target is not None:
            # The user's own metric may take labels that are not classes.
            with contextlib.suppress(InputError, ValueError):
                truth = true_class(sample, len(scores))
        with np.errstate(over="ignore"):
            return Answer(sample.name, np.array([scores.argmax()]), float(self._probabilities(scores).max()), truth)

    def changes(self, pairs: AnswerPairs) -> Changes:
        if pairs[0][0].values.dtype.kind == "f":
            return super().changes(pairs)
        is_labelled = all(old.truth is not None for old, _ in pairs)
        total, before, after, flips = Counter[int](), Counter[int](), Counter[int](), []
        for old, new in pairs:
            was, now = int(old.values[0]), int(new.values[0])
            wanted = int(old.truth or 0) if is_labelled else was
            total[wanted] += 1
            before[wanted] += was == wanted
            after[wanted] += now == wanted
            if was != now:
                outcome = {was: "lost", now: "gained"}.get(wanted, "changed") if is_labelled else "changed"
                told = f"{self.label(was)} ({old.confidence:.0%})", f"{self.label(now)} ({new.confidence:.0%})"
                truth = self.label(wanted) if is_labelled else None
                flips.append((old.confidence + new.confidence, SampleChange(old.sample, *told, truth, outcome)))
        counted = "samples answered correctly" if is_labelled else "samples that keep the float model's class"
        return Changes(
            len(pairs), len(flips), counted, self.class_changes(before, after, total), largest_changes(flips)
        )

    def _probabilities(self, scores: Array) -> Array:
        return scores if self.manifest.probabilities else softmax(scores)


def classes_in(output: TensorSpec) -> int | None:
    """A single score decides between two classes."""
    return max(output.shape[1], 2) if len(output.shape) > 1 and output.shape[1] is not None else None


def is_one_hot(target: Any) -> bool:
    return bool(target.size > 1 and np.count_nonzero(target) == 1 and target.sum() == 1)


def true_class(sample: Sample, count: int) -> int:
    target = np.asarray(sample.target)
    label = target.argmax() if target.size == count and is_one_hot(target) else target
    if label.size != 1 or label.dtype.kind not in "iubf" or label.item() not in range(count):
        seen = label.item() if label.size == 1 else f"an array of shape {format_shape(target.shape)}"
        raise InputError(
            f"The label of {sample.name} is {seen}; the model's classes are 0 to {count - 1}. "
            "For regression, pass --metric mse."
        )
    return int(label.item())
