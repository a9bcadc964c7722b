"""The built-in metrics, and the choice among them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors, format_shape
from ovdeploy.data.dataset import UNLABELLED, Objects, Sample
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.coco import detection_agreement, mean_average_precision
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.own_metrics import own_metric
from ovdeploy.imports import import_named
from ovdeploy.runtime.predictions import class_map, class_scores, first_output


def resolve_metric(wanted: Any, manifest: Manifest, first: Sample, *, lower_is_better: bool = False) -> Metric:
    """The metric named, or the usual one for this model and for data like `first`."""
    if isinstance(wanted, str) and ":" in wanted:
        wanted = import_named(wanted)
    if wanted is None or isinstance(wanted, str):
        name = _usual(manifest, first) if wanted is None else wanted.replace("-", "").replace("_", "")
        metric = _BUILDERS[choose("metric", "top1" if name.lower() == "accuracy" else name, _BUILDERS)](manifest)
        if lower_is_better and metric.higher_is_better:
            raise InputError(f"--lower-is-better is for your own metric; for {metric.name}, higher is better.")
    else:
        metric = own_metric(wanted, manifest)
        metric = dataclasses.replace(metric, higher_is_better=metric.higher_is_better and not lower_is_better)
    if first.target is None and not metric.imitate:
        raise InputError(f"The metric {metric.name} needs labels, and the data has none.")
    return metric


def _usual(manifest: Manifest, sample: Sample) -> str:
    if sample.target is None:
        return "agreement"
    if isinstance(sample.target, Objects):
        return "map"
    target = np.asarray(sample.target)
    if manifest.task == "segmentation" and target.dtype.kind in "iub":
        return "miou"
    width = manifest.signature.outputs[0].shape[1:2]
    is_index = target.size == 1 and (target.dtype.kind in "iub" or width != (1,))
    return "top1" if manifest.task == "classification" and (is_index or _is_one_hot(target)) else "mse"


def _is_one_hot(target: Any) -> bool:
    return bool(target.size > 1 and np.count_nonzero(target) == 1 and target.sum() == 1)


def true_class(sample: Sample, count: int) -> int:
    target = np.asarray(sample.target)
    label = target.argmax() if target.size == count and _is_one_hot(target) else target
    if label.size != 1 or label.dtype.kind not in "iubf" or label.item() not in range(count):
        seen = label.item() if label.size == 1 else f"an array of shape {format_shape(target.shape)}"
        raise InputError(f"The label of {sample.name} is {seen}; the model's classes are 0 to {count - 1}.")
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

    _require_task("f1", "classification", manifest)
    return Metric("f1", classes, value)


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
    return Metric("agreement", lambda outputs, s: 1 - relative_error(s.target, outputs), imitate=lambda out, _: out)


def relative_error(reference: Tensors, outputs: Tensors) -> float:
    """Squared error over the reference's energy, averaged over the float outputs; at most 1."""
    errors = []
    for name, wanted in reference.items():
        if wanted.dtype.kind == "f":
            same_shape = outputs[name].shape == wanted.shape
            noise = np.square(outputs[name] - wanted, dtype=np.float64).sum() if same_shape else np.inf
            errors.append(noise / max(np.square(wanted, dtype=np.float64).sum(), 1e-30))
        else:
            errors.append(np.mean(outputs[name] != wanted) if outputs[name].shape == wanted.shape else 1.0)
    return float(np.nan_to_num(errors, nan=1.0).clip(max=1).mean())


_BUILDERS: dict[str, Callable[[Manifest], Metric]] = {
    "top1": functools.partial(_top, 1),
    "top5": functools.partial(_top, 5),
    "f1": _f1,
    "miou": _miou,
    "map": _map,
    "mse": functools.partial(_error, "mse", 2),
    "mae": functools.partial(_error, "mae", 1),
    "agreement": _agreement,
}
