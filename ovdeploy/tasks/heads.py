"""Tells a detector's family from its outputs, and fits a decoder to them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape
from ovdeploy.tasks.array_ops import NUMPY
from ovdeploy.tasks.decoders import (
    DECODED,
    FAMILIES,
    LISTS,
    NAMED,
    TRACED,
    TRACED_OUTPUTS,
    Decoder,
    Size,
    is_in_ssd_list,
    query_outputs,
)
from ovdeploy.tasks.outputs import first_output

NAME_A_DECODER = f"--decoder {' | '.join(NAMED)}, or file.py:function for any other head"
# The strides that detectors commonly have.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16), (8, 16, 32, 64, 128))
_ANCHORS_IN_A_CELL = (1, 2, 3, 4, 6, 9)
# No offset in grid cells, and no share of the input, is typically larger.
_PIXELS = 4
# Fewer boxes cannot show that a decoder misreads them.
_ENOUGH_BOXES = 5
# The shares of the boxes that count as most of them, and as many.
_MOST = 0.8
_MANY = 0.3
# A query whose sigmoids all stay under this logit, a score of 0.4, has found nothing.
_NOTHING = -0.4
# A quantized score may pass 1 by a little.
_HIGHEST_SCORE = 1.1


def has_decoded_boxes(output_names: Iterable[str]) -> bool:
    """Return whether the outputs include boxes, scores and labels, as when a model decodes its own objects."""
    return {"boxes", "scores", "labels"} <= set(output_names)


def evident_decoder(outputs: Sequence[TensorSpec]) -> Decoder | None:
    """Return the decoder for outputs whose names or shape leave no doubt, and otherwise None.

    Logits with pred_boxes are DETR's here, since an export stores the decoder of any that are not.
    """
    names = {spec.name for spec in outputs}
    shape = outputs[0].shape
    if has_decoded_boxes(names):
        return Decoder(DECODED)
    if {"logits", "pred_boxes"} <= names:
        return Decoder("detr")
    if set(TRACED_OUTPUTS) <= names:
        return Decoder(TRACED, next(spec for spec in outputs if spec.name == TRACED_OUTPUTS[1]).shape[-1])
    return Decoder("ssd") if len(shape) == 4 and (*shape[:2], shape[3]) == (1, 1, 7) and shape[2] != 7 else None


def input_size(signature: Signature) -> Size | None:
    """Return the height and width that the model was exported with, or None unless its one input is an image."""
    spec = signature.inputs[0]
    shape = spec.example_shape or spec.shape
    if len(signature.inputs) != 1 or len(shape) not in (3, 4) or not {shape[-3], shape[-1]} & {1, 3}:
        return None
    height, width = shape[-2:] if shape[-3] in (1, 3) else shape[-3:-1]
    return (height, width) if height and width else None


def _strides(count: int | None, size: Size, anchors: int = 1) -> tuple[int, ...] | None:
    """Return the common set of strides whose grids give exactly `count` anchors on an input of this size, or None.

    `anchors` is the number of anchors in each grid cell.
    """

    def cells(stride: int) -> int:
        return -(-size[0] // stride) * -(-size[1] // stride)

    return next((strides for strides in _STRIDES if anchors * sum(map(cells, strides)) == count), None)


def _are_scores(values: Array) -> bool:
    """Return whether there are values, and all lie from 0 to 1."""
    return bool(values.size and values.min() >= 0 and values.max() <= 1 + 1e-5)


def _are_pixels(boxes: Array) -> bool:
    """Return whether the boxes are in pixels, and not in grid cells or shares of the input."""
    return bool(boxes.size and np.median(np.abs(boxes[:, :2])) > _PIXELS)


def _are_classes(values: Array) -> bool:
    """Return whether all the values could be class indices."""
    return bool((values >= 0).all() and (values % 1 == 0).all())


def is_object_table(head: Array) -> bool:
    """Return whether the output has rows of box, score and class for each image, best first."""
    if head.ndim != 3 or head.shape[1] < 2 or head.shape[2] < 6:
        return False
    is_ranked = _are_scores(head[..., 4]) and bool((np.diff(head[..., 4]) <= 0).all())
    return is_ranked and _are_classes(head[..., 5]) and not _are_classes(head[..., :5])


def guess_family(outputs: Tensors, size: Size) -> str | None:
    """Return the family of detectors that both the outputs' shapes and their values fit, if there is one."""
    head = first_output(outputs)
    if {"pred_logits", "pred_boxes"} <= outputs.keys() or head.ndim != 3:
        return None
    table = head[0]
    rows, columns = table.shape
    if _strides(columns, size) and rows > 4:
        return "yolov8" if _are_scores(table[4:]) and _are_pixels(table.T) else None
    if columns < 6:
        return None
    if _strides(rows, size, 3):
        return "yolov5" if _are_scores(table[:, 4:]) and _are_pixels(table) else None
    if _strides(rows, size):
        is_in_cells = not _are_pixels(table) and not _are_scores(table[:, :4])
        return "yolox" if _are_scores(table[:, 4:]) and is_in_cells else None
    is_list = columns == 6 and _are_scores(table[:, 4]) and _are_classes(table[:, 5])
    has_corners = is_list and _are_pixels(table[:, 2:]) and (table[:, 2:4] >= table[:, :2]).all()
    return "end-to-end" if has_corners else None


