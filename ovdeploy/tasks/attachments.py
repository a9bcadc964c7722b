"""What a detector gives with each box, such as a mask or keypoints, and how far two models differ in it.

A loss runs from 0, for the same values, to 1, for values that say no more of the object than its box does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.decoders import DECODED, Decoder, Size
from ovdeploy.tasks.outputs import first_output

# The variance of a score that is 0 as often as 1.
_SCORE_VARIANCE = 0.25
# The columns of a head that come before its classes.
_BOX_COLUMNS = {"yolov5": 5, "yolox": 5, "yolov8": 4}
_END_TO_END_COLUMNS = 6


class Attachment(Protocol):
    """Reads an extra that a detector gives with each box, such as a mask or keypoints, from the model's outputs."""

    @property
    def name(self) -> str:
        """The attachment's name in a verdict, such as "the masks"."""

    def read(self, outputs: Tensors, rows: Array, boxes: Array, size: Size) -> list[Array]:
        """Return the mask, keypoints or other extra of each object, as one array for each of `rows`.

        `rows` are the objects' indices in the outputs. `boxes` are the float model's boxes for them, in the pixels of
        an input whose height and width are `size`. The values are scaled so that a squared error of 1 means wholly
        wrong.
        """


def loss_between(wanted: Array, got: Array) -> float:
    """Return how far one object's mask or keypoints (`got`) are from the float model's (`wanted`), from 0 to 1.

    It is the mean of the squared differences, each of which is capped at 1.
    """
    return float(np.square(got - wanted).clip(max=1).mean()) if wanted.size else 0.0


@dataclass(frozen=True)
class _Columns:
    """The extra columns of a detector's output table, from column `first` on, which hold such things as keypoints."""

    first: int
    transposed: bool

    def of(self, outputs: Tensors, rows: Array) -> Array:
        """Return these columns for the objects at `rows`."""
        head = first_output(outputs)
        table = head.reshape(head.shape[-2:])
        return np.asarray((table.T if self.transposed else table)[rows, self.first :], np.float64)


@dataclass(frozen=True)
class _PrototypeMasks:
    """Reads masks that are weighted sums of shared planes, as Ultralytics' segmenters give them."""

    weights: _Columns
    planes: str
    name = "the masks"

    def read(self, outputs: Tensors, rows: Array, boxes: Array, size: Size) -> list[Array]:
        masks = []
        for weights, box in zip(self.weights.of(outputs, rows), boxes, strict=True):
            logits = np.tensordot(weights, _inside(outputs[self.planes][0], box, size), 1)
            masks.append((1 + np.tanh(logits / 2)) / 2 / math.sqrt(_SCORE_VARIANCE))
        return masks


@dataclass(frozen=True)
class _PlaneMasks:
    """Reads masks that are a plane of probabilities for each object, as Mask R-CNN gives them."""

    name = "the masks"

    def read(self, outputs: Tensors, rows: Array, boxes: Array, size: Size) -> list[Array]:
        planes = (_inside(outputs["masks"][row], box, size) for row, box in zip(rows, boxes, strict=True))
        return [plane / math.sqrt(_SCORE_VARIANCE) for plane in planes]


@dataclass(frozen=True)
class _Keypoints:
    """Reads an object's keypoints in pixels. With three values for a point, the third scores its visibility."""

    # None for an output called keypoints, as in Keypoint R-CNN.
    columns: _Columns | None
    values_per_point: int
    name = "the keypoints"

    def read(self, outputs: Tensors, rows: Array, boxes: Array, size: Size) -> list[Array]:
        values = self.columns.of(outputs, rows) if self.columns else outputs["keypoints"][rows]
        scaled = []
        for own, box in zip(values, boxes, strict=True):
            # The spread of points that lie anywhere in the box.
            spread = max(math.hypot(*(box[2:] - box[:2])) / math.sqrt(24), 1.0)
            scales = np.array([spread, spread, math.sqrt(_SCORE_VARIANCE)])[: self.values_per_point]
            scaled.append(own.reshape(-1, self.values_per_point) / scales)
        return scaled


@dataclass(frozen=True)
class _PlainColumns:
    """Reads a head's extra columns of unknown meaning, such as a box's angle, in their own units."""

    columns: _Columns
    name = "the columns after the classes"

    def read(self, outputs: Tensors, rows: Array, boxes: Array, size: Size) -> list[Array]:
        return list(self.columns.of(outputs, rows))


def attachment_in(decoder: Decoder, outputs: Sequence[TensorSpec], *, skip_instance_masks: bool) -> Attachment | None:
    """Return a reader of the masks, keypoints or other extras that a detector gives with each box, or None for none.

    With `skip_instance_masks`, an output named masks is not counted as such an extra.
    """
    if decoder.name == DECODED:
        names = {spec.name for spec in outputs}
        if "keypoints" in names:
            return _Keypoints(None, 3)
        return _PlaneMasks() if "masks" in names and not skip_instance_masks else None
    if decoder.name == "end-to-end":
        first = _END_TO_END_COLUMNS
    elif decoder.name in _BOX_COLUMNS and decoder.classes:
        first = _BOX_COLUMNS[decoder.name] + decoder.classes
    else:
        return None
    count = (outputs[0].shape[-2 if decoder.transposed else -1] or 0) - first
    if count <= 0:
        return None
    columns = _Columns(first, decoder.transposed)
    for spec in outputs[1:]:
        if len(spec.shape) == 4 and spec.shape[1] == count:
            return _PrototypeMasks(columns, spec.name)
    if count % 3 == 0 or count % 2 == 0:
        return _Keypoints(columns, 3 if count % 3 == 0 else 2)
    return _PlainColumns(columns)


def _inside(planes: Array, box: Array, size: Size) -> Array:
    """Return the crop of `planes` that `box` covers.

    The box is in the pixels of an input whose height and width are `size`. The planes span that whole input, at any
    resolution.
    """
    height, width = planes.shape[-2:]
    left, top, right, bottom = (box * np.array([width / size[1], height / size[0]] * 2)).clip(0)
    return np.asarray(planes[..., int(top) : math.ceil(bottom), int(left) : math.ceil(right)], np.float64)
