"""The built-in metrics, and the choice among them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Tensors, format_shape
from ovdeploy.data.dataset import Sample
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.metric import Metric
from ovdeploy.runtime.predictions import class_scores, first_output


def resolve_metric(wanted: Any, manifest: Manifest, first: Sample) -> Metric:
    """The metric named, or the usual one for this model and for data like `first`."""
    name = _usual(manifest, first) if wanted is None else str(wanted).replace("-", "").replace("_", "")
    name = choose("metric", "top1" if name.lower() == "accuracy" else name, _BUILDERS)
    if first.target is None and name != "agreement":
        raise InputError(f"The metric {name} needs labels, and the data has none.")
    return _BUILDERS[name](manifest)


def _usual(manifest: Manifest, sample: Sample) -> str:
    if sample.target is None:
        return "agreement"
    target = np.asarray(sample.target)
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
    "mse": functools.partial(_error, "mse", 2),
    "mae": functools.partial(_error, "mae", 1),
    "agreement": _agreement,
}