def query_family(outputs: Tensors) -> str | None:
    """Return "detr" or "rt-detr" by how most of the queries say that they found nothing, or None if that is unclear.

    Under a softmax they choose the last class. With a sigmoid for each class, all their logits are low.
    """
    logits = query_outputs(NUMPY, outputs)[0]
    queries = logits.reshape(-1, logits.shape[-1])
    choose_last = queries.shape[1] > 1 and np.mean(queries.argmax(1) == queries.shape[1] - 1) > 0.5
    are_low = np.mean(queries.max(1) < _NOTHING) > 0.5
    if choose_last == are_low:
        return None
    return "detr" if choose_last else "rt-detr"


def _fits_list(name: str, outputs: Tensors) -> bool:
    """Return whether the outputs have the shapes of this family's list, and no row speaks against its order."""
    columns = LISTS[name]
    head, *others = outputs.values()
    if head.ndim not in (2, 3) or head.shape[-1] < columns.width:
        return False
    # Masks and keypoints follow in further columns, but a flat list of seven begins with the image's index.
    may_be_wider = name == "end-to-end" and (head.ndim == 3 or head.shape[-1] != 7 or len(head) > 0)
    if head.shape[-1] > columns.width and not may_be_wider:
        return False
    if columns.label is None and (not others or others[0].shape != head.shape[:-1]):
        return False
    _, scores, classes = columns.parts(NUMPY, outputs)
    is_filling = classes == -1
    has_scores = np.abs(scores[~is_filling]).max(initial=0) <= _HIGHEST_SCORE
    has_images = columns.image is None or _are_classes(head[..., columns.image])
    return bool(has_scores) and has_images and _are_classes(classes[~is_filling])


def list_family(outputs: Tensors) -> str | None:
    """Return the one family in whose order the outputs list objects with boxes in pixels, or None."""

    def shows_objects(name: str) -> bool:
        boxes, scores, _ = LISTS[name].parts(NUMPY, outputs)
        boxes = boxes[scores > 0]
        return _are_pixels(boxes[:, 2:]) and bool((boxes[:, 2:] >= boxes[:, :2]).all())

    names = [name for name in LISTS if _fits_list(name, outputs) and shows_objects(name)]
    return names[0] if len(names) == 1 else None


def require_order(decoder: Decoder, outputs: Tensors) -> None:
    """Raise InputError if a list's rows are not in the decoder's order. An empty list at export could not show that."""
    if decoder.name in LISTS and not _fits_list(decoder.name, outputs):
        likely = list_family(outputs)
        raise InputError(
            f"The decoder {decoder.name} reads {FAMILIES[decoder.name].form}, and the model's rows hold other values. "
            f"Export it with {f'--decoder {likely}' if likely else 'another --decoder'}."
        )


def has_flat_list(signature: Signature) -> bool:
    """Return whether an image model's first output has rows as wide as an object's, and not one for each image."""
    image, output = signature.inputs[0], signature.outputs[0]
    # Four columns are only a box, whose score is in another output.
    rows = [(width,) for width in range(4 if len(signature.outputs) > 1 else 5, 8)]
    if input_size(signature) is None or len(image.shape) != 4 or output.shape[1:] not in rows:
        return False
    if output.shape[0] is None:
        return image.shape[0] is not None or output.batch_axis is None
    return (image.example_shape or image.shape)[0] not in (None, output.shape[0])


def has_list_in_parts(signature: Signature) -> bool:
    """Return whether an image model has an output of boxes, and another with a score or a class for each of them."""
    shapes = [spec.shape for spec in signature.outputs]
    pairs = itertools.permutations(shapes, 2)
    return input_size(signature) is not None and any(len(b) == 2 and a in ((*b, 4), (*b, 5)) for a, b in pairs)


def looks_like_a_head(signature: Signature) -> bool:
    """Return whether the outputs have the shapes of some detector's head, known or not."""
    if (size := input_size(signature)) is None:
        return False
    shapes = [spec.shape for spec in signature.outputs]
    tables = [shape[1:] for shape in shapes if len(shape) == 3]
    has_anchors = any(_strides(side, size, n) for table in tables for side in table for n in _ANCHORS_IN_A_CELL)
    has_boxes = any(a[1] == 4 and a[0] == b[0] for a, b in itertools.permutations(tables, 2))
    has_rows = has_flat_list(signature) or any(table[1] in (6, 7) for table in tables)
    # A map for each level of a pyramid, all far coarser than the input.
    levels = {shape[-3:-1] if len(shape) == 5 else shape[2:] for shape in shapes if len(shape) in (4, 5)}
    is_pyramid = len(levels) > 1 and all(height and height * 8 <= size[0] + 7 for height, _ in levels)
    return has_anchors or has_boxes or has_rows or has_list_in_parts(signature) or is_pyramid


