"""Box decoders: how each family of detectors writes its objects, and the preprocessing that it was trained with.

Each decoder is written once, against `ArrayOps`. `predict` runs it in NumPy, and `package` builds a graph from it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Tensors
from ovdeploy.tasks.array_ops import NUMPY, ArrayOps, Operand
from ovdeploy.tasks.boxes import Detections
from ovdeploy.tasks.outputs import first_output

# An input's height and width.
Size = tuple[int, int]
# The decoder of outputs called boxes, scores and labels. --decoder does not name it.
DECODED = "decoded"
# The decoder of a model that has the user's own decoding function in its graph.
TRACED = "traced"
# The outputs that such a function adds.
TRACED_OUTPUTS = ("decoded_boxes", "decoded_scores")


@dataclass(frozen=True)
class Decoder:
    """The settings by which a detector's raw outputs are decoded into boxes, as a manifest stores them.

    Attributes:
        name: The head's family, a key of `FAMILIES`.
        classes: The number of classes, where the head tells it. Columns beyond them, such as keypoints, are not read.
        strides: The strides of a head that gives offsets in grid cells, and not pixels.
        transposed: Whether the head has a column for each anchor, and not a row.
        score_threshold: The least score of an object that `predict` gives by default.
        nms_threshold: The IoU with a better box over which NMS drops a box by default.
    """

    name: str
    classes: int | None = None
    strides: tuple[int, ...] = ()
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
        if self.classes:
            parts.append(f"{self.classes} classes")
        parts.append(f"scores from {self.score_threshold:g}")
        if self.needs_nms:
            parts.append(f"NMS at an IoU of {self.nms_threshold:g}")
        return "; ".join(parts)

    @property
    def needs_nms(self) -> bool:
        """Whether the head gives several boxes for one object, which non-maximum suppression must thin out."""
        return FAMILIES[self.name].needs_nms

    def read(self, xp: ArrayOps, outputs: Mapping[str, Operand], size: tuple[Any, Any], threshold: float) -> Candidates:
        """Decode one image's outputs, as arrays or as nodes. Objects below the threshold may still be among them."""
        return FAMILIES[self.name].decode(xp, Head(self, outputs, size, threshold))

    def candidates(self, outputs: Tensors, size: Size, threshold: float) -> Detections:
        """Return one image's objects that reach the threshold, before NMS, best first, in the input's pixels."""
        found = self.read(NUMPY, outputs, size, threshold)
        is_kept = found.scores >= threshold
        if found.is_object is not None:
            is_kept &= found.is_object
        kept = np.flatnonzero(is_kept)
        order = kept[np.argsort(-found.scores[kept], kind="stable")]
        classes = found.classes[order].astype(np.int64, copy=False)
        return Detections(found.boxes[order], found.scores[order], classes, found.rows[order])


def require_threshold(kind: str, value: float) -> None:
    """Raise InputError unless the threshold lies from 0 to 1. `kind` names it in the message."""
    if not 0 <= value <= 1:
        raise InputError(f"The {kind} threshold is {value}; it must be from 0 to 1.")


class Head(NamedTuple):
    """One image's raw detector outputs, with the settings to decode them. It is the argument of a decoding function.

    Attributes:
        decoder: The stored facts about the head.
        outputs: The model's outputs for one image.
        size: The input's height and width. In a graph they may be symbols.
        threshold: The score below which objects are not wanted, so that they need not be decoded.
    """

    decoder: Decoder
    outputs: Mapping[str, Operand]
    size: tuple[Any, Any]
    threshold: float

    @property
    def first_name(self) -> tuple[str]:
        """A tuple of only the first output's name, for a decoder to report that this is the one output that it read."""
        return (next(iter(self.outputs)),)

    def table(self) -> Operand:
        """Return the first output as a table with a row for each anchor."""
        table = first_output(self.outputs)[0]
        return table.transpose(1, 0) if self.decoder.transposed else table


class Candidates(NamedTuple):
    """What a family's decoding function returns: possible objects, in any order.

    Attributes:
        boxes: Each one's left, top, right and bottom, in the input's pixels.
        scores: Each one's score.
        classes: Each one's class index, in any numeric type.
        rows: The index that took them from the model's outputs.
        read: The names of the outputs that they replace in a package.
        is_object: For a list that is filled up to a fixed length, which entries are real.
    """

    boxes: Operand
    scores: Operand
    classes: Operand
    rows: Any
    read: tuple[str, ...]
    is_object: Operand = None


def _corners(xp: ArrayOps, centres: Operand, sizes: Operand) -> Operand:
    """Convert boxes from centre and size to left, top, right and bottom."""
    half = sizes * 0.5
    return xp.concatenate([centres - half, centres + half], 1)


