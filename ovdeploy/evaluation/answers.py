"""A small note of what a model answered on one sample, kept while it is scored."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Array, Tensors
from ovdeploy.data.dataset import Sample
from ovdeploy.errors import InputError
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.readings import chooses_a_class, confident_objects, true_class
from ovdeploy.runtime.predictions import class_map, class_scores, first_output, softmax

_POINTS = 256


@dataclass(frozen=True, slots=True)
class Answer:
    sample: str
    # By task: the top class; the class at some pixels; each confident object's class; some of the outputs.
    values: Array
    confidence: float = 1.0
    truth: int | None = None


def answer_of(manifest: Manifest, metric: Metric, outputs: Tensors, sample: Sample) -> Answer:
    if manifest.task == "detection":
        return Answer(sample.name, confident_objects(outputs, sample).classes)
    if manifest.task == "segmentation" and chooses_a_class(manifest):
        planes = first_output(outputs)[0]
        points = _spread_over(planes.reshape(len(planes), -1))
        return Answer(sample.name, class_map({"points": points[None]}, manifest))
    # A regressor's outputs have the shape of class scores, so only the labels or the metric tell them apart.
    if manifest.task != "classification" or not (manifest.labels or metric.is_share):
        return Answer(sample.name, _spread_over(first_output(outputs).ravel()).astype(np.float32))
    scores, truth = np.nan_to_num(class_scores(outputs, manifest)), None
    if sample.target is not None:
        # The user's own metric may take labels that are not classes.
        with contextlib.suppress(InputError, ValueError):
            truth = true_class(sample, len(scores))
    with np.errstate(over="ignore"):
        shares = scores if manifest.probabilities else softmax(scores)
    return Answer(sample.name, np.array([scores.argmax()]), float(shares.max()), truth)


def _spread_over(values: Array) -> Array:
    size = values.shape[-1]
    return values[..., np.linspace(0, size - 1, min(size, _POINTS)).astype(int)]
