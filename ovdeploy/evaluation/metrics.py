"""The built-in metrics."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors, format_shape
from ovdeploy.data.dataset import UNLABELLED, Sample
from ovdeploy.errors import InputError
from ovdeploy.evaluation.closeness import gaps, unexplained
from ovdeploy.evaluation.coco import detection_agreement, mean_average_precision
from ovdeploy.evaluation.metric import Metric
from ovdeploy.runtime.predictions import class_map, class_scores, first_output


def is_one_hot(target: Any) -> bool:
    return bool(target.size > 1 and np.count_nonzero(target) == 1 and target.sum() == 1)


def true_class(sample: Sample, count: int) -> int:
    target = np.asarray(sample.target)
    label = target.argmax() if target.size == count and is_one_hot(target) else target
    if label.size != 1 or label.dtype.kind not in "iubf" or label.item() not in range(count):
        seen = label.item() if label.size == 1 else f"an array of shape {format_shape(target.shape)}"
        raise InputError(
            f"The label of {sample.name} is {seen}; the model's classes are 0 to {count - 1}. "
            "For regression, pass --metric mse."
        )
    return int(label.item())


def _top(k: int, manifest: Manifest) -> Metric:
    def is_hit(outputs: Tensors, sample: Sample) -> bool:
        scores = class_scores(outputs, manifest)
        label = true_class(sample, len(scores))
        # Ties go to the first class, as in argmax, so that a constant output does not score.
        ahead = np.count_nonzero(scores > scores[label]) + np.count_nonzero(scores[:label] == scores[label])
        return bool(ahead < k and not np.isnan(scores).any())

    _require_task(f"top{k}", "classification", manifest)
    count = manifest.class_count
    if count and count <= k:
        raise InputError(f"top{k} is always 100% on a model with {count} classes; use top1.")
    return Metric(f"top{k}", is_hit, chance=k / count if count else None)


def _f1(manifest: Manifest) -> Metric:
    """The mean of each class's F1, over the classes that occur."""

    def classes(outputs: Tensors, sample: Sample) -> tuple[int, int]:
        scores = class_scores(outputs, manifest)
        return true_class(sample, len(scores)), int(scores.argmax())

    def value(records: Sequence[tuple[int, int]]) -> float:
        truth, predicted = np.array(records).T
        size = max(truth.max(), predicted.max()) + 1
        hits, wanted, given = (
            np.bincount(side, minlength=size) for side in (truth[truth == predicted], truth, predicted)
        )
        return _mean_ratio(2 * hits, wanted + given)

    def step(records: Sequence[tuple[int, int]]) -> float:
        counts = Counter(truth for truth, _ in records)
        return 1 / (len(counts) * min(counts.values()))

    _require_task("f1", "classification", manifest)
    return Metric("f1", classes, value, step=step)


def _miou(manifest: Manifest) -> Metric:
    """The mean of each class's intersection over union, pooled over all pixels."""

    def overlaps(outputs: Tensors, sample: Sample) -> Array:
        truth, count = np.asarray(sample.target).squeeze(), max(first_output(outputs).shape[1], 2)
        is_known = (truth != UNLABELLED) | (count > UNLABELLED)
        if truth.ndim != 2 or truth.dtype.kind not in "iub" or (truth[is_known] >= count).any():
            raise InputError(
                f"The mask of {sample.name} must hold a class from 0 to {count - 1} for each pixel, or {UNLABELLED}."
            )
        is_known &= truth >= 0
        predicted, truth = class_map(outputs, manifest, truth.shape)[is_known], truth[is_known].astype(np.int64)
        hits, wanted, given = (
            np.bincount(side, minlength=count) for side in (truth[truth == predicted], truth, predicted)
        )
        return np.stack([hits, wanted + given - hits])

    _require_task("miou", "segmentation", manifest)
    return Metric("miou", overlaps, lambda records: _mean_ratio(*np.sum(records, 0)))


def _mean_ratio(parts: Array, wholes: Array) -> float:
    return float(np.mean(parts[wholes > 0] / wholes[wholes > 0])) if wholes.any() else math.nan


def _map(manifest: Manifest) -> Metric:
    _require_task("map", "detection", manifest)
    return mean_average_precision()


def _require_task(metric: str, task: str, manifest: Manifest) -> None:
    if manifest.task != task:
        outputs = ", ".join(map(str, manifest.signature.outputs))
        raise InputError(f"The metric {metric} is for {task}, and this model's outputs are {outputs}.")


def _error(name: str, power: int, manifest: Manifest) -> Metric:
    def error(outputs: Tensors, sample: Sample) -> float:
        predicted, target = first_output(outputs).astype(np.float64), np.asarray(sample.target)
        if predicted.size != target.size or target.dtype.kind not in "iubf":
            raise InputError(
                f"{name} compares the output, of shape {format_shape(predicted.shape)}, with a target of the "
                f"same size; that of {sample.name} has shape {format_shape(target.shape)}. Choose a --metric."
            )
        return float(np.mean(np.abs(predicted.ravel() - target.ravel()) ** power))

    return Metric(name, error, higher_is_better=False, is_share=False)


def _agreement(manifest: Manifest) -> Metric:
    if manifest.task == "detection":
        return detection_agreement()
    if manifest.task == "segmentation" and manifest.labels:
        return Metric(
            "agreement",
            lambda outputs, sample: float(np.mean(class_map(outputs, manifest) == sample.target)),
            imitate=lambda outputs, _: class_map(outputs, manifest).astype(np.int16),
        )
    if manifest.task == "classification" and manifest.signature.outputs[0].shape[1:2] != (1,):
        same_class = _top(1, manifest).record
        return Metric("agreement", same_class, imitate=lambda outputs, _: class_scores(outputs, manifest).argmax())
    return Metric(
        "agreement",
        lambda outputs, sample: gaps(sample.target, outputs),
        lambda records: 1 - unexplained(records),
        imitate=lambda outputs, _: outputs,
        step=lambda _: 0.0,
    )


BUILT_IN: dict[str, Callable[[Manifest], Metric]] = {
    "top1": functools.partial(_top, 1),
    "top5": functools.partial(_top, 5),
    "f1": _f1,
    "miou": _miou,
    "map": _map,
    "mse": functools.partial(_error, "mse", 2),
    "mae": functools.partial(_error, "mae", 1),
    "agreement": _agreement,
}
