"""Box decoders: how each family of detectors writes its objects, and the preprocessing that it was trained with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.boxes import Detections, corners
from ovdeploy.tasks.metrics import first_output, softmax

Size = tuple[int, int]
# Decoders that --decoder does not name: of outputs called boxes, scores and labels, and of a function in the graph.
DECODED, TRACED = "decoded", "traced"
TRACED_OUTPUTS = ("decoded_boxes", "decoded_scores")


@dataclass(frozen=True)
class Decoder:
    """What a manifest stores of a detector's head."""

    name: str
    # Where the head tells it. Columns beyond the classes, such as keypoints, are not read.
    classes: int | None = None
    # The strides of a head that gives offsets in grid cells, and not pixels.
    strides: tuple[int, ...] = ()
    # Whether the head has a column for each anchor, and not a row.
    transposed: bool = False
    score_threshold: float = 0.5
    nms_threshold: float = 0.65

    def __post_init__(self) -> None:
        if self.name not in FAMILIES:
            raise InputError(f"the decoder '{self.name}' is unknown; upgrade ovdeploy")
        require_threshold("score", self.score_threshold)
        require_threshold("NMS", self.nms_threshold)

    def __str__(self) -> str:
        parts = [{DECODED: "the model's own", TRACED: "yours, in the graph"}.get(self.name, self.name)]
        parts += [f"{self.classes} classes"] * bool(self.classes) + [f"scores from {self.score_threshold:g}"]
        return "; ".join(parts + [f"NMS at an IoU of {self.nms_threshold:g}"] * self.needs_nms)

    @property
    def needs_nms(self) -> bool:
        return FAMILIES[self.name].needs_nms

    def candidates(self, outputs: Tensors, size: Size, threshold: float) -> Detections:
        """One image's objects that reach the threshold, before NMS, best first, in the input's pixels."""
        return FAMILIES[self.name].decode(self, outputs, size, threshold).best_first()


def require_threshold(kind: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"The {kind} threshold is {value}; it must be from 0 to 1.")


def _best_class(scores: Array, threshold: float, weights: Array | None = None) -> tuple[Array, Array, Array]:
    """The rows whose best score reaches the threshold, with that score and its class."""
    if weights is None:
        rows = np.flatnonzero(scores.max(1) >= threshold)
        chosen = scores[rows]
    else:
        # Few anchors pass on objectness, so the class scores of the rest are never read.
        rows = np.flatnonzero(weights >= threshold)
        chosen = scores[rows] * weights[rows, None]
    best = chosen.max(1)
    is_kept = best >= threshold
    return best[is_kept], chosen.argmax(1)[is_kept], rows[is_kept]


def _table(decoder: Decoder, outputs: Tensors) -> Array:
    head: Array = first_output(outputs)[0]
    return head.T if decoder.transposed else head


