"""Object detection, from decoded boxes, scores and labels, or from DETR's logits and pred_boxes."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.base import Prediction, Task, largest_changes
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.coco import average_precision
from ovdeploy.tasks.metrics import Check, Metric, Unstacked, softmax, tally
from ovdeploy.tasks.samples import Objects, Sample

# The score from which predict gives an object, by default.
CONFIDENT = 0.5
_SAME_OBJECT = 0.5
_NOTABLE_SHARE, _NOTABLE_OBJECTS = 0.15, 20


@dataclass(frozen=True)
class Detections:
    boxes: Array
    scores: Array
    classes: Array


class Detection(Task):
    name = "detection"
    needs = "outputs named boxes, scores and labels, or logits and pred_boxes"
    target_kind = "boxes"
    lists_objects = True
    metrics: ClassVar = {"map": lambda _: mean_average_precision(), **Task.metrics}

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        names = {spec.name for spec in outputs}
        return has_decoded_boxes(names) or {"logits", "pred_boxes"} <= names

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs)

    def decode(
        self, outputs: Tensors, context: Geometry | None, *, threshold: float = CONFIDENT, **options: Any
    ) -> Prediction:
        found = detections(outputs, context)
        kept = found.scores >= threshold
        return self.prediction(
            found.classes[kept], found.scores[kept], boxes=tuple(map(tuple, found.boxes[kept].tolist()))
        )

    def agreement_metric(self) -> Metric:
        """AP at an IoU of 0.5, with the float model's confident boxes as the truth."""
        agreement = average_precision("agreement", np.array([_SAME_OBJECT]), detections, imitate=_confident_objects)
        return dataclasses.replace(agreement, checks=(self.class_check(_found_objects),))

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        return (self.class_check(_found_objects),) if isinstance(targets[0], Objects) else ()

    @property
    def answer_outputs(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        if not isinstance(truth := sample.target, Objects):
            return super().for_own_metric(outputs, sample)
        found = detections(outputs, sample.context)
        predicted = Unstacked(boxes=found.boxes, scores=found.scores, labels=found.classes)
        return predicted, Unstacked(boxes=truth.boxes, labels=truth.classes)

    def check_export(self, outputs: Sequence[Tensors]) -> None:
        if not any(len(case.get("scores", [0])) for case in outputs):
            journal.warn("The detector found no object on any check input, so little was compared. Export with --data.")

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        return Answer(sample.name, _confident_objects(outputs, sample).classes)

    def changes(self, pairs: AnswerPairs) -> Changes:
        before, after, moved = Counter[int](), Counter[int](), []
        for old, new in pairs:
            was, now = Counter(old.values.tolist()), Counter(new.values.tolist())
            before.update(was)
            after.update(now)
            if count := (was - now).total() + (now - was).total():
                told = f"{was.total()} object(s)", f"{now.total()} object(s)"
                moved.append((float(count), SampleChange(old.sample, *told, outcome=f"{count} differ")))
        counted = "objects found with confidence"
        return Changes(
            len(pairs), len(moved), counted, self.class_changes(before, after, Counter()), largest_changes(moved)
        )

    def check_changes(self, pairs: AnswerPairs) -> None:
        """mAP goes by the order of scores, so it hardly sees a detector whose scores have all risen or fallen."""
        before, after = (sum(answer.values.size for answer in side) for side in zip(*pairs, strict=True))
        if abs(after - before) >= max(_NOTABLE_SHARE * before, _NOTABLE_OBJECTS):
            journal.warn(
                f"The result finds {after:,} objects with a score of {CONFIDENT} or more, where the float model finds "
                f"{before:,}. The metric hardly shows that: check 'predict --draw', and choose your threshold again."
            )


def mean_average_precision() -> Metric:
    return average_precision("map", np.linspace(0.5, 0.95, 10), detections)


def detections(outputs: Tensors, geometry: Geometry | None) -> Detections:
    """Every candidate object, best first, in the original image's pixels where those are known."""
    height, width = geometry.size if geometry else (1, 1)
    if "pred_boxes" in outputs:
        # DETR: the last class is "no object", and boxes are centre and size as shares of the input.
        shares = softmax(outputs["logits"][0])[:, :-1]
        scores, classes = shares.max(-1), shares.argmax(-1)
        centres, sizes = np.split(outputs["pred_boxes"][0].astype(np.float64), 2, axis=-1)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * [width, height, width, height]
    else:
        boxes = outputs["boxes"].reshape(-1, 4).astype(np.float64)
        scores, classes = outputs["scores"].reshape(-1), outputs["labels"].reshape(-1)
    if geometry:
        scale = np.divide(geometry.original, geometry.resized)[::-1]
        boxes = (boxes + np.tile([geometry.left, geometry.top], 2)) * np.tile(scale, 2)
        boxes = boxes.clip(0, np.tile(geometry.original[::-1], 2))
    order = np.argsort(-scores, kind="stable")
    return Detections(boxes[order], scores[order], classes[order].astype(np.int64))


def _confident_objects(outputs: Tensors, sample: Sample) -> Objects:
    found = detections(outputs, sample.context)
    is_kept = found.scores >= CONFIDENT
    return Objects(found.boxes[is_kept], found.classes[is_kept])


def has_decoded_boxes(output_names: Iterable[str]) -> bool:
    """Whether the model itself has chosen the objects, so that their count and order follow the values."""
    return {"boxes", "scores", "labels"} <= set(output_names)


def _found_objects(outputs: Tensors, sample: Sample) -> Array:
    """The tally of the objects that `predict` gives: each is a hit if it covers a true one of its class."""
    truth, found = sample.target, _confident_objects(outputs, sample)
    is_crowd = np.zeros(len(truth.classes), bool) if truth.crowd is None else truth.crowd.astype(bool)
    boxes, classes = truth.boxes[~is_crowd], truth.classes[~is_crowd].astype(np.int64)
    corners = np.minimum(found.boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(found.boxes[:, None, :2], boxes[:, :2])
    shared, areas = corners.clip(min=0).prod(-1), [(b[:, 2:] - b[:, :2]).prod(-1) for b in (found.boxes, boxes)]
    overlaps = shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-9) * (found.classes[:, None] == classes)
    hits = []
    for row in overlaps if len(classes) else ():
        if row.max() >= _SAME_OBJECT:
            hits.append(classes[row.argmax()])
            overlaps[:, row.argmax()] = 0
    count = max([0, *classes, *found.classes]) + 1
    return tally(
        *(np.bincount(side[side >= 0], minlength=count) for side in (np.array(hits, int), classes, found.classes))
    )
