"""Builds the outputs of a package's graph for each task but detection, for programs that have only OpenVINO."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from openvino import opset13 as ops

from ovdeploy.modalities.image_graph import Axes, Axis, along_both_axes, resample
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, Symbols, arange, concatenate, symbol, where
from ovdeploy.tasks.array_ops import GRAPH
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.model_facts import ModelFacts
from ovdeploy.tasks.scores import (
    class_probabilities,
    class_scores,
    is_foreground,
    label_probabilities,
    relevance_scores,
)

_TOP_K = 5
_EVERY_SCORE = "each class's probability"
_NAMED = "class indices, best first"


@dataclass(frozen=True)
class Decoded:
    """The graph nodes that give decoded answers, such as labels and scores, in place of a packaged model's raw outputs.

    Attributes:
        outputs: Each one with what it holds, in words. A name that a `Prediction` has too is checked against that.
        read: The names of the model's outputs that they replace. The others stay.
        threshold: The score that the output `count` counts from, where there is such an output.
        least_score: The lowest score that is listed, where some are left out.
    """

    outputs: dict[str, tuple[Symbol, str]]
    read: Sequence[str]
    threshold: float | None = None
    least_score: float | None = None


def top_classes(manifest: ModelFacts, outputs: Symbols) -> Decoded:
    """Build the outputs of a classifier: every class's probability, and the best few classes with their scores."""
    exits = manifest.exits or (Exit(next(iter(outputs)), None, manifest.probabilities),)

    def shares_at(one: Exit) -> Symbol:
        scores = class_scores(GRAPH, _rows(manifest, outputs, one.output), are_probabilities=one.probabilities)
        shares: Symbol = class_probabilities(GRAPH, scores, are_probabilities=one.probabilities)
        return shares

    shares = shares_at(exits[-1])
    for earlier in reversed(exits[:-1]):
        own = shares_at(earlier)
        shares = where(own.max(1, keepdims=True) >= earlier.threshold, own, shares)
    count = shares.fixed_size(1)
    scores, labels = shares.top(min(count, _TOP_K) if count else shares.size(1).at_most(_TOP_K), 1)
    return Decoded(
        {"probabilities": (shares, _EVERY_SCORE), "labels": (labels, _NAMED), "scores": (scores, "their scores")},
        [one.output for one in exits],
    )


def _rows(manifest: ModelFacts, outputs: Symbols, name: str) -> Symbol:
    """Return an output as one flat float32 row for each sample, even after a squeeze()."""
    spec = next(spec for spec in manifest.signature.outputs if spec.name == name)
    output = outputs[name].astype(np.float32)
    if spec.batch_axis == 0 and None not in spec.shape[1:]:
        return output.reshape(-1, int(np.prod([size or 1 for size in spec.shape[1:]])))
    return output.reshape(0 if spec.batch_axis == 0 else 1, -1)


def labels_that_apply(manifest: ModelFacts, outputs: Symbols, threshold: float) -> Decoded:
    """Build the outputs of a multi-label model: the labels by their probability, and how many of them apply."""
    first = next(iter(outputs))
    shares = label_probabilities(GRAPH, _rows(manifest, outputs, first), are_probabilities=manifest.probabilities)
    scores, labels = shares.top(shares.fixed_size(1), 1)
    answers = {
        "probabilities": (shares, _EVERY_SCORE),
        "labels": (labels, _NAMED),
        "scores": (scores, "their scores"),
        "count": ((shares >= threshold).count(1), f"how many of them apply, with a score of {threshold:g} or more"),
    }
    return Decoded(answers, [first], threshold=threshold)


def plain_values(manifest: ModelFacts, outputs: Symbols) -> Decoded:
    """Build the output of a regressor: one number for each target."""
    first = next(iter(outputs))
    return Decoded({"values": (_rows(manifest, outputs, first), "one number for each target")}, [first])


def embedding_alone(manifest: ModelFacts, outputs: Symbols, name: str) -> Decoded:
    """Build the only output of a packaged embedding model: the vector in the output `name`. All others are dropped."""
    return Decoded({"values": (_rows(manifest, outputs, name), "the embedding")}, list(outputs))


def relevance_score(manifest: ModelFacts, outputs: Symbols) -> Decoded:
    """Build the output of a reranker: one score for each pair of texts."""
    first = next(iter(outputs))
    scores = relevance_scores(GRAPH, _rows(manifest, outputs, first), are_probabilities=manifest.probabilities)
    return Decoded({"values": (scores, "each pair's score; higher is more relevant")}, [first])