def _in_pixels(xp: ArrayOps, boxes: Operand, size: tuple[Any, Any]) -> Operand:
    """Scale boxes from shares of the input to its pixels."""
    height, width = size
    return boxes * xp.vector(width, height, width, height)


def _corners_from_shares(xp: ArrayOps, boxes: Operand, size: tuple[Any, Any]) -> Operand:
    """Convert boxes from centre and size, as shares of the input, to corners in pixels."""
    pixels = _in_pixels(xp, boxes, size)
    return _corners(xp, pixels[:, :2], pixels[:, 2:])


def _best_classes(xp: ArrayOps, class_scores: Operand, threshold: float) -> tuple[Any, Operand, Operand]:
    """Return the rows whose best class score may reach `threshold`, and for each of them that score and its class."""
    rows = xp.shortlist(class_scores.max(1), threshold)
    scores, classes = xp.best_in_rows(class_scores[rows])
    return rows, scores, classes


def _with_objectness(xp: ArrayOps, head: Head) -> Candidates:
    """Decode rows of centre, size, objectness and class scores, as YOLOv5 and YOLOX write them."""
    table = head.table()
    # Few anchors pass on objectness, so the class scores of the rest are never read.
    rows = xp.shortlist(table[:, 4], head.threshold)
    chosen = table[rows]
    scores, classes = xp.best_in_rows(chosen[:, 5:][:, : head.decoder.classes] * chosen[:, 4:5])
    centres = xp.real(chosen[:, :2])
    sizes = xp.real(chosen[:, 2:4])
    if head.decoder.strides:
        grid = _grid_for(xp, head, xp.fixed_size(table, 0))[rows]
        strides = grid[:, 2:]
        centres = (centres + grid[:, :2]) * strides
        sizes = xp.exp(xp.minimum(sizes, 20)) * strides
    return Candidates(_corners(xp, centres, sizes), scores, classes, rows, head.first_name)


def _grid_for(xp: ArrayOps, head: Head, anchors: int | None) -> Operand:
    """Return the column, row and stride of each grid cell of the head, for its input size.

    Raise InputError if the number of cells is not `anchors`, the number of rows in the output, where both are known.
    """
    size = head.size
    strides = head.decoder.strides
    grid = _remembered_grid(size, strides) if xp is NUMPY else _grid(xp, size, strides)
    cells = xp.fixed_size(grid, 0)
    if anchors is not None and cells not in (None, anchors):
        raise InputError(
            f"The head has {anchors:,} rows, and a {size[0]}×{size[1]} input has {cells:,} grid cells at "
            f"the strides {strides}. Export with a --resize that is a multiple of {max(strides)}."
        )
    return grid


