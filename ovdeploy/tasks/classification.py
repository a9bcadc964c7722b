"""Classification: the first output scores each class, or class 1 against class 0."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.base import LEAST_FOR_BASELINE, Task, are_binary, largest_changes, no_better_than_guessing
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.early_exits import exit_taken
from ovdeploy.tasks.graph_decoding import Decoded, top_classes
from ovdeploy.tasks.margins import ASSUMED_ERROR, TopClasses, margins_of, weighted_agreement
from ovdeploy.tasks.metrics import Check, Metric, Parts, class_tallies, first_output, mean_ratio, softmax
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import ClassIndex, Sample

WEIGHTED_AGREEMENT = "weighted-agreement"
_FAR_FROM_BALANCED = 10
# Another order of the classes is plainly right if it scores this much more.
_PLAIN_GAIN = 0.15


class Classification(Task):
    name = "classification"
    needs = "a first output with one score for each class"
    label_type = ClassIndex
    confusion_unit = "samples"
    inferred_from_labels = True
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
        return _is_one_score(self.outputs[0])

    @property
    def chooses_classes(self) -> bool:
        return not self.has_one_score and self.manifest.task_known

    @property
    def exits(self) -> list[str]:
        forms = {spec.name: (spec.shape[1:] or spec.shape, spec.dtype.startswith("float")) for spec in self.outputs}
        return [name for name, form in forms.items() if form == forms[self.outputs[0].name]]

    @property
    def answer_outputs(self) -> list[str]:
        return self.exits if self.chooses_classes else []

    def fits(self, targets: Sequence[Any]) -> bool:
        if self.has_one_score:
            return are_binary(targets) and all(np.size(y) == 1 for y in targets)
        labels = map(np.asarray, targets)
        return all(y.dtype.kind in "iubf" and (y % 1 == 0 if y.size == 1 else is_one_hot(y)) for y in labels)

    def confirmed(self) -> Task:
        return type(self)(dataclasses.replace(self.manifest, task_known=True))

    def answer_in(self, outputs: Tensors) -> Array:
        """The output that answers: the first, or with exit thresholds the first that is sure enough."""
        if not self.manifest.exits:
            return first_output(outputs)
        return exit_taken(self.manifest.exits, outputs).scores_in(outputs, as_probabilities=self.manifest.probabilities)

    def class_scores(self, outputs: Tensors) -> Array:
        """One sample's score for each class. A single output is the score of class 1 against class 0."""
        scores = self.answer_in(outputs).reshape(-1)
        if scores.size == 1:
            return np.array([1 - scores[0] if self.manifest.probabilities else 0, scores[0]])
        return scores

    def decode(self, outputs: Tensors, context: Any, *, top_k: int = 5, **options: Any) -> Prediction:
        shares = self._probabilities(self.class_scores(outputs))
        indices = np.argsort(-shares, kind="stable")[:top_k]
        return self.prediction(indices, shares[indices])

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return top_classes(self.manifest, outputs)

    def disagreement(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """The mean KL divergence. A smaller input shifts every logit, which a squared error would count as damage."""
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
        return (
            self.class_check(
                self._classes, parts=_class_parts, baseline_problem=functools.partial(self._baseline_problem, metric)
            ),
        )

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
        return Metric(f"top{k}", is_hit, top_classes=self._labelled_top_classes if k == 1 else None)

    def over_classes(self, name: str, ratio: Callable[[Array, Array, Array], float]) -> Metric:
        """A mean over the classes that occur, from their hits and how often each was the truth and the answer."""

        def value(records: Sequence[tuple[int, int]]) -> float:
            truth, predicted = np.array(records).T
            return ratio(*class_tallies(truth, predicted, max(truth.max(), predicted.max()) + 1))

        def step(records: Sequence[tuple[int, int]]) -> float:
            counts = Counter(truth for truth, _ in records)
            return 1 / (len(counts) * min(counts.values()))

        return Metric(name, self._classes, value, step=step)

    def agreement_metric(self) -> Metric:
        """A sample agrees if it keeps its class: at every exit, unless thresholds say which one answers."""
        if not self.chooses_classes:
            return super().agreement_metric()
        later = [] if self.manifest.exits else self.exits[1:]

        def classes(outputs: Tensors, _: Sample) -> list[int]:
            return [int(scores.argmax()) for scores in (self.answer_in(outputs), *(outputs[name] for name in later))]

        def pair(outputs: Tensors, sample: Sample) -> tuple[int, int]:
            return sample.target[0], int(self.answer_in(outputs).argmax())

        agreement = Metric(
            "agreement",
            lambda outputs, sample: classes(outputs, sample) == sample.target,
            imitate=classes,
            checks=(self.class_check(pair, parts=_class_parts),),
        )
        return self.beside_other_outputs(agreement)

    def label_free_metric(self) -> Metric:
        has_one_answer = self.manifest.exits or len(self.exits) == 1
        return self.weighted_agreement_metric() if self.chooses_classes and has_one_answer else self.agreement_metric()

    def weighted_agreement_metric(self) -> Metric:
        """Return the agreement in which a changed answer counts by how sure the float model was of its own."""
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
            checks=(self.class_check(pair, parts=_class_parts),),
            unscored=self.agreement_of([spec for spec in self.outputs if spec.name not in answers]),
        )

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        return (
            (self.answer_in(outputs)[0], sample.target)
            if self.manifest.exits
            else super().for_own_metric(outputs, sample)
        )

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
        if not (self.chooses_classes if metric.imitate else self.manifest.task_known):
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

    def _top_classes(self, outputs: Tensors, truth: int | None = None) -> TopClasses:
        scores = self.class_scores(outputs).astype(np.float64)
        return TopClasses.of(np.log(scores.clip(1e-300)) if self.manifest.probabilities else scores, truth)

    def _labelled_top_classes(self, outputs: Tensors, sample: Sample) -> TopClasses:
        return self._top_classes(outputs, true_class(sample, len(self.class_scores(outputs))))

    def _classes(self, outputs: Tensors, sample: Sample) -> tuple[int, int]:
        """The true class, and the predicted one."""
        scores = self.class_scores(outputs)
        return true_class(sample, len(scores)), int(scores.argmax())

    def _baseline_problem(self, metric: Metric, records: Sequence[tuple[int, int]]) -> str | None:
        truth, predicted = np.array(records).T
        count = max(self.manifest.class_count or 2, truth.max() + 1, predicted.max() + 1)
        hits, wanted, given = class_tallies(truth, predicted, count)
        accuracy, rarest = hits.sum() / len(truth), int(np.where(wanted > 0, wanted, len(truth) + 1).argmin())
        if metric.name in ("top1", "top5") and wanted.max() >= max(_FAR_FROM_BALANCED * wanted[rarest], 50):
            journal.assume(
                f"{metric.name} is the metric wanted, although class {self.label(rarest, '{}')!r} is only "
                f"{wanted[rarest] / len(truth):.1%} of the samples (--metric balanced-accuracy or f1 weighs each "
                "class alike)"
            )
        if accuracy < 1 - _PLAIN_GAIN and (other := self.other_order(truth, predicted, count)):
            raise InputError(
                f"The model scores {accuracy:.1%} top1 on {len(truth):,} samples, where guessing would score "
                f"{1 / count:.1%}. {other}"
            )
        # A model that gives the commonest class to everything guesses too, if enough samples of the others show it.
        has_minority = len(truth) - wanted.max() >= LEAST_FOR_BASELINE
        chance = float(wanted @ given) / len(truth) ** 2 if has_minority else 1 / count
        luck = 2 * math.sqrt(chance * (1 - chance) / len(truth))
        margin = max(min(luck, 0.2 * (1 - chance)), min(chance, 0.03 * (1 - chance)), 1 / len(truth))
        # The user's own metric, such as an AUC, may not depend on which class is on top.
        if metric.name not in self.metrics:
            return None
        if accuracy <= chance + margin and not _finds_its_classes(hits, wanted, given):
            return no_better_than_guessing(f"{accuracy:.1%} top1", len(truth), f"{chance:.1%}")
        if np.count_nonzero(wanted) == 1:
            return (
                f"All {len(truth):,} labels are {self.label(int(truth[0]), '{}')!r}, so a model that always answers "
                "that scores in full. Add samples of the other classes."
            )
        if np.count_nonzero(given) == 1 and metric.name != "top5":
            return no_better_than_guessing(f"{accuracy:.1%} top1", len(truth), "as much")
        return None

    def other_order(self, truth: Array, predicted: Array, count: int) -> str | None:
        """Where the model is plainly right under another order of its classes, what that order is."""
        from scipy.optimize import linear_sum_assignment

        def is_plain(renamed: Array) -> bool:
            gain = np.mean(renamed == truth) - np.mean(predicted == truth)
            return bool(np.mean(renamed == truth) > 0.5 and gain >= max(_PLAIN_GAIN, 8 / len(truth)))

        def order_from(rows: Array) -> Array:
            classes, codes = np.unique([predicted[rows], truth[rows]], return_inverse=True)
            table = np.eye(len(classes)) / 2
            np.add.at(table, tuple(codes.reshape(2, -1)), 1)
            order = np.arange(count)
            order[classes] = classes[linear_sum_assignment(table, maximize=True)[1]]
            return order

        as_text = np.array(sorted(range(count), key=str))
        if is_plain(as_text[predicted]):
            return (
                f"It scores {np.mean(as_text[predicted] == truth):.1%} if its label order is the numbers sorted as "
                f"text ({first_few(as_text, 4)}), as torchvision's ImageFolder sorts its folders. Export it with "
                "--labels and a file that lists the numbers in that order, one on each line."
            )
        # Each half is renamed by the order that fits the other, since some order fits any samples a little.
        is_odd = np.arange(len(truth)) % 2 == 1
        renamed = np.where(is_odd, order_from(~is_odd)[predicted], order_from(is_odd)[predicted])
        if not is_plain(renamed):
            return None
        moved = Counter(
            zip(predicted[renamed != predicted].tolist(), renamed[renamed != predicted].tolist(), strict=True)
        )
        pairs = (
            f"{self.label(said, '{}')!r} for {self.label(meant, '{}')!r}" for (said, meant), _ in moved.most_common()
        )
        return (
            f"It scores {np.mean(renamed == truth):.1%} under another label order: it answers {first_few(pairs, 3)}. "
            "Export it with --labels in the order that it was trained with, or renumber the data's labels."
        )

    def _probabilities(self, scores: Array) -> Array:
        return scores if self.manifest.probabilities else softmax(scores)


def _finds_its_classes(hits: Array, wanted: Array, given: Array) -> bool:
    """Whether the recalls are far above chance. A screening model's false alarms keep its top-1 near chance."""
    hits, chance, wanted = (side[wanted > 0] for side in (hits, given / given.sum(), wanted))
    luck = 3 * math.sqrt((chance * (1 - chance) / wanted).sum())
    return bool((hits / wanted - chance).sum() > max(luck, _PLAIN_GAIN * len(wanted)))


def _is_one_score(output: TensorSpec) -> bool:
    """Whether it is a single number for each sample, even after a squeeze()."""
    return output.shape[1] == 1 if len(output.shape) > 1 else output.batch_axis == 0 or output.shape in ((), (1,))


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
            "If the labels are no classes, name the task with --task."
        )
    return int(label.item())


def _class_parts(records: Sequence[tuple[int, int]]) -> Parts:
    classes = np.array(records)
    hits = np.stack([2.0 * (classes[:, 0] == classes[:, 1]), np.zeros(len(classes))], 1)
    return Parts(np.arange(len(classes)).repeat(2), classes.ravel(), hits.ravel(), np.ones(classes.size))
