"""How outputs and labels are read, wherever they are scored, counted or learned from."""

from __future__ import annotations

from typing import Any

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors, format_shape
from ovdeploy.data.dataset import UNLABELLED, Objects, Sample
from ovdeploy.errors import InputError
from ovdeploy.runtime.predictions import class_map, detections, first_output

# The score from which predict gives an object, by default.
CONFIDENT = 0.5


def has_one_score(manifest: Manifest) -> bool:
    """Whether the first output is a single number for each sample, even after a squeeze()."""
    first = manifest.signature.outputs[0]
    if len(first.shape) > 1:
        return first.shape[1] == 1
    return first.batch_axis == 0 or first.shape in ((), (1,))


def chooses_a_class(manifest: Manifest) -> bool:
    """Whether the outputs can be read as classes, of a sample or of its pixels, with no label to confirm it."""
    if manifest.task == "segmentation":
        return bool(manifest.labels)
    return manifest.task == "classification" and not has_one_score(manifest)


def exit_names(manifest: Manifest) -> list[str]:
    """A classifier's outputs that have as many classes as its first, in order."""
    outputs = manifest.signature.outputs if manifest.task == "classification" else ()
    forms = {spec.name: (spec.shape[1:] or spec.shape, spec.dtype.startswith("float")) for spec in outputs}
    return [name for name, form in forms.items() if form == forms[outputs[0].name]]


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


def labelled_pixels(outputs: Tensors, sample: Sample, manifest: Manifest) -> tuple[Array, Array, int]:
    """The true and the predicted class of each pixel that has a label, and the number of classes."""
    truth, count = np.asarray(sample.target).squeeze(), max(first_output(outputs).shape[1], 2)
    wanted = f"The mask of {sample.name} must hold a class from 0 to {count - 1} for each pixel, or {UNLABELLED}"
    if truth.ndim != 2 or truth.dtype.kind not in "iub":
        raise InputError(f"{wanted}; it is {format_shape(truth.shape)} {truth.dtype}.")
    is_known = (truth >= 0) & ((truth != UNLABELLED) | (count > UNLABELLED))
    known = truth[is_known].astype(np.int64)
    if (known >= count).any():
        raise InputError(f"{wanted}; it has {known.max()}.")
    return known, class_map(outputs, manifest, truth.shape)[is_known], count


def confident_objects(outputs: Tensors, sample: Sample) -> Objects:
    found = detections(outputs, sample.geometry)
    is_kept = found.scores >= CONFIDENT
    return Objects(found.boxes[is_kept], found.classes[is_kept])
