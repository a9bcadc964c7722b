"""A detector's `decode` as nodes of a graph: each family's head, NMS, and the way back to the image's own pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from openvino import opset13 as ops

from ovdeploy.modalities.image_graph import Axes, along_both_axes, resample
from ovdeploy.symbolic import Symbol, Symbols, arange, concatenate, symbol, vector, where
from ovdeploy.tasks.boxes import MAX_OBJECTS
from ovdeploy.tasks.decoders import DECODED, TRACED, TRACED_OUTPUTS, Decoder
from ovdeploy.tasks.graph_decoding import Decoded

# Height and width: numbers, or symbols where they follow the image.
Size = tuple[Any, Any]


class _Candidates(NamedTuple):
    """Every row of a head, in the input's pixels. One that holds no object has a negative score."""

    boxes: Symbol
    scores: Symbol
    classes: Symbol
    read: tuple[str, ...]


def objects(decoder: Decoder, outputs: Symbols, axes: Axes, least: float, *, with_masks: bool) -> Decoded:
    """The objects from a score of `least`, so that one graph serves every threshold, and mAP."""
    rows, columns = axes
    least = min(least, decoder.score_threshold)
    found = HEADS[decoder.name](decoder, outputs, (rows.size, columns.size))
    # One more row, with no object: OpenVINO's TopK cannot take none.
    all_scores = concatenate([found.scores.astype(np.float32), symbol([-1])])
    if decoder.needs_nms:
        order = _suppressed(found, least, decoder)
    else:
        scores, order = all_scores.top(all_scores.size(0), 0)
        order = order[: (scores >= least).count(0)]
    start, whole, resized = (
        vector(*[getattr(axis, name) for axis in (columns, rows) * 2]) for name in ("offset", "original", "resized")
    )
    boxes = ((found.boxes.astype(np.float32).take(order) + start) * (whole / resized)).at_least(0).at_most(whole)
    if decoder.needs_nms:
        has_area = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).apply(ops.non_zero)[0]
        boxes, order = boxes.take(has_area), order.take(has_area)
    scores, threshold = all_scores.take(order), decoder.score_threshold
    answers = {
        "boxes": (boxes, "each object's left, top, right and bottom in the image's pixels, best first"),
        "scores": (scores, f"their scores, from {least:g} up"),
        "labels": (found.classes.astype(np.int64).take(order), "their class indices"),
        "count": ((scores >= threshold)[None].count(1), f"how many of them have a score of {threshold:g} or more"),
    }
    if with_masks:
        answers["masks"] = _masks(outputs["masks"], order, axes), "1 at each object's pixels in the image"
    return Decoded(answers, found.read + ("masks",) * with_masks, threshold, least)


def _suppressed(found: _Candidates, least: float, decoder: Decoder) -> Symbol:
    """The rows that NMS keeps within each class, best first."""
    classes = arange(decoder.classes or found.classes.max(0) + 1)[:, None]
    by_class = where(found.classes.astype(np.float32).equals(classes), found.scores.astype(np.float32), -1)
    # OpenVINO drops a box at the IoU itself, and at the score itself.
    overlap, score = np.nextafter(*np.array([[decoder.nms_threshold, least], [2, -1]], np.float32))
    limits = symbol(MAX_OBJECTS, np.int64), symbol(overlap), symbol(score)
    node = ops.non_max_suppression(
        found.boxes.astype(np.float32)[None].port, by_class[None].port, *(limit.port for limit in limits)
    )
    return Symbol(node.output(0))[: Symbol(node.output(2))[0].at_most(MAX_OBJECTS), 2]


def _masks(probabilities: Symbol, order: Symbol, axes: Axes) -> Symbol:
    """As `instance_mask`. One blank plane is added, since reshape(-1) fails on an empty tensor."""
    height, width = probabilities.size(-2), probabilities.size(-1)
    planes = probabilities.astype(np.float32).reshape(-1, height, width).take(order)
    planes = planes.apply(ops.pad, np.array([1, 0, 0]), np.array([0, 0, 0]), "constant")

    def change(lines: Symbol, index: int) -> Symbol:
        axis = axes[index]
        places = (arange(axis.original) + 0.5) * (axis.resized / axis.original) - axis.offset
        is_seen = (places >= 0) & (places < axis.size)
        return where(is_seen[:, None], resample(lines, places * lines.size(0) / axis.size, symbol(1), "bilinear"), 0)

    return (along_both_axes(planes, change) > 0.5).astype(np.uint8)[1:]


def _first(outputs: Symbols) -> tuple[Symbol, tuple[str, ...]]:
    name, head = next(iter(outputs.items()))
    return head.astype(np.float32), (name,)


def _corners(centres: Symbol, sizes: Symbol) -> Symbol:
    return concatenate([centres - sizes * 0.5, centres + sizes * 0.5], 1)


def _from_shares(boxes: Symbol, size: Size) -> Symbol:
    pixels = boxes * vector(*size[::-1] * 2)
    return _corners(pixels[:, :2], pixels[:, 2:])


