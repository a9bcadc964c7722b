"""Reads Label Studio's JSON, JSON-MIN and CSV: choices for a classifier, and polygons and brush strokes for a
segmenter.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.folders import is_item_file
from ovdeploy.data.formats.base import Evidence, MaskReader, Source
from ovdeploy.data.formats.regions import AnnotatedImage, Annotations, Size, open_regions, polygon
from ovdeploy.data.table_text import Table, table_of
from ovdeploy.data.text_files import reading
from ovdeploy.errors import InputError
from ovdeploy.signature import Array

Record = dict[str, Any]

_BOOKKEEPING = ("id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement", "history")
_WHAT = "Label Studio's export"


def table(records: Sequence[tuple[int, Record]], path: Path) -> Table:
    """Return the records of a Label Studio export as a table: each task's data, and a column for each question."""
    with reading(path, _WHAT):
        rows = [
            (number, {key: _choices(item) for key, item in row.items()}) for number, row in _labelled(records, path)
        ]
        several = {key for _, row in rows for key, item in row.items() if isinstance(item, list) and len(item) > 1}
        for _, row in rows:
            for key, item in row.items():
                if key in several:
                    row[key] = json.dumps(_as_list(item))
                elif isinstance(item, list):
                    row[key] = "".join(item)
    return table_of(rows)


def _as_list(answer: Any) -> list[Any]:
    if isinstance(answer, list):
        return answer
    return [answer] if answer else []


def regions(tasks: list[Any], path: Path) -> Annotations:
    """Return the images in Label Studio's tasks, each with its polygons and brush strokes."""
    with reading(path, _WHAT):
        return Annotations([_image(row) for _, row in _labelled(list(enumerate(tasks, 1)), path)])


def _labelled(records: Sequence[tuple[int, Record]], path: Path) -> list[tuple[int, Record]]:
    """Return one numbered, flat record for each annotated Label Studio task: the annotation that is marked as ground
    truth, or else the last. Warn of tasks without one, and raise InputError if no task has one.
    """
    by_task: dict[Any, list[tuple[int, Record]]] = {}
    for number, record in records:
        by_task.setdefault(record.get("id") or f"row {number}", []).extend((number, one) for one in _flat(record))
    if not any(by_task.values()):
        raise InputError(f"No task in {path} has an annotation. Submit some in Label Studio, and export again.")
    if bare := sum(not found for found in by_task.values()):
        journal.warn(f"Left out {bare} task(s) in {path.name} that have no annotation.")
    if any(len(found) > 1 for found in by_task.values()):
        journal.assume("the last annotation counts, where a task has several and none is marked as ground truth")
    return [found[-1] for found in by_task.values() if found]


def _flat(record: Record) -> list[Record]:
    """Return a task's annotations, each as one flat record, as the JSON-MIN export writes it."""
    if "annotations" not in record:
        is_annotated = record.get("annotation_id") not in (None, "")
        return [{key: item for key, item in record.items() if key not in _BOOKKEEPING}] if is_annotated else []
    kept = [one for one in record["annotations"] if not one.get("was_cancelled")]
    flat = []
    for annotation in [one for one in kept if one.get("ground_truth")] or kept:
        answers: dict[str, list[Record]] = {}
        for result in (result for result in annotation["result"] if "value" in result):
            size = {key: result[key] for key in ("original_height", "original_width") if key in result}
            answers.setdefault(str(result["from_name"] or "label"), []).append(result["value"] | size)
        # A question may have the name of the data that it is about.
        flat.append({f"_data_{key}" if key in answers else key: item for key, item in record["data"].items()} | answers)
    return flat


def _choices(item: Any) -> Any:
    """Return the choices in an answer as a list of texts. A value that is no answer is returned as it is."""
    if isinstance(item, str) and item.startswith(('{"', '[{"')) and '"choices"' in item:
        item = json.loads(item)
    if not isinstance(item, dict | list):
        return item
    parts = item if isinstance(item, list) else [item]
    found = [name for part in parts for name in (part.get("choices", ()) if isinstance(part, dict) else [part])]
    return list(dict.fromkeys(map(str, found)))


def _image(record: Record) -> AnnotatedImage:
    texts = {key: item for key, item in record.items() if isinstance(item, str)}
    names = [text for key, text in texts.items() if key == "image" or is_item_file(text.partition("?")[0])]
    names = names or [text for text in texts.values() if is_item_file(text)]
    if not names:
        raise ValueError("a task names no image")
    values = [one for item in record.values() if isinstance(item, list) for one in item if isinstance(one, dict)]
    image = AnnotatedImage(texts.get("image", names[0]))
    for value in values:
        labels = value.get("polygonlabels") or value.get("brushlabels") or value.get("labels")
        if labels and "points" in value:
            image.regions.append((labels[0], polygon(value["points"], whole=100)))
        elif labels and "rle" in value:
            image.regions.append((labels[0], functools.partial(_brushed, value)))
    return image


def _brushed(value: Mapping[str, Any], size: Size) -> Array:
    """Return the pixels that a brush stroke covers in an image of this size."""
    painted = (value.get("original_height", size[0]), value.get("original_width", size[1]))
    if painted != size:
        raise ValueError(f"it was painted at {painted[1]}×{painted[0]}, and the image is {size[1]}×{size[0]}")
    # The stroke is an RGBA image with soft edges.
    return unpack_brush(bytes(value["rle"]), size[0] * size[1] * 4)[3::4].reshape(size) > 127


def unpack_brush(packed: bytes, count: int) -> Array:
    """Return the `count` bytes of a brush stroke's RGBA image from Label Studio's run-length code.

    The code is a stream of bits: a header with the sizes of its fields, then runs of one value and runs of different
    ones.
    """
    bits = "".join(f"{byte:08b}" for byte in packed)
    position = 0

    def take(width: int) -> int:
        nonlocal position
        position += width
        if position > len(bits):
            raise ValueError("a brush stroke is cut short")
        return int(bits[position - width : position], 2)

    if take(32) != count or take(5) != 7:
        raise ValueError("a brush stroke does not have the image's size, in 8-bit RGBA")
    length_widths = [take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < count:
        is_repeat = take(1)
        length = take(length_widths[take(2)]) + 1
        values += bytes([take(8)]) * length if is_repeat else bytes(take(8) for _ in range(length))
    return np.frombuffer(values, np.uint8)[:count]


class LabelStudioMaskReader(MaskReader[Encoder]):
    """Reads the polygons and brush strokes in Label Studio's JSON as a segmenter's masks. It claims any JSON file whose
    top level is a list.
    """

    name = "Label Studio's polygons and brush strokes"
    evidence = Evidence.ANNOTATIONS

    def detect(self, source: Source) -> Encoder | None:
        if source.suffix != ".json" or not source.mask_encoder or not isinstance(source.json, list):
            return None
        return source.mask_encoder

    def read(self, found: Encoder, source: Source) -> Dataset:
        annotations = regions(source.json, source.path)
        return open_regions(annotations, source.path, found, source.options, labelled=source.labelled)