def _grid(xp: ArrayOps, size: tuple[Any, Any], strides: tuple[int, ...]) -> Operand:
    """Return a table of every grid cell's column, row and stride, for an input of this size."""
    levels = []
    for stride in strides:
        height, width = ((side + (stride - 1)) // stride for side in size)
        cells = xp.arange(height * width)[:, None]
        rows, columns = xp.row_and_column(cells, width)
        levels.append(xp.concatenate([columns, rows, cells * 0 + stride], 1))
    return xp.concatenate(levels, 0)


_remembered_grid = functools.lru_cache(maxsize=8)(functools.partial(_grid, NUMPY))


def _without_objectness(xp: ArrayOps, head: Head) -> Candidates:
    """Decode rows of centre, size and class scores, as YOLOv8 writes them."""
    table = head.table()
    rows, scores, classes = _best_classes(xp, table[:, 4:][:, : head.decoder.classes], head.threshold)
    boxes = xp.real(table[rows, :4])
    return Candidates(_corners(xp, boxes[:, :2], boxes[:, 2:]), scores, classes, rows, head.first_name)


def _listed(xp: ArrayOps, head: Head, boxes: Operand, scores: Operand, classes: Operand) -> Candidates:
    """Return the candidates of a detector that lists finished boxes, scores and classes.

    Entries with a score of zero only pad the list, and are marked as no objects.
    """
    rows = xp.shortlist(scores, head.threshold)
    scores = scores[rows]
    return Candidates(xp.real(boxes[rows]), scores, classes[rows], rows, head.first_name, ~xp.equal(scores, 0))


class Columns(NamedTuple):
    """Where the parts of an object stand in its row, for a detector that lists finished objects.

    Attributes:
        width: The number of columns.
        box: The first of the four corners.
        score: The score.
        label: The class, or None if the second output holds the classes.
        image: The index of the image in the batch, if the rows have one.
    """

    width: int
    box: int
    score: int
    label: int | None
    image: int | None = None

    def parts(self, xp: ArrayOps, outputs: Mapping[str, Operand]) -> tuple[Operand, Operand, Operand]:
        """Return the boxes, scores and classes of all rows."""
        output, *others = outputs.values()
        table = output.reshape(-1, xp.size(output, -1))
        classes = others[0].reshape(-1) if self.label is None else table[:, self.label]
        return table[:, self.box : self.box + 4], table[:, self.score], classes


# The families whose models choose their objects themselves, and list them in pixels.
LISTS = {
    "end-to-end": Columns(6, box=0, score=4, label=5),
    "yolov7": Columns(7, image=0, box=1, label=5, score=6),
    "yolo-nas": Columns(7, image=0, box=1, score=5, label=6),
    "paddle": Columns(6, label=0, score=1, box=2),
    "mmdet": Columns(5, box=0, score=4, label=None),
}


def _list_of_objects(xp: ArrayOps, head: Head) -> Candidates:
    """Decode rows of corners, score and class, in the family's order, from a model that needs no NMS."""
    columns = LISTS[head.decoder.name]
    found = _listed(xp, head, *columns.parts(xp, head.outputs))
    read = tuple(head.outputs)[:2] if columns.label is None else found.read
    # Some exporters fill a list with the class -1.
    return found._replace(read=read, is_object=found.is_object & (found.classes >= 0))


def is_in_ssd_list(xp: ArrayOps, table: Operand) -> Operand:
    """Return, for each row of an SSD's output, whether it comes before the first row whose image index is negative.

    That row marks the end of the detections.
    """
    return xp.equal(xp.running_count(table[:, 0] < 0), 0)


def _ssd(xp: ArrayOps, head: Head) -> Candidates:
    """Decode rows of image, class, score, and corners as shares of the input, as DetectionOutput writes them."""
    table = first_output(head.outputs).reshape(-1, 7)
    found = _listed(xp, head, table[:, 3:], table[:, 2], table[:, 1])
    is_of_this_image = is_in_ssd_list(xp, table) & xp.equal(table[:, 0], 0)
    return found._replace(
        boxes=_in_pixels(xp, found.boxes, head.size), is_object=found.is_object & is_of_this_image[found.rows]
    )


def query_outputs(xp: ArrayOps, outputs: Mapping[str, Operand]) -> tuple[Operand, Operand, tuple[str, ...]]:
    """Return the logits and the boxes of a DETR-like head, and the names of those outputs.

    They are found by their usual names, or else among the first two outputs. A single output is returned as both.
    """
    for name in ("logits", "pred_logits"):
        if name in outputs and "pred_boxes" in outputs:
            return outputs[name], outputs["pred_boxes"], (name, "pred_boxes")
    names = tuple(outputs)[:2]
    first = outputs[names[0]]
    second = outputs[names[-1]]
    if xp.fixed_size(second, -1) != 4:
        return second, first, names
    if xp.fixed_size(first, -1) != 4:
        return first, second, names
    # With four logits the shapes are alike, and only boxes stay within 0 to 1.
    is_swapped = _are_shares(xp, first) & ~_are_shares(xp, second)
    return xp.either(is_swapped, second, first), xp.either(is_swapped, first, second), names


def _are_shares(xp: ArrayOps, values: Operand) -> Operand:
    """Return whether all the values lie from 0 to 1, as a single boolean."""
    flat = values.reshape(-1)
    return xp.equal(xp.real((flat < 0) | (flat > 1)).sum(0), 0)


def _detr(xp: ArrayOps, head: Head) -> Candidates:
    """Decode DETR's queries, which have a softmax over the classes. The last class is "no object"."""
    logits, boxes, read = query_outputs(xp, head.outputs)
    rows, scores, classes = _best_classes(xp, xp.softmax(logits[0])[:, :-1], head.threshold)
    return Candidates(_corners_from_shares(xp, boxes[0][rows], head.size), scores, classes, rows, read)


def _rt_detr(xp: ArrayOps, head: Head) -> Candidates:
    """Decode RT-DETR's queries, which have a sigmoid for each class."""
    if len(head.outputs) == 1:
        return _rt_detr_table(xp, head)
    logits, boxes, read = query_outputs(xp, head.outputs)
    shares = 1 / (1 + xp.exp(xp.real(-logits[0].clip(-80, 80))))
    flat = shares.reshape(-1)
    # One query may give several classes, and the list is as long as the number of queries.
    places = xp.best_places(flat, xp.size(shares, 0), head.threshold)
    rows, classes = xp.row_and_column(places, xp.size(shares, 1))
    return Candidates(_corners_from_shares(xp, boxes[0][rows], head.size), flat[places], classes, rows, read)


def _rt_detr_table(xp: ArrayOps, head: Head) -> Candidates:
    """Decode Ultralytics' RT-DETR, whose rows hold a box and then every class's score, or the best and its class."""
    table = first_output(head.outputs)[0]
    boxes = _corners_from_shares(xp, table[:, :4], head.size)
    if head.decoder.classes is None:
        return _listed(xp, head, boxes, table[:, 4], table[:, 5])
    rows, scores, classes = _best_classes(xp, table[:, 4:], head.threshold)
    return Candidates(boxes[rows], scores, classes, rows, head.first_name)


def _decoded(xp: ArrayOps, head: Head) -> Candidates:
    """Read outputs that are already called boxes, scores and labels, as torchvision's detectors give them."""
    read = ("boxes", "scores", "labels")
    boxes, scores, classes = (head.outputs[name] for name in read)
    scores = scores.reshape(-1)
    rows = xp.shortlist(scores, head.threshold)
    return Candidates(xp.real(boxes.reshape(-1, 4)[rows]), scores[rows], classes.reshape(-1)[rows], rows, read)


def _traced(xp: ArrayOps, head: Head) -> Candidates:
    """Read the boxes and class scores that the user's own function computes inside the model."""
    boxes, class_scores = (head.outputs[name][0] for name in TRACED_OUTPUTS)
    rows, scores, classes = _best_classes(xp, class_scores, head.threshold)
    # A package drops the raw head that the user's function read, too.
    return Candidates(xp.real(boxes[rows]), scores, classes, rows, tuple(head.outputs))


@dataclass(frozen=True)
class Family:
    """One way in which detectors write their objects.

    Attributes:
        decode: The function that reads such a head.
        needs_nms: Whether the head gives several boxes for one object.
        preprocessing: What the family is usually trained with. Its size is for a model whose input has none.
            A toolbox, whose models differ in this, has None.
        form: The outputs that it reads, in words. --decoder names only the families that have this.
    """

    decode: Callable[[ArrayOps, Head], Candidates]
    needs_nms: bool
    preprocessing: ImagePreprocessing | None = None
    form: str = ""


_ULTRALYTICS = ImagePreprocessing((640, 640), letterbox="centre")
_BYTE_RANGE = (1 / 255,)
FAMILIES = {
    "yolov5": Family(
        _with_objectness, needs_nms=True, preprocessing=_ULTRALYTICS, form="[batch, anchors, 5 + classes]"
    ),
    "yolov8": Family(
        _without_objectness, needs_nms=True, preprocessing=_ULTRALYTICS, form="[batch, 4 + classes, anchors]"
    ),
    "yolox": Family(
        _with_objectness,
        needs_nms=True,
        preprocessing=ImagePreprocessing((640, 640), letterbox="corner", color="BGR", std=_BYTE_RANGE),
        form="[batch, grid cells, 5 + classes], with cells at strides such as 8, 16 and 32",
    ),
    "end-to-end": Family(
        _list_of_objects, needs_nms=False, preprocessing=_ULTRALYTICS, form="[batch, objects, 6]: corners, score, class"
    ),
    "yolov7": Family(
        _list_of_objects, needs_nms=False, preprocessing=_ULTRALYTICS, form="[objects, 7]: image, corners, class, score"
    ),
    "yolo-nas": Family(
        _list_of_objects, needs_nms=False, preprocessing=_ULTRALYTICS, form="[objects, 7]: image, corners, score, class"
    ),
    "paddle": Family(_list_of_objects, needs_nms=False, form="[objects, 6]: class, score, corners"),
    "mmdet": Family(
        _list_of_objects, needs_nms=False, form="[batch, objects, 5]: corners, score; and then the classes"
    ),
    "ssd": Family(
        _ssd,
        needs_nms=False,
        preprocessing=ImagePreprocessing((300, 300), color="BGR", std=_BYTE_RANGE),
        form="[1, 1, objects, 7]",
    ),
    "detr": Family(
        _detr,
        needs_nms=False,
        preprocessing=ImagePreprocessing((800, 800), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        form="logits [batch, queries, classes + 1] and boxes [batch, queries, 4]",
    ),
    "rt-detr": Family(
        _rt_detr,
        needs_nms=False,
        preprocessing=ImagePreprocessing((640, 640)),
        form="logits [batch, queries, classes] and boxes [batch, queries, 4], or both as [batch, queries, 4 + classes]",
    ),
    DECODED: Family(_decoded, needs_nms=False),
    TRACED: Family(_traced, needs_nms=True),
}
# The families that --decoder takes.
NAMED = tuple(name for name, family in FAMILIES.items() if family.form)