def _best_class(boxes: Symbol, scores: Symbol, read: tuple[str, ...]) -> _Candidates:
    best, classes = scores.top(1, 1)
    return _Candidates(boxes, best[:, 0], classes[:, 0], read)


def _listed(boxes: Symbol, scores: Symbol, classes: Symbol, read: tuple[str, ...]) -> _Candidates:
    return _Candidates(boxes, where(scores.differs(0), scores, -1), classes, read)


def _table(decoder: Decoder, outputs: Symbols) -> tuple[Symbol, tuple[str, ...]]:
    head, read = _first(outputs)
    return head[0].transpose(1, 0) if decoder.transposed else head[0], read


def _with_objectness(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    table, read = _table(decoder, outputs)
    centres, sizes = table[:, :2], table[:, 2:4]
    if decoder.strides:
        grid = concatenate([_cells(size, stride) for stride in decoder.strides])
        centres, sizes = (centres + grid[:, :2]) * grid[:, 2:], sizes.at_most(20).apply(ops.exp) * grid[:, 2:]
    return _best_class(_corners(centres, sizes), table[:, 5:][:, : decoder.classes] * table[:, 4:5], read)


def _cells(size: Size, stride: int) -> Symbol:
    """Each cell's column, row and stride."""
    rows, columns = ((side + (stride - 1)) // stride for side in size)
    cells = arange(rows * columns)[:, None]
    row = cells // columns
    return concatenate([cells - row * columns, row, cells * 0 + stride], 1)


def _without_objectness(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    table, read = _table(decoder, outputs)
    return _best_class(_corners(table[:, :2], table[:, 2:4]), table[:, 4:][:, : decoder.classes], read)


def _end_to_end(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    head, read = _first(outputs)
    table = head.reshape(-1, head.fixed_size(-1) or head.size(-1))
    return _listed(table[:, :4], table[:, 4], table[:, 5], read)


def _ssd(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    head, read = _first(outputs)
    table = head.reshape(-1, 7)
    is_listed = (table[:, 0] < 0).astype(np.float32).apply(ops.cum_sum, np.int64(0)).equals(0)
    scores = where(is_listed & table[:, 0].equals(0), table[:, 2], 0)
    return _listed(table[:, 3:] * vector(*size[::-1] * 2), scores, table[:, 1], read)


def _logits_and_boxes(outputs: Symbols, size: Size) -> tuple[Symbol, Symbol, tuple[str, ...]]:
    """As `query_outputs`."""
    name = next((key for key in ("logits", "pred_logits") if key in outputs), None)
    is_named = name is not None and "pred_boxes" in outputs
    read = (str(name), "pred_boxes") if is_named else tuple(outputs)[:2]
    logits, boxes = (outputs[key][0].astype(np.float32) for key in read)
    if not is_named and boxes.fixed_size(1) != 4:
        logits, boxes = boxes, logits
    elif not is_named and logits.fixed_size(1) == 4:
        first, second = ((side - 0.5).apply(ops.absolute).max(1).max(0) for side in (logits, boxes))
        is_swapped = (first <= 0.5) & (second > 0.5)
        logits, boxes = where(is_swapped, boxes, logits), where(is_swapped, logits, boxes)
    return logits, _from_shares(boxes, size), read


def _detr(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    logits, boxes, read = _logits_and_boxes(outputs, size)
    return _best_class(boxes, logits.apply(ops.softmax, 1)[:, :-1], read)


def _rt_detr(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    if len(outputs) == 1:
        head, read = _first(outputs)
        table = head[0]
        boxes = _from_shares(table[:, :4], size)
        if decoder.classes is None:
            return _listed(boxes, table[:, 4], table[:, 5], read)
        return _best_class(boxes, table[:, 4:], read)
    logits, boxes, read = _logits_and_boxes(outputs, size)
    scores, places = logits.apply(ops.sigmoid).reshape(-1).top(logits.size(0), 0)
    rows = places.astype(np.float32) // logits.size(1)
    return _Candidates(boxes.take(rows), scores, places.astype(np.float32) - rows * logits.size(1), read)


def _decoded(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    read = "boxes", "scores", "labels"
    boxes, scores, classes = (outputs[name] for name in read)
    return _Candidates(boxes.reshape(-1, 4), scores.reshape(-1), classes.reshape(-1), read)


def _traced(decoder: Decoder, outputs: Symbols, size: Size) -> _Candidates:
    boxes, scores = (outputs[name][0] for name in TRACED_OUTPUTS)
    # The raw head that the user's function read goes too.
    return _best_class(boxes, scores, tuple(outputs))


HEADS: dict[str, Callable[[Decoder, Symbols, Size], _Candidates]] = {
    "yolov5": _with_objectness,
    "yolov8": _without_objectness,
    "yolox": _with_objectness,
    "end-to-end": _end_to_end,
    "ssd": _ssd,
    "detr": _detr,
    "rt-detr": _rt_detr,
    DECODED: _decoded,
    TRACED: _traced,
}