def _with_objectness(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """Rows of centre, size, objectness and class scores."""
    table = _table(decoder, outputs)
    scores, classes, rows = _best_class(table[:, 5:][:, : decoder.classes], threshold, table[:, 4])
    centres, sizes = table[rows, :2].astype(np.float64), table[rows, 2:4].astype(np.float64)
    if decoder.strides:
        if len(grid := _grid(size, decoder.strides)) != len(table):
            raise InputError(
                f"The head has {len(table):,} rows, and a {size[0]}×{size[1]} input has {len(grid):,} grid cells at "
                f"the strides {decoder.strides}. Export with a --resize that is a multiple of {max(decoder.strides)}."
            )
        cells, strides = grid[rows, :2], grid[rows, 2:]
        centres, sizes = (centres + cells) * strides, np.exp(np.minimum(sizes, 20)) * strides
    return Detections(corners(centres, sizes), scores, classes, rows)


@functools.lru_cache(maxsize=8)
def _grid(size: Size, strides: tuple[int, ...]) -> Array:
    """Each cell's column, row and stride."""
    levels = []
    for stride in strides:
        ys, xs = np.indices([-(-side // stride) for side in size]).reshape(2, -1)
        levels.append(np.stack([xs, ys, np.full_like(xs, stride)], 1))
    return np.concatenate(levels).astype(np.float64)


def _without_objectness(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """Centre, size and class scores."""
    table = _table(decoder, outputs)
    scores, classes, rows = _best_class(table[:, 4:][:, : decoder.classes], threshold)
    boxes = table[rows, :4].astype(np.float64)
    return Detections(corners(boxes[:, :2], boxes[:, 2:]), scores, classes, rows)


def _listed(boxes: Array, scores: Array, classes: Array, threshold: float) -> Detections:
    # Lists of a fixed length are filled up with zeros.
    rows = np.flatnonzero((scores >= threshold) & (scores != 0))
    return Detections(boxes[rows].astype(np.float64), scores[rows], classes[rows].astype(np.int64), rows)


def _end_to_end(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """Rows of corners, score and class."""
    head = first_output(outputs)
    table = head.reshape(-1, head.shape[-1])
    return _listed(table[:, :4], table[:, 4], table[:, 5], threshold)


def ssd_rows(head: Array) -> Array:
    """An image of -1 ends the list."""
    table = head.reshape(-1, 7)
    return table[: next(iter(np.flatnonzero(table[:, 0] < 0)), len(table))]


def _ssd(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """Rows of image, class, score, and corners as shares of the input."""
    table = ssd_rows(first_output(outputs))
    table = table[table[:, 0] == 0]
    return _listed(table[:, 3:] * np.array(size[::-1] * 2, np.float64), table[:, 2], table[:, 1], threshold)


def query_outputs(outputs: Tensors) -> tuple[Array, Array]:
    """The logits and the boxes of a DETR-like head: by their usual names, or else the first two outputs."""
    if "pred_boxes" in outputs and (name := next((key for key in ("logits", "pred_logits") if key in outputs), None)):
        return outputs[name], outputs["pred_boxes"]
    first, second, *_ = *outputs.values(), first_output(outputs)
    if first.shape[-1:] == second.shape[-1:] and first.size and second.size:
        # With four logits the shapes are alike, and only boxes stay within 0 to 1.
        return (second, first) if np.abs(first - 0.5).max() <= 0.5 < np.abs(second - 0.5).max() else (first, second)
    return (first, second) if second.shape[-1:] == (4,) else (second, first)


def _logits_and_boxes(outputs: Tensors, size: Size) -> tuple[Array, Array]:
    """Boxes are centre and size, as shares of the input."""
    logits, boxes = query_outputs(outputs)
    return logits[0], _from_shares(boxes[0], size)


def _from_shares(boxes: Array, size: Size) -> Array:
    pixels = boxes * np.array(size[::-1] * 2, np.float64)
    return corners(pixels[:, :2], pixels[:, 2:])


def _detr(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """A softmax over the classes, of which the last is "no object"."""
    logits, boxes = _logits_and_boxes(outputs, size)
    scores, classes, rows = _best_class(softmax(logits)[:, :-1], threshold)
    return Detections(boxes[rows], scores, classes, rows)


def _rt_detr(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    """A sigmoid for each class. Ultralytics' form is one output, with the scores, or the best and its class."""
    if len(outputs) == 1:
        table = first_output(outputs)[0]
        boxes = _from_shares(table[:, :4], size)
        if decoder.classes is None:
            return _listed(boxes, table[:, 4], table[:, 5], threshold)
        scores, classes, rows = _best_class(table[:, 4:], threshold)
        return Detections(boxes[rows], scores, classes, rows)
    logits, boxes = _logits_and_boxes(outputs, size)
    shares = 1 / (1 + np.exp(-logits.clip(-80, 80), dtype=np.float64))
    # One query may give several classes, and the list is as long as the number of queries.
    rows, classes = np.nonzero(shares >= threshold)
    return Detections(boxes[rows], shares[rows, classes], classes, rows).best_first()[: len(logits)]


def _decoded(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    boxes, scores, classes = outputs["boxes"].reshape(-1, 4), outputs["scores"].ravel(), outputs["labels"].ravel()
    rows = np.flatnonzero(scores >= threshold)
    return Detections(boxes[rows].astype(np.float64), scores[rows], classes[rows].astype(np.int64), rows)


def _traced(decoder: Decoder, outputs: Tensors, size: Size, threshold: float) -> Detections:
    boxes, all_scores = (outputs[name][0] for name in TRACED_OUTPUTS)
    scores, classes, rows = _best_class(all_scores, threshold)
    return Detections(boxes[rows].astype(np.float64), scores, classes, rows)


@dataclass(frozen=True)
class Family:
    decode: Callable[[Decoder, Tensors, Size, float], Detections]
    needs_nms: bool
    # Its size is for a model whose input has none.
    preprocessing: ImagePreprocessing | None = None
    # The outputs that it reads, in words.
    form: str = ""


_ULTRALYTICS = ImagePreprocessing((640, 640), letterbox="centre")
_BYTE_RANGE = (1 / 255,)
FAMILIES = {
    "yolov5": Family(_with_objectness, True, _ULTRALYTICS, "[batch, anchors, 5 + classes]"),
    "yolov8": Family(_without_objectness, True, _ULTRALYTICS, "[batch, 4 + classes, anchors]"),
    "yolox": Family(
        _with_objectness,
        True,
        ImagePreprocessing((640, 640), letterbox="corner", color="BGR", std=_BYTE_RANGE),
        "[batch, grid cells, 5 + classes], with cells at strides such as 8, 16 and 32",
    ),
    "end-to-end": Family(_end_to_end, False, _ULTRALYTICS, "[batch, objects, 6]"),
    "ssd": Family(_ssd, False, ImagePreprocessing((300, 300), color="BGR", std=_BYTE_RANGE), "[1, 1, objects, 7]"),
    "detr": Family(
        _detr,
        False,
        ImagePreprocessing((800, 800), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        "logits [batch, queries, classes + 1] and boxes [batch, queries, 4]",
    ),
    "rt-detr": Family(
        _rt_detr,
        False,
        ImagePreprocessing((640, 640)),
        "logits [batch, queries, classes] and boxes [batch, queries, 4], or both as [batch, queries, 4 + classes]",
    ),
    DECODED: Family(_decoded, False),
    TRACED: Family(_traced, True),
}
NAMED = tuple(name for name, family in FAMILIES.items() if family.form)
