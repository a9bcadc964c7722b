"""Mean average precision (mAP) by COCO's rules, with the same value as pycocotools gives.

Each image's detections are matched to its objects once, and the matches are kept. The mAP of any subset of images then
needs only a sort, which keeps the confidence interval affordable.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.boxes import Detections, overlaps
from ovdeploy.tasks.samples import InstanceMask, Objects

COCO_OVERLAPS = np.linspace(0.5, 0.95, 10)
# Only so many of an image's detections of one class are scored.
MOST_OF_A_CLASS = 100
_RECALLS = np.linspace(0, 1, 101)
# What a detection can be, once it is matched.
HIT = 1
MISS = 0
IGNORED = -1


@dataclass(frozen=True)
class Matches:
    """One image's detections, matched to its annotated objects.

    Attributes:
        classes: Each detection's class.
        scores: Each detection's score.
        outcomes: HIT, MISS or IGNORED for each detection, with a column for each IoU threshold.
        wanted: The class of each annotated object that counts.
    """

    classes: Array
    scores: Array
    outcomes: Array
    wanted: Array


def match(found: Detections, truth: Objects, thresholds: Array, masks: Sequence[InstanceMask] | None = None) -> Matches:
    """Match an image's detections, which are best first, to its annotated objects at each IoU threshold.

    With `masks`, objects are matched by their pixels, and not by their boxes.
    """
    is_same = found.classes[:, None] == truth.classes
    is_crowd = np.zeros(len(truth.classes), bool) if truth.crowd is None else truth.crowd.astype(bool)
    if masks is None or truth.masks is None:
        ious = overlaps(found.boxes, truth.boxes.astype(np.float64).reshape(-1, 4), is_crowd) * is_same
    else:
        ious = np.zeros(is_same.shape)
        for row, column in zip(*np.nonzero(is_same), strict=True):
            ious[row, column] = masks[row].overlap(truth.masks[column], is_crowd=is_crowd[column])
    outcomes = np.full((len(found), len(thresholds)), MISS, np.int8)
    is_ignored = truth.is_ignored
    is_free = np.ones((len(thresholds), len(truth.classes)), bool)
    for row in np.flatnonzero(ious.max(1, initial=0) >= thresholds[0]).tolist():
        # An object that counts goes before one that is ignored; of equal ones, COCO takes the last.
        merits = np.where((ious[row] >= thresholds[:, None]) & is_free, ious[row] + 2 * ~is_ignored, 0)
        levels = np.flatnonzero(merits.any(1))
        taken = merits.shape[1] - 1 - merits[levels, ::-1].argmax(1)
        outcomes[row, levels] = np.where(is_ignored[taken], IGNORED, HIT)
        is_free[levels, taken] = is_crowd[taken]
    kept = np.ones(len(found), bool)
    for crowded in np.flatnonzero(np.bincount(found.classes[found.classes >= 0]) > MOST_OF_A_CLASS):
        kept[np.flatnonzero(found.classes == crowded)[MOST_OF_A_CLASS:]] = False
    return Matches(found.classes[kept], found.scores[kept], outcomes[kept], truth.classes[~is_ignored].astype(np.int64))


def mean_average_precision(records: Sequence[Matches]) -> float:
    """Return the average precision, averaged over IoU thresholds and the classes that occur; NaN if none does."""
    if not any(len(record.wanted) for record in records):
        return math.nan
    classes, scores, outcomes, wanted = map(np.concatenate, zip(*(vars(r).values() for r in records), strict=True))
    order = np.lexsort((-scores, classes))
    classes = classes[order]
    outcomes = outcomes[order]
    precisions = []
    for number, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        for own in outcomes[slice(*np.searchsorted(classes, [number, number + 1]))].T:
            # Precision peaks at the hits, so the curve needs no other points.
            ranks = np.flatnonzero(own[own != IGNORED] == HIT) + 1
            hits = np.arange(1, len(ranks) + 1)
            envelope = np.append(np.maximum.accumulate((hits / ranks)[::-1])[::-1], 0)
            precisions.append(envelope[np.searchsorted(hits / count, _RECALLS)].sum() / len(_RECALLS))
    return float(np.mean(precisions))


def pooled_average_precision(records: Sequence[Matches]) -> float:
    """Return the average precision of all classes' detections in one ranking; NaN if there is no object.

    Each object counts alike. In mAP, a class's only object counts as much as another class's hundreds, so on a few
    dozen images a change in mAP has several times the noise of a change in this.
    """
    as_one_class = [replace(one, classes=one.classes * 0, wanted=one.wanted * 0) for one in records]
    return mean_average_precision(as_one_class)
