"""Turns one sample's outputs into labels, scores, boxes and masks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors
from ovdeploy.errors import InputError
from ovdeploy.results import Result, jsonable
from ovdeploy.runtime.images import Geometry

# In a mask: the pixels that a centre crop kept from the model.
UNSEEN = -1


@dataclass(frozen=True)
class Prediction(Result):
    """What a model says of one input, best first.

    A classifier gives its top classes and their probabilities. A detector gives one entry for each
    object, with `boxes` as (left, top, right, bottom) in the original image's pixels. A segmentation
    model gives the classes that it found, their shares of the image, and a `mask` of class indices.
    """

    labels: tuple[str, ...]
    scores: tuple[float, ...]
    indices: tuple[int, ...]
    boxes: tuple[tuple[float, ...], ...] | None = None
    mask: Array | None = field(default=None, repr=False, compare=False)

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data; the mask is left out, being as large as the image."""
        names = ("label", "score", "labels", "scores", "indices", *(() if self.boxes is None else ("boxes",)))
        return {name: jsonable(getattr(self, name)) for name in names}


@dataclass(frozen=True)
class Detections:
    boxes: Array
    scores: Array
    classes: Array


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    shares: Array = powers / powers.sum(-1, keepdims=True)
    return shares


def first_output(outputs: Tensors) -> Array:
    return next(iter(outputs.values()))


def class_scores(outputs: Tensors, manifest: Manifest) -> Array:
    """One sample's score for each class. A single output is the score of class 1 against class 0."""
    scores = first_output(outputs).reshape(-1)
    if scores.size == 1:
        return np.array([1 - scores[0] if manifest.probabilities else 0, scores[0]])
    return scores


def class_map(outputs: Tensors, manifest: Manifest, size: tuple[int, int] | None = None) -> Array:
    """One sample's class at each pixel, at `size` if the model's own resolution is another."""
    scores = first_output(outputs)[0]
    if size and scores.shape[1:] != size:
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in scores)
        scores = np.stack([np.asarray(p.resize(size[::-1], Image.Resampling.BILINEAR)) for p in planes])
    classes: Array = scores[0] > (0.5 if manifest.probabilities else 0) if len(scores) == 1 else scores.argmax(0)
    return classes.astype(np.int32)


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


def interpret(
    outputs: Tensors, manifest: Manifest, geometry: Geometry | None, *, top_k: int, threshold: float
) -> Prediction:
    boxes = mask = None
    if manifest.task == "classification":
        scores = class_scores(outputs, manifest)
        scores = scores if manifest.probabilities else softmax(scores)
        indices = np.argsort(-scores, kind="stable")[:top_k]
        scores = scores[indices]
    elif manifest.task == "detection":
        found = detections(outputs, geometry)
        kept = found.scores >= threshold
        indices, scores = found.classes[kept], found.scores[kept]
        boxes = tuple(map(tuple, found.boxes[kept].tolist()))
    elif manifest.task == "segmentation":
        mask = class_map(outputs, manifest, geometry.size if geometry else None)
        mask = _in_original_pixels(mask, geometry) if geometry else mask
        indices, counts = np.unique(mask[mask != UNSEEN], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        indices, scores = indices[order], counts[order] / mask.size
    else:
        raise InputError(
            f"The outputs ({', '.join(map(str, manifest.signature.outputs))}) are not class scores, boxes "
            "or a mask, so there are no labels to give. Call the Predictor itself for the tensors."
        )
    names = manifest.labels or ()
    labels = tuple(names[index] if 0 <= index < len(names) else str(index) for index in indices)
    return Prediction(labels, tuple(scores.tolist()), tuple(indices.tolist()), boxes, mask)


def _in_original_pixels(mask: Array, geometry: Geometry) -> Array:
    canvas = Image.new("I", geometry.resized[::-1], UNSEEN)
    canvas.paste(Image.fromarray(mask), (geometry.left, geometry.top))
    return np.array(canvas.resize(geometry.original[::-1], Image.Resampling.NEAREST))