def fit_decoder(name: str, outputs: Tensors, size: Size, classes: int | None = None) -> Decoder:
    """Return the named family's decoder for these outputs, or raise InputError if they do not fit it.

    `classes` is the number of classes, where the model's own metadata gives it.
    """
    if decoder := _fitted(name, outputs, size, classes):
        return decoder
    found = ", ".join(f"{key} {format_shape(array.shape)}" for key, array in outputs.items())
    likely = guess_family(outputs, size) or list_family(outputs)
    advice = f"They look like those of {likely}." if likely else "Name another, or your own as file.py:function."
    raise InputError(
        f"The decoder {name} reads {FAMILIES[name].form}, with scores from 0 to 1. This model's outputs for a "
        f"{size[0]}×{size[1]} image do not fit that: {found}. {advice}"
    )


def misreading(decoder: Decoder, outputs: Tensors, size: Size) -> str | None:
    """Return a message if this decoder seems to be the wrong one for these outputs, and otherwise None.

    The signs are outputs that look like another family's, scores above 1, and boxes that are tiny, far outside the
    image or inverted.
    """
    likely = guess_family(outputs, size) if decoder.name in NAMED else None
    if likely not in (None, decoder.name):
        return f"The outputs look like those of {likely}, and are decoded as {decoder.name}"
    # The least threshold that leaves out the zeros which fill a list.
    found = decoder.candidates(outputs, size, 1e-30)
    boxes = found.boxes
    if found.scores.max(initial=0) > _HIGHEST_SCORE:
        return f"The scores reach {found.scores.max():.3g}, as if the model gave logits or percentages"
    # A guess with a low score may have any shape. The user's own decoder is the last resort, and gets more trust.
    objects = boxes[found.scores >= decoder.score_threshold]
    if decoder.name != TRACED and len(objects) and (objects[:, 2:] < objects[:, :2] - 1).any(1).mean() > _MANY:
        return "Many boxes end before they begin, as if the model gave a size where the second corner is read"
    if len(boxes) < _ENOUGH_BOXES:
        return None
    if np.abs(boxes).max() < _PIXELS < min(size) / 4:
        return f"Every box lies within {_PIXELS} pixels of the corner, as if the model gave shares of the input"
    if np.median(boxes[:, 2:]) > _PIXELS * max(size):
        return "Most boxes lie far outside the image, as if the model gave pixels where shares of the input are read"
    if (boxes[:, 2:] < boxes[:, :2]).any(1).mean() > _MOST:
        return "Most boxes end before they begin, as if the model gave a centre and a size where corners are read"
    return None


def _fitted(name: str, outputs: Tensors, size: Size, classes: int | None) -> Decoder | None:
    """Return the named family's decoder for these outputs, or None if they do not fit it."""
    head = first_output(outputs)
    if name == "ssd":
        return Decoder(name) if _is_ssd_table(head) else None
    if name in LISTS:
        return Decoder(name) if _fits_list(name, outputs) else None
    if name == "detr" or (name == "rt-detr" and len(outputs) > 1):
        logits, boxes, _ = query_outputs(NUMPY, outputs)
        is_pair = logits.ndim == 3 and logits is not boxes and boxes.shape == (*logits.shape[:2], 4)
        return Decoder(name, logits.shape[2] if name == "rt-detr" else None) if is_pair else None
    return _fitted_to_table(name, head[0], size, classes) if head.ndim == 3 else None


def _is_ssd_table(head: Array) -> bool:
    """Return whether the output has rows of seven, which begin with an image's and a class's index."""
    if head.ndim < 2 or head.shape[-1] != 7:
        return False
    table = head.reshape(-1, 7)
    return bool((table[is_in_ssd_list(NUMPY, table), :2] % 1 == 0).all())


def _fitted_to_table(name: str, table: Array, size: Size, classes: int | None) -> Decoder | None:
    """Return the decoder for a head that is one table of boxes and class scores, or None if it does not fit."""
    first_class = 4 if name in ("yolov8", "rt-detr") else 5
    # Converters swap the two axes, so the family's own order is only tried first.
    for transposed in (name == "yolov8", name != "yolov8"):
        rows = table.T if transposed else table
        count = classes or rows.shape[1] - first_class
        if name == "rt-detr" and rows.shape[1] == 6 and _are_classes(rows[:, 5]):
            return Decoder(name)
        if not 0 < count <= rows.shape[1] - first_class or not _are_scores(rows[:, 4 : first_class + count]):
            continue
        if name != "yolox" or _are_pixels(rows):
            is_in_cells = name != "rt-detr" and _strides(len(rows), size) and not _are_pixels(rows)
            return None if is_in_cells else Decoder(name, count, transposed=transposed)
        if strides := _strides(len(rows), size):
            return Decoder(name, count, strides, transposed)
    return None
