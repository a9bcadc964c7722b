"""What a task is: all that depends on what a model's outputs mean."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, choose, first_few
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, ClassChange, SampleChange
from ovdeploy.tasks.heads import NAME_A_DECODER, looks_like_a_head
from ovdeploy.tasks.metrics import (
    Check,
    Metric,
    OutputError,
    Parts,
    error_and_variance,
    error_sums,
    explained_variance,
    first_output,
    mean_error,
    pooled_r2,
    with_other_outputs,
)
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import UNLABELLED, Label, Mask, Objects, Sample, TargetImage, Values

if TYPE_CHECKING:
    from ovdeploy.bundle.manifest import Manifest
    from ovdeploy.modalities.image_graph import Axes
    from ovdeploy.symbolic import Symbols
    from ovdeploy.tasks.graph_decoding import Decoded

TASKS: dict[str, type[Task]] = {}
# Fewer samples cannot tell a model from a guess.
LEAST_FOR_BASELINE = 20
LIKELY_CAUSES = (
    "Likely causes: the label order differs from the model's (export with --labels), the preprocessing is not that "
    "of training (--mean, --std, --resize), or the channel order is wrong (--channel-order BGR)."
)


class _BundleThreshold(float):
    """The default score threshold. It is 0.5, unless the detector was exported with another."""


BUNDLE_THRESHOLD = _BundleThreshold(0.5)


def threshold_or(given: float | None, default: float) -> float:
    return default if given is None or given is BUNDLE_THRESHOLD else given


_POINTS, _CLASSES_SHOWN, _SAMPLES_SHOWN, _CHARACTERS_SHOWN = 256, 10, 12, 200


class Task:
    """The base of every task, and itself the task "other": outputs that are only numbers."""

    name: ClassVar[str] = "other"
    # The outputs that it can read, in words.
    needs: ClassVar[str] = ""
    # How to read them, for the caller of a package that does not decode them.
    output_meaning: ClassVar[str] = ""
    # The type of the labels that it takes. It selects the readers in data/formats/.
    label_type: ClassVar[type[Label]] = Values
    # Whether its answer is an image; and whether it is that or a mask.
    gives_images: ClassVar[bool] = False
    gives_pixels: ClassVar[bool] = False
    # Where they are read from, for a user whose data has none.
    data_advice: ClassVar[str] = (
        "Put images in a subfolder for each class, add a 'labels' array or column, or put masks or target images in a "
        "folder beside the inputs'. A detector's boxes are read from YOLO's labels/ folder, COCO's JSON or Pascal "
        "VOC's XML."
    )
    # Whether an item past the model's limit runs in overlapping windows, and is not cut.
    reads_in_windows: ClassVar[bool] = False
    # Whether each item is two texts.
    takes_pairs: ClassVar[bool] = False
    # Whether its metrics find their outputs themselves, so that the labels are not taken to be for the first.
    knows_its_outputs: ClassVar[bool] = False
    # What fills up a label where those of a training batch differ in size.
    no_label: ClassVar[float] = UNLABELLED
    # What its confusion matrix counts, if it has one.
    confusion_unit: ClassVar[str | None] = None
    # Whether the outputs together are one list of objects. Each is then judged, their order means nothing, and the
    # arithmetic that makes the list stays in float.
    lists_objects: ClassVar[bool] = False
    # Whether the labels alone may select this task.
    inferred_from_labels: ClassVar[bool] = False
    # Its metrics by name. The label-free one is `agreement_metric`.
    metrics: ClassVar[Mapping[str, Callable[[Any], Metric]]] = {
        "r2": lambda _: pooled_r2(),
        "mse": lambda _: mean_error("mse", 2),
        "mae": lambda _: mean_error("mae", 1),
    }

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @staticmethod
    def of(manifest: Manifest) -> Task:
        if manifest.task not in TASKS:
            raise InputError(f"The bundle's task, '{manifest.task}', is unknown. Upgrade ovdeploy, or register it.")
        return TASKS[manifest.task](manifest)

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        """Whether `--task` may name it for these outputs."""
        return True

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        """Whether these outputs are reason enough to guess this task."""
        return False

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.signature.outputs

    @property
    def class_count(self) -> int | None:
        """As the outputs' shapes tell it."""
        return None

    @property
    def has_instance_masks(self) -> bool:
        """Whether each object's mask is to be read from the annotations."""
        return False

    @property
    def chooses_classes(self) -> bool:
        """Whether the outputs can be read as classes, with no label to confirm it."""
        return False

    @property
    def exits(self) -> list[str]:
        """The outputs that could each be the answer, as in an early-exit network."""
        return []

    @property
    def answer_outputs(self) -> list[str]:
        """The outputs that `agreement_metric` reads as answers. The rest are judged as plain numbers."""
        return []

    def fits(self, targets: Sequence[Any]) -> bool:
        """Whether labels like these are this task's."""
        return self.name != Task.name or bool(self.manifest.task_known)

    def for_labels(self, targets: Sequence[Any]) -> Task:
        """The task that the data's labels show: outputs of one shape may be class scores, tags or values."""
        if not targets:
            return self
        if self.fits(targets):
            return self.confirmed()
        manifest = dataclasses.replace(self.manifest, task_known=False)
        others = (
            kind(dataclasses.replace(manifest, task=name))
            for name, kind in reversed(TASKS.items())
            if kind.inferred_from_labels
        )
        task = next((task for task in others if task.accepts(self.outputs) and task.fits(targets)), self)
        if task is not self:
            journal.assume(f"the task is '{task.name}', from the labels (override with --task)")
        return task.confirmed() if task is not self else self

    def confirmed(self) -> Task:
        """This task, now that labels fit it."""
        return self

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        """A function that brings each label to this task's form, if labels like these need one."""
        return None

    def for_masks(self) -> Task | None:
        """The task to read masks by, if the data should hold some."""
        return None

    def target_from(self, label: Any, context: Any) -> Any:
        """One sample's label, in step with what the preprocessing did to its input. `context` is from the modality."""
        return label

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        """One sample's outputs as `predict` gives them. `context` is from the modality."""
        remedy = f"Export a detector with {NAME_A_DECODER}" if looks_like_a_head(self.manifest.signature) else ""
        raise InputError(
            f"The outputs ({', '.join(map(str, self.outputs))}) are not class scores, boxes or a mask, so there are "
            f"no labels to give. {remedy or 'Name the task with --task'}, or call the Predictor itself for the tensors."
        )

    @property
    def answers_in_pixels(self) -> bool:
        """Whether its answers are boxes, masks or images, which can be drawn, and take a while to decode."""
        return self.label_type in (Objects, Mask, TargetImage)

    @property
    def embedding_output(self) -> TensorSpec:
        raise InputError(
            f"The model gives no embeddings: its task is '{self.name}'. If it is an encoder, export it with --task "
            "embedding."
        )

    def embedding(self, outputs: Tensors) -> Array:
        """One sample's vector."""
        return np.array(outputs[self.embedding_output.name][0], np.float32).ravel()

    def relevance(self, outputs: Tensors) -> Array:
        """A score for each row of the outputs; higher is more relevant."""
        if (scores := first_output(outputs)).ndim > 2 or (scores.ndim == 2 and scores.shape[1] != 1):
            raise InputError(
                f"rerank needs one score for each pair of texts, and the model gives {self.outputs[0]}. If its two "
                "classes mean irrelevant and relevant, export it with --task reranking."
            )
        return scores.reshape(-1)

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        """`decode` as nodes of a standalone graph; None where none can do it. `axes` place an image in the input."""
        return None

    def default_metric(self, targets: Sequence[Any]) -> str:
        """The name of the metric for labels like these."""
        if isinstance(targets[0], Objects):
            return "map"
        if are_binary(targets):
            raise InputError(
                "The labels are several zeros and ones for each sample, and do not fit the outputs as a multi-label "
                "model's would. Name a metric with --metric file.py:function, or use --metric agreement."
            )
        return "r2"

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        """What is scored by class or by target beside any metric, on labels like these."""
        if metric.name not in Task.metrics:
            return ()

        def record(outputs: Tensors, sample: Sample, _: Any) -> Array:
            return error_sums(outputs, sample)

        return (Check(str, "", record, Parts.none, _no_better_than_a_constant, is_of_classes=False),)

    def unscored_metric(self, metric: Metric) -> Metric | None:
        """Return a label-free metric of the outputs that `metric` does not read, if there are any."""
        if metric.imitate:
            return None
        scored = {self.outputs[0].name, *(one.output for one in self.manifest.exits)}
        return self.agreement_of([spec for spec in self.outputs if spec.name not in scored])

    def agreement_of(self, outputs: Sequence[TensorSpec]) -> Metric | None:
        """Return a label-free metric of just these outputs, if there are any."""
        if not outputs:
            return None
        names = first_few((f"'{spec.name}'" for spec in outputs), 3)
        return explained_variance(outputs, f"output {names}" if len(outputs) == 1 else f"outputs {names}", self.exits)

    def label_free_metric(self) -> Metric:
        """Return the metric that a budget is on where the data has no labels."""
        return self.agreement_metric()

    def agreement_metric(self) -> Metric:
        """For data without labels: how well a model keeps the float model's answers."""
        if not self.manifest.task_known:
            journal.assume(
                "the outputs are plain numbers, so each output and each column is judged against its own spread "
                "(if they are class scores, say so with --task)"
            )
        return explained_variance(self.outputs)

    def without_labels(self, metric: Metric) -> Metric | None:
        """The same measure with the float model's answers as the labels, if it has such a form."""
        return None

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """How far outputs are from the float model's on the same samples; 0 is equal. It guides the search."""
        return float(np.mean(list(OutputError(self.outputs, self.answer_outputs).between(reference, outputs).values())))

    def disagreement(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """As `distance`, for a model that computes something else, and whose raw outputs may move without harm."""
        return self.distance(reference, outputs)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        """The training loss for labels like these: one that training/losses.py has."""
        return "binary-cross-entropy" if are_binary(targets) and all(y.size > 1 for y in targets) else "mse"

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        """One sample's prediction and target, as a user's own metric gets them."""
        own = {
            s.name: outputs[s.name] if s.batch_axis is None else outputs[s.name].take(0, s.batch_axis)
            for s in self.outputs
        }
        return first_output(own) if len(own) == 1 else own, sample.target

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int] | None:
        """The true classes, the predicted ones and the number of classes; None where the scores are NaN."""
        raise NotImplementedError

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        return Answer(sample.name, evenly_sampled(first_output(outputs).ravel()).astype(np.float32))

    def changes(self, pairs: AnswerPairs) -> Changes:
        """The classes and samples whose answers changed most."""
        pairs, moved = comparable(pairs), []
        for old, new in pairs:
            error = float(np.sqrt(np.mean(np.square(old.values.astype(np.float64) - new.values))))
            if error > 0:
                moved.append((error, SampleChange(old.sample, outcome=f"RMS change {error:.3g}")))
        return Changes(len(pairs), None, None, (), largest_changes(moved))

    def hidden_change(self, pairs: AnswerPairs) -> str | None:
        """Describe a harmful change in the answers that the task's metrics hardly show, if there is one."""
        return None

    def label(self, index: int, unnamed: str = "class {}") -> str:
        names = self.manifest.labels or ()
        return names[index] if 0 <= index < len(names) else unnamed.format(index)

    def refuse_swapped_columns(self, columns: Array, fits: Array) -> None:
        """`fits` says whether each of these outputs, which miss their own column of labels, fits each other's."""
        pairs = [
            f"output {self.label(said, '{}')!r} fits the labels of {self.label(meant, '{}')!r}"
            for said, meant in columns[np.argwhere(fits)].tolist()
        ]
        if pairs:
            raise InputError(
                f"The labels are in another order than the model's outputs: {first_few(pairs, 3)}. Reorder the data's "
                "columns, or export the model with --labels in the order that it was trained with."
            )

    def class_check(self, record: Callable[[Tensors, Sample], Any], **more: Any) -> Check:
        """Each class's F1. `record` gives a sample's `tally`."""
        return Check(
            lambda index: f"class {self.label(index, '{}')!r}",
            "F1",
            lambda outputs, sample, _: record(outputs, sample),
            **more,
        )

    def beside_other_outputs(self, agreement: Metric) -> Metric:
        return with_other_outputs(agreement, [spec for spec in self.outputs if spec.name not in self.answer_outputs])

    def prediction(self, indices: Array, scores: Array, **more: Any) -> Prediction:
        """The classes at `indices`, best first, with their names."""
        labels = tuple(self.label(index, "{}") for index in indices)
        return Prediction(labels, tuple(scores.tolist()), tuple(indices.tolist()), **more)

    def class_changes(self, before: Counter[int], after: Counter[int], total: Counter[int]) -> tuple[ClassChange, ...]:
        """By count and not by share, where a class of one sample would always lead."""
        moved = [index for index in sorted({*before, *after}) if before[index] != after[index]]
        moved.sort(key=lambda index: (-abs(after[index] - before[index]), after[index] - before[index]))
        return tuple(ClassChange(self.label(i), before[i], after[i], total[i] or None) for i in moved[:_CLASSES_SHOWN])


