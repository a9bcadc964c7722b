"""Semantic segmentation: the first output scores each class at each pixel, or at each voxel of a volume."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape, to_array
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesLoss,
    ConvertsLabels,
    CountsConfusion,
    DecodesInGraph,
    MakesMasks,
    MayTakeMasks,
    PreparesTargets,
    RecognisesOutputs,
    ReportsChanges,
    ReviewsLabels,
)
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.baselines import no_better_than_guessing
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.choosing import inferred_task
from ovdeploy.tasks.class_maps import best_classes
from ovdeploy.tasks.class_metrics import class_check, class_tallies, mean_ratio, rarest_class_step, tally
from ovdeploy.tasks.classification import classes_in
from ovdeploy.tasks.graph_decoding import Decoded, class_mask
from ovdeploy.tasks.image_form import ImageForm
from ovdeploy.tasks.judging import beside_other_outputs, plain_loss
from ovdeploy.tasks.mask_labels import UNSEEN, are_colour_images, black_and_white_reader, open_mask, placed_mask
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.planes import Box, region, resized, shared_part, size_of
from ovdeploy.tasks.prediction import Prediction, prediction_of
from ovdeploy.tasks.reporting import PLAIN_NUMBERS, class_changes, comparable, largest_changes
from ovdeploy.tasks.samples import UNLABELLED, Mask, Sample, are_binary

# How many pixels of each sample are kept to report its changes.
_POINTS = 4096


class Segmentation(
    Task,
    RecognisesOutputs,
    ReviewsLabels,
    PreparesTargets,
    ConvertsLabels,
    MayTakeMasks,
    MakesMasks,
    ChecksParts,
    CountsConfusion,
    ChoosesLoss,
    ReportsChanges,
    DecodesInGraph,
):
    """Gives each pixel of an image, or each voxel of a volume, one class."""

    name = "segmentation"
    needs = "a first output of shape [batch, classes, height, width], or with a depth before the height"
    label_type = Mask
    confusion_unit = "pixels"
    decodes_first_output = True
    metrics: ClassVar = {
        "miou": lambda task: task.overlap("miou"),
        "dice": lambda task: task.overlap("dice"),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and len(outputs[0].shape) in (4, 5)

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs)

    @property
    def class_count(self) -> int | None:
        first = self.outputs[0]
        return classes_in(dataclasses.replace(first, shape=first.shape[::3]) if self._has_classes_last else first)

    @property
    def chooses_classes(self) -> bool:
        """Whether the outputs can be read as classes even without labels to confirm it."""
        return self.manifest.task_known

    @property
    def answer_outputs(self) -> list[str]:
        return [self.outputs[0].name] if self.chooses_classes else []

    @property
    def rank(self) -> int:
        """The number of axes that a mask has: 2 for an image, and 3 for a volume."""
        return len(self.outputs[0].shape) - 2

    def for_labels(self, targets: Sequence[Any]) -> Task:
        """Return the task that these labels show: segmentation, marked as confirmed, if they are masks.

        If the task was only a guess and the labels are colour images, return another that fits, such as image-to-image.
        Otherwise return this task unchanged.
        """
        if self._are_pictures(targets) and (other := inferred_task(self.manifest, targets)):
            return other
        if self._are_class_maps(targets):
            return Segmentation(dataclasses.replace(self.manifest, task_known=True))
        return self

    def for_masks(self) -> Task | None:
        return self

    def target_from(self, label: Any, context: Geometry | None) -> Any:
        """Return a mask as an array, cropped as its image was. Without a crop it keeps its own size."""
        label = open_mask(label) if isinstance(label, str | os.PathLike) else label
        if not (isinstance(label, Image.Image) or hasattr(label, "shape")):
            return label
        label = to_array(label)
        if self._are_pictures([label]):
            # Pictures will correct the guess of this task.
            return ImageForm(self.manifest).target(label, context)
        is_cropped = context and context.size != context.resized and label.squeeze().shape == context.original
        return placed_mask(label.squeeze(), context) if context and is_cropped and label.dtype.kind in "iub" else label

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        return black_and_white_reader(targets, self.rank, self.class_count)

    def class_map(self, outputs: Tensors, size: tuple[int, ...] | None = None, box: Box | None = None) -> Array:
        """Return one sample's class at each pixel. For another `size` or a `box`, scores are interpolated."""
        return self._classes(self._scores(outputs), size, box)

    def _classes(self, scores: Array, size: tuple[int, ...] | None = None, box: Box | None = None) -> Array:
        return best_classes(scores, size, box, are_probabilities=self.manifest.probabilities)

    def decode(self, outputs: Tensors, context: Geometry | None, **options: Any) -> Prediction:
        if context is None:
            mask = seen = self.class_map(outputs)
        else:
            of_original, of_input = shared_part(context)
            inside = region(of_original, context.original)
            steps = self.manifest.modality.image_steps
            if steps and steps.interpolation == "nearest":
                # The input was resized by nearest neighbour, so the mask is too.
                classes = self.class_map(outputs, context.size)[None]
                mask = seen = resized(classes, size_of(inside), "nearest", of_input)[0].astype(np.int32)
            else:
                mask = seen = self.class_map(outputs, size_of(inside), of_input)
            if seen.shape != context.original:
                mask = np.full(context.original, UNSEEN, np.int32)
                mask[inside] = seen
        counts = np.bincount(seen.ravel())
        indices = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return prediction_of(self.manifest, indices, counts[indices] / mask.size, mask=mask)

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return class_mask(self.manifest, outputs, axes, classes_last=self._has_classes_last, unseen=UNSEEN)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "miou" if _are_masks(targets) else super().default_metric(targets)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        def record(outputs: Tensors, sample: Sample) -> Array:
            return tally(*class_tallies(*self.class_pairs(outputs, sample)))

        is_usual = metric.name not in Task.metrics and self._are_class_maps(targets)
        return (class_check(self.manifest, record, baseline_problem=_baseline_problem),) if is_usual else ()

    def overlap(self, name: str) -> Metric:
        """Return the metric that is the mean of each class's IoU, or of its Dice score, pooled over all pixels."""

        def overlaps(outputs: Tensors, sample: Sample) -> Array:
            hits, wanted, given = class_tallies(*self.class_pairs(outputs, sample))
            return np.stack([2 * hits, wanted + given] if name == "dice" else [hits, wanted + given - hits])

        def step(records: Sequence[Array]) -> float:
            shared, covered = np.stack(records, 1)
            return rarest_class_step(shared.sum(0) / np.maximum(covered.sum(0), 1), covered)

        return Metric(name, overlaps, lambda records: mean_ratio(*np.sum(records, 0)), step=step)

    def agreement_metric(self) -> Metric:
        if not self.chooses_classes:
            return super().agreement_metric()

        def record(outputs: Tensors, sample: Sample) -> Array:
            return tally(
                *class_tallies(
                    sample.target.ravel(), self.class_map(outputs).ravel(), max(len(self._scores(outputs)), 2)
                )
            )

        agreement = Metric(
            "agreement",
            lambda outputs, sample: float(np.mean(self.class_map(outputs) == sample.target)),
            imitate=lambda outputs, _: self.class_map(outputs).astype(np.int16),
            checks=(class_check(self.manifest, record),),
            is_gradual=True,
        )
        return beside_other_outputs(self, agreement)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        if self._has_classes_last:
            # Cross-entropy would take the rows for classes. By values, the model can still be distilled.
            return "mse"
        if metric.imitate:
            is_of_classes = self.chooses_classes
        else:
            is_of_classes = metric.name not in Task.metrics and not any((y % 1).any() for y in targets)
        return "cross-entropy" if is_of_classes else plain_loss(targets)

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int]:
        """Return the true and the predicted class of each pixel that has a label, and the number of classes.

        Raise InputError if the sample's label is not a mask of this model's classes.
        """
        truth = self._without_channel(sample.target)
        count = max(len(self._scores(outputs)), 2)
        wanted = f"The mask of {sample.name} must hold a class from 0 to {count - 1} for each pixel, or {UNLABELLED}"
        if truth.ndim != self.rank or not _are_masks([truth]):
            raise InputError(f"{wanted}; it is {format_shape(truth.shape)} {truth.dtype}.")
        is_known = (truth >= 0) & ((truth != UNLABELLED) | (count > UNLABELLED))
        known = truth[is_known].astype(np.int64)
        if (known >= count).any():
            raise InputError(f"{wanted}; it has {known.max()}.")
        return known, self.class_map(outputs, truth.shape)[is_known], count

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        if not self.chooses_classes:
            return PLAIN_NUMBERS.answer(outputs, sample, metric)
        planes = self._scores(outputs)
        # A grid, as points along the flattened image could all fall in a few columns.
        side = round(_POINTS ** (1 / (planes.ndim - 1)))
        for axis, size in enumerate(planes.shape[1:], 1):
            planes = planes.take(np.linspace(0, size - 1, min(size, side)).astype(int), axis)
        return Answer(sample.name, self._classes(planes).ravel().astype(np.int16))

    def changes(self, pairs: AnswerPairs) -> Changes:
        if not self.chooses_classes:
            return PLAIN_NUMBERS.changes(pairs)
        pairs = comparable(pairs)
        total = Counter[int]()
        kept = Counter[int]()
        moved = []
        for old, new in pairs:
            for counter, classes in ((total, old.values), (kept, old.values[old.values == new.values])):
                counter.update(dict(enumerate(np.bincount(classes).tolist())))
            if share := float(np.mean(old.values != new.values)):
                moved.append((share, SampleChange(old.sample, outcome=f"{share:.1%} of pixels")))
        return Changes(
            compared=len(pairs),
            changed=len(moved),
            counted="sampled pixels that keep the float model's class",
            classes=class_changes(self.manifest, total, kept, total),
            samples=largest_changes(moved),
        )

    @functools.cached_property
    def _has_classes_last(self) -> bool:
        """Whether the output is [batch, height, width, classes], as in models from TensorFlow.

        The signs are that the input has its channels last, and that the output has the input's proportions.
        """
        inputs = self.manifest.signature.inputs
        given = inputs[0].shape if inputs else ()
        made = self.outputs[0].shape
        if not len(given) == len(made) == 4 or given[1] in (1, 3) or given[3] not in (1, 3) or made[3] is None:
            return False
        (height, width), (rows, columns) = given[1:3], made[1:3]
        if not (height and width and rows and columns):
            return rows is None and columns is None
        return made[3] < rows and abs(rows / height - columns / width) < 1 / min(height, width)

    def _scores(self, outputs: Tensors) -> Array:
        """Return one sample's scores, with the classes on the first axis."""
        scores: Array = first_output(outputs)[0]
        return scores.transpose(2, 0, 1) if self._has_classes_last else scores

    def _without_channel(self, target: Any) -> Array:
        """Return a mask without its channel axis. Unlike `squeeze`, this keeps the axis of a volume of one slice."""
        mask = np.asarray(target)
        while mask.ndim > self.rank and 1 in (mask.shape[0], mask.shape[-1]):
            mask = mask[0] if len(mask) == 1 else mask[..., 0]
        return mask

    def _are_pictures(self, targets: Sequence[Any]) -> bool:
        """Return whether the task was only guessed from an output of three channels, and these are colour images."""
        may_be_wrong = not self.manifest.task_known and self.rank == 2 and self.class_count == 3
        return may_be_wrong and are_colour_images(targets)

    def _are_class_maps(self, targets: Sequence[Any]) -> bool:
        """Return whether the labels are masks with as many axes as the model's."""
        return _are_masks(targets) and self._without_channel(targets[0]).ndim == self.rank


def _are_masks(targets: Sequence[Any]) -> bool:
    """Return whether the labels hold whole numbers, or only zeros and ones."""
    return np.asarray(targets[0]).dtype.kind in "iub" or are_binary(targets)


def _baseline_problem(records: Sequence[Array]) -> str | None:
    """Return a message if the masks hold one class, or if the float model is no better than guessing.

    It goes by Cohen's kappa over all pixels, since a model that finds nothing gets most of them right.
    """
    classes, *counts = np.concatenate(records, axis=1)
    hits, wanted, given = (np.bincount(classes, side) / max(counts[1].sum(), 1) for side in counts)
    if np.count_nonzero(wanted) < 2:
        return "The masks hold at most one class, so any model that answers with it scores in full. Check their values."
    chance = wanted @ given
    if hits.sum() - chance > 0.05 * (1 - chance):
        return None
    return no_better_than_guessing(f"{hits.sum():.1%} of the pixels", len(records), f"{chance:.1%}")
