"""COCO's mean average precision, computed by pycocotools.

Each image is matched once, and its matches are the record. The value of any subset then needs only the
accumulation, which keeps the confidence interval affordable.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Objects, Sample

_MAX_DETECTIONS = 100
_MATCHES = ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")


def average_precision(
    name: str, overlaps: Array, detections: Callable[[Tensors, Any], Any], imitate: Any = None
) -> Metric:
    """`detections` reads the boxes, scores and classes from one sample's outputs."""
    coco = import_extra("pycocotools.coco", "detection", "The metric mAP")
    cocoeval = import_extra("pycocotools.cocoeval", "detection", "The metric mAP")

    def evaluated(truth: list[dict[str, Any]], found: list[dict[str, Any]], classes: list[int], limit: int) -> Any:
        sides = coco.COCO(), coco.COCO()
        for side, rows in zip(sides, (truth, found), strict=True):
            side.dataset = {
                "images": [{"id": 0}],
                "categories": [{"id": c} for c in classes],
                "annotations": rows,
            }
            side.createIndex()
        evaluation = cocoeval.COCOeval(*sides, "bbox")
        settings = evaluation.params
        settings.iouThrs, settings.maxDets = overlaps, [limit]
        settings.areaRng, settings.areaRngLbl = [[0, 1e10]], ["all"]
        evaluation.evaluate()
        return evaluation

    def matches(outputs: Tensors, sample: Sample) -> dict[int, dict[str, Array]]:
        if not isinstance(sample.target, Objects):
            raise InputError(f"The metric {name} needs boxes, and {sample.name} has another kind of label.")
        truth, found = sample.target, detections(outputs, sample.context)
        crowd = np.zeros(len(truth.classes)) if truth.crowd is None else truth.crowd
        classes = sorted({*truth.classes.tolist(), *found.classes.tolist()})
        wanted = _annotations(truth.boxes, truth.classes, iscrowd=crowd)
        with journal.silenced():
            results = evaluated(
                wanted, _annotations(found.boxes, found.classes, score=found.scores), classes, _MAX_DETECTIONS
            )
        return {row["category_id"]: {key: np.asarray(row[key]) for key in _MATCHES} for row in results.evalImgs if row}

    def value(records: Sequence[dict[int, dict[str, Array]]]) -> float:
        by_class = defaultdict(list)
        for record in records:
            for number, row in record.items():
                by_class[number].append(row)
        if not by_class:
            return math.nan
        with journal.silenced():
            evaluation = evaluated([], [], sorted(by_class), len(records) * _MAX_DETECTIONS)
            evaluation.evalImgs = [
                {key: np.concatenate([row[key] for row in by_class[number]], -1) for key in _MATCHES}
                for number in sorted(by_class)
            ]
            evaluation.accumulate()
        precision = evaluation.eval["precision"]
        return float(precision[precision >= 0].mean()) if (precision >= 0).any() else math.nan

    return Metric(name, matches, value, imitate=imitate)


def _annotations(boxes: Array, classes: Array, **columns: Array) -> list[dict[str, Any]]:
    rows = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    return [
        {"id": n + 1, "image_id": 0, "category_id": int(classes[n]), "bbox": box, "area": box[2] * box[3]}
        | {key: column[n].item() for key, column in columns.items()}
        for n, box in enumerate(rows)
    ]