def register(task: type[Task]) -> None:
    TASKS[task.name] = task


def task_named(name: str) -> type[Task]:
    return TASKS[choose("task", str(name).replace("_", "-"), TASKS)]


def guess_task(signature: Signature) -> str:
    task = next((task for task in reversed(TASKS.values()) if task.recognises(signature.outputs)), Task)
    is_mistaken = not task.lists_objects and len(signature.outputs[0].shape) > 2 and looks_like_a_head(signature)
    return Task.name if is_mistaken else task.name


def choose_task(signature: Signature, wanted: str | None, configured: str | None = None) -> str:
    """The task that the user names, else that of the model's own config, else a guess that is printed."""
    if wanted is None:
        if configured is None:
            configured = guess_task(signature)
            if configured == Task.name and looks_like_a_head(signature):
                journal.assume(
                    f"the outputs are plain numbers, although they look like a detector's. For boxes, export with "
                    f"{NAME_A_DECODER} (or set --task)"
                )
            else:
                journal.assume(f"the task is '{configured}', from the shapes of the outputs (override with --task)")
        return configured
    task = task_named(wanted)
    if not task.accepts(signature.outputs):
        outputs = ", ".join(map(str, signature.outputs))
        raise InputError(f"--task {task.name} needs {task.needs}, and this model's outputs are {outputs}.")
    return task.name


