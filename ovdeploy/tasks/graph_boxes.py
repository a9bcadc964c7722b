"""A detector's answers as nodes of a graph: its decoder, then OpenVINO's own NMS, and the instance masks."""

from __future__ import annotations

import numpy as np
from openvino import opset13 as ops

from ovdeploy.modalities.image_graph import Axes, along_both_axes, resample
from ovdeploy.symbolic import Symbol, Symbols, arange, concatenate, symbol, where
from ovdeploy.tasks.array_ops import GRAPH
from ovdeploy.tasks.boxes import MAX_OBJECTS, have_area, to_original_pixels
from ovdeploy.tasks.decoders import Candidates, Decoder
from ovdeploy.tasks.graph_decoding import Decoded


def objects(decoder: Decoder, outputs: Symbols, axes: Axes, least: float, *, with_masks: bool) -> Decoded:
    """Build the graph nodes that decode a detector's outputs into boxes, scores, labels, a count and perhaps masks.

    Objects with a score of `least` or more are listed, best first, so that a caller can apply any higher threshold.
    `axes` say how the image was resized and cropped, so that the boxes are in the original image's pixels.
    """
    rows, columns = axes
    threshold = decoder.score_threshold
    least = min(least, threshold)
    real_outputs = {name: GRAPH.real(output) for name, output in outputs.items()}
    found = decoder.read(GRAPH, real_outputs, (rows.size, columns.size), least)
    if found.is_object is not None:
        found = found._replace(scores=where(found.is_object, found.scores, -1))
    # One more row, with no object: OpenVINO's TopK cannot take none.
    all_scores = concatenate([found.scores, symbol([-1])])
    if decoder.needs_nms:
        order = _suppressed(found, least, decoder)
    else:
        scores, order = all_scores.top(all_scores.size(0), 0)
        order = order[: (scores >= least).count(0)]
    boxes = to_original_pixels(
        GRAPH,
        found.boxes.take(order),
        offset=(rows.offset, columns.offset),
        resized=(rows.resized, columns.resized),
        original=(rows.original, columns.original),
    )
    if decoder.needs_nms:
        kept = have_area(boxes).apply(ops.non_zero)[0]
        boxes = boxes.take(kept)
        order = order.take(kept)
    scores = all_scores.take(order)
    answers = {
        "boxes": (boxes, "each object's left, top, right and bottom in the image's pixels, best first"),
        "scores": (scores, f"their scores, from {least:g} up"),
        "labels": (found.classes.astype(np.int64).take(order), "their class indices"),
        "count": ((scores >= threshold)[None].count(1), f"how many of them have a score of {threshold:g} or more"),
    }
    read = found.read
    if with_masks:
        read = (*read, "masks")
        answers["masks"] = _masks(outputs["masks"], order, axes), "1 at each object's pixels in the image"
    return Decoded(answers, read, threshold=threshold, least_score=least)


def _suppressed(found: Candidates, least: float, decoder: Decoder) -> Symbol:
    """Return the rows that non-maximum suppression keeps within each class, best first."""
    classes = arange(decoder.classes or found.classes.max(0) + 1)[:, None]
    by_class = where(GRAPH.real(found.classes).equals(classes), found.scores, -1)
    # OpenVINO drops a box at the IoU itself, and at the score itself.
    overlap = np.nextafter(np.float32(decoder.nms_threshold), np.float32(2))
    score = np.nextafter(np.float32(least), np.float32(-1))
    limits = symbol(MAX_OBJECTS, np.int64), symbol(overlap), symbol(score)
    node = ops.non_max_suppression(found.boxes[None].port, by_class[None].port, *(limit.port for limit in limits))
    count = Symbol(node.output(2))[0].at_most(MAX_OBJECTS)
    return Symbol(node.output(0))[:count, 2]


def _masks(probabilities: Symbol, order: Symbol, axes: Axes) -> Symbol:
    """Build the nodes that give a 0-or-1 mask at the original image's size for each object whose index is in `order`.

    `probabilities` holds each object's probability at each pixel of the model's input.
    """
    height, width = probabilities.size(-2), probabilities.size(-1)
    planes = probabilities.astype(np.float32).reshape(-1, height, width).take(order)
    # One blank plane is added, since reshape(-1) fails on an empty tensor.
    planes = planes.apply(ops.pad, np.array([1, 0, 0]), np.array([0, 0, 0]), "constant")

    def change(lines: Symbol, index: int) -> Symbol:
        axis = axes[index]
        places = (arange(axis.original) + 0.5) * (axis.resized / axis.original) - axis.offset
        is_seen = (places >= 0) & (places < axis.size)
        return where(is_seen[:, None], resample(lines, places * lines.size(0) / axis.size, symbol(1), "bilinear"), 0)

    return (along_both_axes(planes, change) > 0.5).astype(np.uint8)[1:]
