"""The built-in metrics."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors, format_shape
from ovdeploy.data.dataset import Sample
from ovdeploy.errors import InputError
from ovdeploy.evaluation.closeness import gaps, unexplained
from ovdeploy.evaluation.coco import detection_agreement, mean_average_precision
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.readings import chooses_a_class, exit_names, labelled_pixels, true_class
from ovdeploy.runtime.predictions import class_map, class_scores, first_output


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
        hits, wanted, given = _tallies(truth, predicted, max(truth.max(), predicted.max()) + 1)
        return _mean_ratio(2 * hits, wanted + given)

    def step(records: Sequence[tuple[int, int]]) -> float:
        counts = Counter(truth for truth, _ in records)
        return 1 / (len(counts) * min(counts.values()))

    _require_task("f1", "classification", manifest)
    return Metric("f1", classes, value, step=step)


def _miou(manifest: Manifest) -> Metric:
    """The mean of each class's intersection over union, pooled over all pixels."""

    def overlaps(outputs: Tensors, sample: Sample) -> Array:
        hits, wanted, given = _tallies(*labelled_pixels(outputs, sample, manifest))
        return np.stack([hits, wanted + given - hits])

    _require_task("miou", "segmentation", manifest)
    return Metric("miou", overlaps, lambda records: _mean_ratio(*np.sum(records, 0)))


def _tallies(truth: Array, predicted: Array, count: int) -> list[Array]:
    """For each class: how often it was answered rightly, was the truth, and was answered."""
    return [np.bincount(side, minlength=count) for side in (truth[truth == predicted], truth, predicted)]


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
    if manifest.task == "segmentation" and chooses_a_class(manifest):
        return Metric(
            "agreement",
            lambda outputs, sample: float(np.mean(class_map(outputs, manifest) == sample.target)),
            imitate=lambda outputs, _: class_map(outputs, manifest).astype(np.int16),
        )
    if chooses_a_class(manifest):
        return _same_classes(exit_names(manifest))
    return Metric(
        "agreement",
        lambda outputs, sample: gaps(sample.target, outputs),
        lambda records: 1 - unexplained(records),
        imitate=lambda outputs, _: outputs,
        step=lambda _: 0.0,
    )


def _same_classes(exits: Sequence[str]) -> Metric:
    """A sample agrees if it keeps its class at every exit."""

    def classes(outputs: Tensors, _: Sample) -> list[int]:
        return [int(outputs[name].argmax()) for name in exits]

    def agrees(outputs: Tensors, sample: Sample) -> bool:
        return classes(outputs, sample) == sample.target and not any(np.isnan(outputs[name]).any() for name in exits)

    return Metric("agreement", agrees, imitate=classes)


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