def are_binary(targets: Sequence[Any]) -> bool:
    return all(array.dtype.kind in "iubf" and np.isin(array, (0, 1)).all() for array in map(np.asarray, targets))


def evenly_sampled(values: Array) -> Array:
    size = values.shape[-1]
    return values[..., np.linspace(0, size - 1, min(size, _POINTS)).astype(int)]


def comparable(pairs: AnswerPairs) -> AnswerPairs:
    return [(old, new) for old, new in pairs if old.values.shape == new.values.shape and old.values.size]


def largest_changes(moved: list[tuple[float, SampleChange]]) -> tuple[SampleChange, ...]:
    return tuple(sample for _, sample in sorted(moved, key=lambda pair: -pair[0])[:_SAMPLES_SHOWN])


def changes_in_words(pairs: AnswerPairs) -> Changes:
    """For answers whose `values` are what the model said and, with labels, what is right. `confidence` scores them."""
    moved = []
    for old, new in pairs:
        (before, *truth), after = old.values.tolist(), new.values.tolist()[0]
        if before != after:
            gain = new.confidence - old.confidence
            outcome = "changed" if not truth or gain == 0 else "gained" if gain > 0 else "lost"
            told = (textwrap.shorten(text, _CHARACTERS_SHOWN) or "nothing" for text in (before, after, *truth))
            moved.append((abs(gain), SampleChange(old.sample, *told, outcome=outcome)))  # type: ignore[misc]
    return Changes(len(pairs), len(moved), None, (), largest_changes(moved))


def _no_better_than_a_constant(records: Sequence[Array]) -> str | None:
    error, variance = error_and_variance(records)
    if not error >= variance > 0:
        return None
    return (
        f"The model's mean squared error is {error:.3g}, and guessing the targets' mean would give {variance:.3g}. "
        "Check the targets' order and units, and the inputs' scale."
    )


def no_better_than_guessing(score: str, count: int, guess: str) -> str:
    return f"The model scores {score} on {count:,} samples, and guessing would score {guess}. {LIKELY_CAUSES}"
