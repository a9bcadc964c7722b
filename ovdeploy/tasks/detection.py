"""Object detection, with instance masks where the model has them. A `Decoder` reads the model's head."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import (
    ChecksParts,
    DecodesInGraph,
    FeedsOwnMetrics,
    FindsItsOutputs,
    ListsObjects,
    RecognisesOutputs,
    ReportsChanges,
    SeesHiddenChanges,
)
from ovdeploy.tasks.attachments import attachment_in, loss_between
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.boxes import Detections, have_area, instance_mask, overlaps, suppress
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.class_metrics import class_check, rarest_class_step, tally
from ovdeploy.tasks.coco import (
    COCO_OVERLAPS,
    HIT,
    IGNORED,
    MOST_OF_A_CLASS,
    Matches,
    match,
    mean_average_precision,
    pooled_average_precision,
)
from ovdeploy.tasks.decoders import DECODED, LISTS, Decoder, require_threshold
from ovdeploy.tasks.graph_boxes import objects
from ovdeploy.tasks.graph_decoding import Decoded
from ovdeploy.tasks.heads import NAME_A_DECODER, evident_decoder, input_size, require_order
from ovdeploy.tasks.judging import agreement_of, outputs_and_target
from ovdeploy.tasks.metrics import Check, Metric, Unstacked
from ovdeploy.tasks.prediction import Prediction, prediction_of
from ovdeploy.tasks.reporting import class_changes, largest_changes
from ovdeploy.tasks.samples import InstanceMask, Objects, Sample

# mAP needs the unlikely objects too, whatever threshold an application uses.
EVALUATION_THRESHOLD = 0.001
# The IoU from which two boxes show the same object.
_SAME_OBJECT = np.array([0.5])
# A change in the number of confident objects is notable from this share of them, and from this count.
_NOTABLE_SHARE = 0.15
_NOTABLE_OBJECTS = 20
# In one image: about what a score that moves by 0.07 causes, or a box that loses a twentieth of its IoU.
_NOTABLE_CHANGE = 0.01
# The distance looks at so many of each image's best objects.
_OBJECTS_COMPARED = 100
# It seeks their partners among so many candidates.
_PARTNERS = 3000
# Masks and keypoints are compared for so many of each image's best objects.
_OBJECTS_WITH_ATTACHMENTS = 20


class Detection(
    Task,
    RecognisesOutputs,
    ListsObjects,
    ChecksParts,
    FindsItsOutputs,
    FeedsOwnMetrics,
    ReportsChanges,
    SeesHiddenChanges,
    DecodesInGraph,
):
    """Finds the objects in an image, each with a box, a class and a score."""

    name = "detection"
    needs = f"outputs named boxes, scores and labels, or a decoder ({NAME_A_DECODER})"
    label_type = Objects
    metrics: ClassVar = {
        "map": lambda task: task.average_precision("map", COCO_OVERLAPS),
        "map50": lambda task: task.average_precision("map50", _SAME_OBJECT),
        "mask-map": lambda task: task.average_precision("mask-map", COCO_OVERLAPS, by_masks=True),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return evident_decoder(outputs) is not None

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        return cls.accepts(outputs)

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The decoder that reads this model's outputs: the manifest's, or else the one that their names show."""
        if decoder := self.manifest.decoder or evident_decoder(self.outputs):
            return decoder
        raise InputError(f"The detector's outputs cannot be read. Export it again with {NAME_A_DECODER}.")

    @property
    def class_count(self) -> int | None:
        return self.manifest.decoder.classes if self.manifest.decoder else None

    def has_instance_masks(self) -> bool:
        return self.decoder.name == DECODED and any(spec.name == "masks" for spec in self.outputs)

    def detections(
        self, outputs: Tensors, geometry: Geometry | None, threshold: float, nms_threshold: float | None = None
    ) -> Detections:
        require_order(self.decoder, outputs)
        found = self._candidates(outputs, geometry, threshold)
        if self.decoder.needs_nms or nms_threshold is not None:
            found = suppress(found, self.decoder.nms_threshold if nms_threshold is None else nms_threshold)
        found = found.in_original_pixels(geometry) if geometry else found
        return found[have_area(found.boxes)] if self.decoder.needs_nms else found

    @property
    def decoded_outputs(self) -> list[str]:
        return [spec.name for spec in self.outputs if spec not in self._unread_outputs]

    def decode(
        self,
        outputs: Tensors,
        context: Geometry | None,
        *,
        threshold: float | None = None,
        nms_threshold: float | None = None,
        with_masks: bool = True,
        **options: Any,
    ) -> Prediction:
        if nms_threshold is not None:
            require_threshold("NMS", nms_threshold)
        if threshold is None:
            threshold = self.decoder.score_threshold
        found = self.detections(outputs, context, threshold, nms_threshold)
        masks = None
        parts = self._masks(outputs, found, context) if with_masks and context else None
        if context and parts is not None:
            masks = np.array([part.within(0, 0, *context.original) for part in parts], bool)
            masks = masks.reshape(len(parts), *context.original)
        return prediction_of(
            self.manifest, found.classes, found.scores, boxes=tuple(map(tuple, found.boxes.tolist())), masks=masks
        )

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        if axes is None:
            return None
        return objects(self.decoder, outputs, axes, EVALUATION_THRESHOLD, with_masks=self.has_instance_masks())

    def default_metric(self, targets: Sequence[Any]) -> str:
        are_masks = all(isinstance(target, Objects) and target.masks is not None for target in targets)
        return "mask-map" if are_masks and self.has_instance_masks() else super().default_metric(targets)

    def average_precision(self, name: str, thresholds: Array, *, by_masks: bool = False) -> Metric:
        """Return the metric that is COCO's mAP over these IoU thresholds, of the boxes or of the masks.

        Raise InputError if masks are asked for and the model gives none.
        """
        if by_masks and not self.has_instance_masks():
            raise InputError(f"The metric {name} needs an output named masks, as Mask R-CNN has. Use --metric map.")

        def record(outputs: Tensors, sample: Sample) -> Matches:
            if not isinstance(sample.target, Objects) or (by_masks and sample.target.masks is None):
                wanted = "a mask for each object" if by_masks else "boxes"
                raise InputError(f"The metric {name} needs {wanted}, and {sample.name} has another kind of label.")
            found = self.detections(outputs, sample.context, EVALUATION_THRESHOLD)
            masks = self._masks(outputs, found, sample.context) if by_masks else None
            return match(found, sample.target, thresholds, masks)

        return Metric(name, record, mean_average_precision, step=_step_of_one_image, steadier=pooled_average_precision)

    def agreement_metric(self) -> Metric:
        """Return the mAP at an IoU of 0.5, with the float model's confident objects as the truth."""

        def imitate(outputs: Tensors, sample: Sample) -> Objects:
            found = self._confident(outputs, sample)
            # mAP reads only so many objects of an image, so the rest must not count as missed.
            beyond = np.arange(len(found)) >= MOST_OF_A_CLASS
            masks = self._masks(outputs, found, sample.context)
            return Objects(found.boxes, found.classes, masks=masks, difficult=beyond)

        agreement = self.average_precision("agreement", _SAME_OBJECT, by_masks=self.has_instance_masks())
        return dataclasses.replace(agreement, imitate=imitate, checks=(self._class_check(labelled=False),))

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        return (self._class_check(labelled=True),) if isinstance(targets[0], Objects) else ()

    @property
    def answer_outputs(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return how far the objects in `outputs` are from the float model's, in `reference`; 0 is equal.

        Each object is compared in score and box with the other model's most similar one, and confident objects count
        most. That one is sought before NMS, so it makes no difference which of two like boxes NMS keeps.
        """
        distance = self.object_distance([(one, None) for one in reference], [(one, None) for one in outputs])
        return super().distance(reference, outputs) if distance is None else distance

    def object_distance(
        self, reference: Sequence[tuple[Tensors, Geometry | None]], outputs: Sequence[tuple[Tensors, Geometry | None]]
    ) -> float | None:
        error = energy = 0.0
        for pair in zip(reference, outputs, strict=True):
            sides = []
            for tensors, geometry in pair:
                candidates = self._candidates(tensors, geometry, EVALUATION_THRESHOLD)[:_PARTNERS]
                sides.append(candidates.in_original_pixels(geometry) if geometry else candidates)
            for own, others in (sides, sides[::-1]):
                found = suppress(own, self.decoder.nms_threshold) if self.decoder.needs_nms else own
                # A box in the padding is empty in the image, and is no answer.
                found = (found[have_area(found.boxes)] if pair[0][1] else found)[:_OBJECTS_COMPARED]
                error += _unmatched(found, others)
                energy += float(np.square(found.scores).sum())
        return error / energy if energy and math.isfinite(error) else None

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        truth = sample.target
        if not isinstance(truth, Objects):
            return outputs_and_target(self.outputs, outputs, sample)
        found = self.detections(outputs, sample.context, EVALUATION_THRESHOLD if self.decoder.needs_nms else -math.inf)
        predicted = Unstacked(boxes=found.boxes, scores=found.scores, labels=found.classes)
        return predicted, Unstacked(boxes=truth.boxes, labels=truth.classes)

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        found = self._confident(outputs, sample)
        return Answer(sample.name, np.column_stack([found.classes, found.scores, found.boxes]).astype(np.float32))

    def changes(self, pairs: AnswerPairs) -> Changes:
        before = Counter[int]()
        after = Counter[int]()
        moved = []
        for old, new in pairs:
            was = _detections_in(old)
            now = _detections_in(new)
            before.update(was.classes.tolist())
            after.update(now.classes.tolist())
            error = _unmatched(was, now) + _unmatched(now, was)
            if error > _NOTABLE_CHANGE:
                hits = match(now, Objects(was.boxes, was.classes), _SAME_OBJECT).outcomes == HIT
                count = len(was) + len(now) - 2 * int(hits.sum())
                outcome = f"{count} differ" if count else "boxes or scores moved"
                change = SampleChange(old.sample, f"{len(was)} object(s)", f"{len(now)} object(s)", outcome=outcome)
                moved.append((error, change))
        return Changes(
            compared=len(pairs),
            changed=len(moved),
            counted="objects found with confidence",
            classes=class_changes(self.manifest, before, after, Counter()),
            samples=largest_changes(moved),
        )

    def hidden_change(self, pairs: AnswerPairs) -> str | None:
        """Return a message if the candidate finds far more or fewer confident objects than the float model.

        mAP misses such a change, since it depends only on the order of the scores.
        """
        before, after = (sum(len(answer.values) for answer in side) for side in zip(*pairs, strict=True))
        if abs(after - before) < max(_NOTABLE_SHARE * before, _NOTABLE_OBJECTS):
            return None
        return (
            f"it finds {after:,} objects with a score of {self.decoder.score_threshold:g} or more, where the float "
            f"model finds {before:,}"
        )

    def unscored_metric(self, metric: Metric) -> Metric | None:
        """Return a label-free metric of the outputs that `metric` ignores, or None if there are none.

        That is each object's mask or keypoints, or else any outputs that the decoder does not read.
        """
        are_masks_scored = metric.name in ("mask-map", "agreement")
        kind = attachment_in(self.decoder, self.outputs, skip_instance_masks=are_masks_scored)
        if kind is None:
            return agreement_of(self, self._unread_outputs)

        def imitate(outputs: Tensors, sample: Sample) -> tuple[Detections, list[Array]]:
            found = self._candidates(outputs, sample.context, self.decoder.score_threshold)
            found = suppress(found, self.decoder.nms_threshold) if self.decoder.needs_nms else found
            found = found[:_OBJECTS_WITH_ATTACHMENTS]
            return found, kind.read(outputs, found.rows, found.boxes, self._input_size(sample.context))

        def record(outputs: Tensors, sample: Sample) -> tuple[float, int]:
            found, wanted = sample.target
            others = self._candidates(outputs, sample.context, EVALUATION_THRESHOLD)[:_PARTNERS]
            if not len(found) or not len(others):
                return 0.0, 0
            # An object that is lost altogether is for the main metric to count.
            likeness = overlaps(found.boxes, others.boxes) * (found.classes[:, None] == others.classes)
            kept = np.flatnonzero(likeness.max(1) >= _SAME_OBJECT[0])
            rows = others.rows[likeness.argmax(1)[kept]]
            got = kind.read(outputs, rows, found.boxes[kept], self._input_size(sample.context))
            return sum(loss_between(wanted[index], own) for index, own in zip(kept, got, strict=True)), len(kept)

        def value(records: Sequence[tuple[float, int]]) -> float:
            loss, objects = np.sum(records, 0)
            return float(1 - loss / max(objects, 1))

        return Metric(kind.name, record, value, imitate=imitate)

    @property
    def _unread_outputs(self) -> list[TensorSpec]:
        """The outputs that the decoder does not read, such as a map of the road beside the table of cars."""
        if self.decoder.name in ("paddle", "mmdet"):
            # The second output holds the number of rows, or their classes.
            return list(self.outputs[2:])
        is_one_table = self.decoder.name in ("yolov5", "yolov8", "yolox", "ssd", *LISTS)
        return list(self.outputs[1:]) if is_one_table else []

    def _input_size(self, geometry: Geometry | None) -> tuple[int, int]:
        size = geometry.size if geometry else self.manifest.modality.size or input_size(self.manifest.signature)
        return size or (1, 1)

    def _candidates(self, outputs: Tensors, geometry: Geometry | None, threshold: float) -> Detections:
        """Return the objects that reach the threshold before NMS, in the pixels of the model's input."""
        return self.decoder.candidates(outputs, self._input_size(geometry), threshold)

    def _confident(self, outputs: Tensors, sample: Sample) -> Detections:
        """Return the objects that `predict` gives by default."""
        return self.detections(outputs, sample.context, self.decoder.score_threshold)

    def _masks(self, outputs: Tensors, found: Detections, geometry: Geometry) -> list[InstanceMask] | None:
        """Return the mask of each found object in the original image, or None if the model gives no masks."""
        if not self.has_instance_masks():
            return None
        planes = outputs["masks"].reshape(-1, *outputs["masks"].shape[-2:])
        return [instance_mask(planes[row], geometry) for row in found.rows]

    def _class_check(self, *, labelled: bool) -> Check:
        """Return the check of each class's F1, in which a confident object is a hit if it covers a true one."""

        def record(outputs: Tensors, sample: Sample) -> Array:
            matches = match(self._confident(outputs, sample), sample.target, _SAME_OBJECT)
            outcomes = matches.outcomes[:, 0]
            sides = matches.classes[outcomes == HIT], matches.wanted, matches.classes[outcomes != IGNORED]
            count = max(side.max(initial=0) for side in sides) + 1
            return tally(*(np.bincount(side[side >= 0], minlength=count) for side in sides))

        def problem(records: Sequence[Array]) -> str | None:
            if any(record[2].any() for record in records):
                return None
            if labelled:
                return f"The {len(records):,} images hold no annotated object, so mAP has no value. Check the labels."
            return (
                f"The float model finds no object with a score of {self.decoder.score_threshold:g} or more in "
                f"{len(records):,} images. Check its preprocessing, or export it with a lower --score-threshold."
            )

        return class_check(self.manifest, record, baseline_problem=problem)


def _detections_in(answer: Answer) -> Detections:
    """Return the objects that `Detection.answer` kept as rows of class, score and box."""
    table = answer.values
    return Detections(
        boxes=table[:, 2:], scores=table[:, 1], classes=table[:, 0].astype(int), rows=np.arange(len(table))
    )


def _step_of_one_image(records: Sequence[Matches]) -> float:
    """Return how far mAP falls if an image of the rarest class loses its objects. Each class is taken as average."""
    classes = np.unique(np.concatenate([record.wanted for record in records]))
    objects = np.array([np.bincount(classes.searchsorted(one.wanted), minlength=len(classes)) for one in records])
    return rarest_class_step(np.full(len(classes), mean_average_precision(records)), objects)


def _unmatched(found: Detections, others: Detections) -> float:
    """Return how badly `others` reproduce the objects in `found`, as a sum of squared errors in score and box.

    Each object is compared with the most similar one of its class. One that has no match costs its score squared.
    """
    # Squared, so that small errors add up over layers as they do in the outputs. It is zero from an IoU of 0.5 down.
    likeness = np.maximum(1 - np.square(2 * (1 - overlaps(found.boxes, others.boxes))), 0)
    likeness *= found.classes[:, None] == others.classes
    own = found.scores.astype(np.float64)
    theirs = others.scores.astype(np.float64)
    gains = 2 * own[:, None] * theirs * likeness - np.square(theirs)
    return float((np.square(own) - gains.max(1, initial=0)).sum())