def class_mask(
    manifest: ModelFacts, outputs: Symbols, axes: Axes | None, *, classes_last: bool, unseen: int
) -> Decoded:
    """Build the graph nodes that turn a segmentation model's scores into a mask of each pixel's class index.

    With `axes`, which say how the image was resized and cropped, the mask has the original image's size, and pixels
    that were cropped away get the value `unseen`. `classes_last` says that the classes are on the scores' last axis.
    """
    first, scores = next(iter(outputs.items()))
    scores = (scores.transpose(0, 3, 1, 2) if classes_last else scores).astype(np.float32)

    def classes(batch: Symbol) -> Symbol:
        if batch.fixed_size(1) != 1:
            return batch.argmax(1).astype(np.int32)
        foreground: Symbol = is_foreground(batch[:, 0], are_probabilities=manifest.probabilities)
        return foreground.astype(np.int32)

    if axes is None:
        return Decoded({"mask": (classes(scores), "each pixel's class index")}, [first])
    planes = scores[0]
    parts = [_SeenPart(axis, axis.original) for axis in axes]
    steps = manifest.modality.image_steps
    if steps and steps.interpolation == "nearest":
        sizes = [symbol(axis.size) for axis in axes]
        whole = [_SeenPart(Axis(size, size, symbol(0), size), size) for size in sizes]
        mask = _resized(classes(_resized(planes, whole, "bilinear")[None]), parts, "nearest").astype(np.int32)
    else:
        mask = classes(_resized(planes, parts, "bilinear")[None])
    (top, bottom), (left, right) = ((part.start, part.whole - part.end) for part in parts)
    edges = (concatenate([symbol([0]), a[None], b[None]]).astype(np.int64) for a, b in ((top, left), (bottom, right)))
    mask = mask.apply(ops.pad, *edges, "constant", symbol(unseen, np.int32))
    return Decoded({"mask": (mask, f"each pixel's class index in the image; {unseen} where a crop hid it")}, [first])


def picture(
    manifest: ModelFacts, outputs: Symbols, axes: Axes, scale: tuple[Array, Array] | None, *, channels_last: bool
) -> Decoded:
    """Build the graph nodes that turn an image-to-image model's output into uint8 pixels, or into a depth map.

    The result is resized to the original image's scale, by `axes`. `scale` holds the output's value for black and the
    distance from that to white, or is None for a depth map.
    """
    first, batch = next(iter(outputs.items()))
    planes = batch[0].astype(np.float32)
    if planes.ndim == 2:
        planes = planes[None]
    elif channels_last:
        planes = planes.transpose(2, 0, 1)
    # A model that enlarges does so to the original too.
    factors = [(planes.size(n) / axis.size).at_least(1) if scale else 1 for n, axis in enumerate(axes, 1)]
    parts = [_SeenPart(axis, (axis.original * factor).round()) for axis, factor in zip(axes, factors, strict=True)]
    if scale is None:
        return Decoded({"values": (_resized(planes, parts, "bilinear"), "each pixel's depth")}, [first])
    planes = _resized((planes - scale[0]) / scale[1], parts, "bicubic")
    steps = manifest.modality.image_steps
    is_bgr = steps is not None and steps.color == "BGR" and planes.fixed_size(0) != 1
    levels = ((planes.take([2, 1, 0]) if is_bgr else planes).clip(0, 1) * 255).round().astype(np.uint8)
    return Decoded({"values": (levels.transpose(1, 2, 0)[None], "the output image, in RGB or grey")}, [first])


class _SeenPart:
    """The range of pixels, from `start` to `end` along one axis of an image, that a crop left for the model to see.

    The values are graph nodes, and are for an image that is `whole` pixels long on that axis.
    """

    def __init__(self, axis: Axis, whole: Symbol) -> None:
        low, high = axis.offset.at_least(0), (axis.offset + axis.size).at_most(axis.resized)
        self.whole = whole
        self.start = (low * whole / axis.resized).round().at_most(whole - 1)
        self.end = (high * whole / axis.resized).round().at_least(self.start + 1)
        self.shares_of_input = (low - axis.offset) / axis.size, (high - axis.offset) / axis.size


def _resized(planes: Symbol, parts: Sequence[_SeenPart], interpolation: str) -> Symbol:
    """Resample the planes to the pixels of the original image that the model saw."""

    def change(rows: Symbol, index: int) -> Symbol:
        part = parts[index]
        low, high = (share * rows.size(0) for share in part.shares_of_input)
        step = (high - low) / (part.end - part.start)
        return resample(rows, low + (arange(part.end - part.start) + 0.5) * step, step, interpolation)

    return along_both_axes(planes, change)
