"""Semantic segmentation: the first output scores each class at each pixel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.base import (
    Prediction,
    Task,
    are_binary,
    comparable,
    evenly_sampled,
    largest_changes,
    no_better_than_guessing,
)
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.classification import classes_in
from ovdeploy.tasks.metrics import Check, Metric, class_tallies, first_output, mean_ratio, tally
from ovdeploy.tasks.samples import UNLABELLED, Sample

# In a mask: the pixels that a centre crop kept from the model.
UNSEEN = -1


_MASKS_SEEN, _WHITE = 32, 255


class Segmentation(Task):
    name = "segmentation"
    needs = "a first output of shape [batch, classes, height, width]"
    target_kind = "masks"
    confusion_unit = "pixels"
    metrics: ClassVar = {"miou": lambda task: task.mean_iou(), **Task.metrics}

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and len(outputs[0].shape) == 4

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs)

    @property
    def class_count(self) -> int | None:
        return classes_in(self.outputs[0])

    @property
    def chooses_classes(self) -> bool:
        return self.manifest.task_known

    @property
    def answer_outputs(self) -> list[str]:
        return [self.outputs[0].name] if self.chooses_classes else []

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        """In Pascal VOC's masks 255 is "ignore". In black-and-white ones it is the foreground, and no pixel is 1."""
        with_white = 0
        for mask in map(np.asarray, targets):
            if mask.dtype.kind not in "iuf" or mask.squeeze().ndim != 2 or np.mean((mask > 15) & (mask < 240)) > 0.2:
                return None
            # Smoothed or compressed edges have any grey value, and not only a few class indices.
            greys = mask[(mask > 0) & (mask != _WHITE)]
            if greys.size and greys.max() < (self.class_count or 2):
                return None
            with_white += bool((mask == _WHITE).any())
            if with_white == _MASKS_SEEN:
                break
        if not with_white:
            return None
        if self.class_count != 2:
            raise InputError(
                f"The masks are black and white, and the model has {self.class_count} classes. A mask must hold each "
                f"pixel's class index; {UNLABELLED} marks the pixels to ignore."
            )
        journal.assume("the masks are black and white, so 255 is the foreground and not a pixel to ignore")
        return lambda mask: np.where(np.asarray(mask) < 0, mask, np.asarray(mask) > _WHITE // 2).astype(np.int32)

    def class_map(self, outputs: Tensors, size: tuple[int, int] | None = None) -> Array:
        """One sample's class at each pixel, at `size` if the model's own resolution is another."""
        scores = first_output(outputs)[0]
        if size and scores.shape[1:] != size:
            planes = (Image.fromarray(plane.astype(np.float32)) for plane in scores)
            scores = np.stack([np.asarray(p.resize(size[::-1], Image.Resampling.BILINEAR)) for p in planes])
        classes: Array = (
            scores[0] > (0.5 if self.manifest.probabilities else 0) if len(scores) == 1 else scores.argmax(0)
        )
        return classes.astype(np.int32)

    def decode(self, outputs: Tensors, context: Geometry | None, **options: Any) -> Prediction:
        mask = (
            _in_original_pixels(self.class_map(outputs, context.size), context) if context else self.class_map(outputs)
        )
        indices, counts = np.unique(mask[mask != UNSEEN], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return self.prediction(indices[order], counts[order] / mask.size, mask=mask)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "miou" if _are_masks(targets) else super().default_metric(targets)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        def record(outputs: Tensors, sample: Sample) -> Array:
            return tally(*class_tallies(*self.class_pairs(outputs, sample)))

        is_usual = metric.name not in Task.metrics and _are_masks(targets) and np.squeeze(targets[0]).ndim == 2
        return (self.class_check(record, baseline_problem=_baseline_problem),) if is_usual else ()

    def mean_iou(self) -> Metric:
        """The mean of each class's intersection over union, pooled over all pixels."""

        def overlaps(outputs: Tensors, sample: Sample) -> Array:
            hits, wanted, given = class_tallies(*self.class_pairs(outputs, sample))
            return np.stack([hits, wanted + given - hits])

        return Metric("miou", overlaps, lambda records: mean_ratio(*np.sum(records, 0)))

    def agreement_metric(self) -> Metric:
        if not self.chooses_classes:
            return super().agreement_metric()

        def record(outputs: Tensors, sample: Sample) -> Array:
            return tally(
                *class_tallies(
                    sample.target.ravel(), self.class_map(outputs).ravel(), max(first_output(outputs).shape[1], 2)
                )
            )

        agreement = Metric(
            "agreement",
            lambda outputs, sample: float(np.mean(self.class_map(outputs) == sample.target)),
            imitate=lambda outputs, _: self.class_map(outputs).astype(np.int16),
            checks=(self.class_check(record),),
        )
        return self.beside_other_outputs(agreement)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        fit = metric.name not in Task.metrics and not any((y % 1).any() for y in targets)
        return "cross-entropy" if (self.chooses_classes if metric.imitate else fit) else super().loss(metric, targets)

    def class_pairs(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array, int]:
        """The true and the predicted class of each pixel that has a label, and the number of classes."""
        truth, count = np.asarray(sample.target).squeeze(), max(first_output(outputs).shape[1], 2)
        wanted = f"The mask of {sample.name} must hold a class from 0 to {count - 1} for each pixel, or {UNLABELLED}"
        if truth.ndim != 2 or not _are_masks([truth]):
            raise InputError(f"{wanted}; it is {format_shape(truth.shape)} {truth.dtype}.")
        is_known = (truth >= 0) & ((truth != UNLABELLED) | (count > UNLABELLED))
        known = truth[is_known].astype(np.int64)
        if (known >= count).any():
            raise InputError(f"{wanted}; it has {known.max()}.")
        return known, self.class_map(outputs, truth.shape)[is_known], count

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        if not self.chooses_classes:
            return super().answer(outputs, sample, metric)
        planes = first_output(outputs)[0]
        return Answer(sample.name, self.class_map({"points": evenly_sampled(planes.reshape(len(planes), -1))[None]}))

    def changes(self, pairs: AnswerPairs) -> Changes:
        if not self.chooses_classes:
            return super().changes(pairs)
        pairs = comparable(pairs)
        total, kept, moved = Counter[int](), Counter[int](), []
        for old, new in pairs:
            total.update(old.values.tolist())
            kept.update(old.values[old.values == new.values].tolist())
            if share := float(np.mean(old.values != new.values)):
                moved.append((share, SampleChange(old.sample, outcome=f"{share:.1%} of pixels")))
        counted = "sampled pixels that keep the float model's class"
        return Changes(len(pairs), len(moved), counted, self.class_changes(total, kept, total), largest_changes(moved))


def _in_original_pixels(mask: Array, geometry: Geometry) -> Array:
    canvas = Image.new("I", geometry.resized[::-1], UNSEEN)
    canvas.paste(Image.fromarray(mask), (geometry.left, geometry.top))
    return np.array(canvas.resize(geometry.original[::-1], Image.Resampling.NEAREST))


def _are_masks(targets: Sequence[Any]) -> bool:
    return np.asarray(targets[0]).dtype.kind in "iub" or are_binary(targets)


def _baseline_problem(records: Sequence[Array]) -> str | None:
    """By Cohen's kappa over all pixels, since a model that finds nothing gets most of them right."""
    classes, *counts = np.concatenate(records, axis=1)
    hits, wanted, given = (np.bincount(classes, side) / max(counts[1].sum(), 1) for side in counts)
    if np.count_nonzero(wanted) < 2:
        return "The masks hold at most one class, so any model that answers with it scores in full. Check their values."
    if hits.sum() - (chance := wanted @ given) > 0.05 * (1 - chance):
        return None
    return no_better_than_guessing(f"{hits.sum():.1%} of the pixels", len(records), f"{chance:.1%}")
