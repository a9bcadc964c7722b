"""What the labels teach, and what the model's outputs are taken to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ovdeploy import journal
from ovdeploy.bundle.signature import format_shape
from ovdeploy.data.dataset import UNLABELLED, Indexed, shuffled
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.evaluation.metric import Metric
from ovdeploy.evaluation.readings import chooses_a_class, is_one_hot
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.imports import import_named
from ovdeploy.training.distillation import class_logits
from ovdeploy.training.plan import Plan
from ovdeploy.training.trainee import Trainee

# From what forward returned, and a batch's labels.
Loss = Callable[[Any, Any], Tensor]
_LABELS_SEEN = 64


def output_kind(trainee: Trainee, metric: Metric, data: Indexed) -> str:
    """Whether the first output scores classes, as logits or probabilities, or holds other values."""
    manifest, labels = trainee.source.manifest, _some_labels(data)
    are_classes = manifest.task in ("classification", "segmentation") and metric.name not in ("mse", "mae")
    if metric.imitate:
        are_classes = chooses_a_class(manifest)
    elif manifest.task == "classification":
        classes = range(manifest.class_count or 2)
        are_classes = are_classes and all(y.item() in classes if y.size == 1 else is_one_hot(y) for y in labels)
    else:
        are_classes = are_classes and not any((y % 1).any() for y in labels)
    return "values" if not are_classes else "probabilities" if trainee.gives_probabilities else "logits"


def _some_labels(data: Indexed) -> list[np.ndarray]:
    targets = (np.asarray(sample.target) for sample in data.subset(shuffled(len(data))[:_LABELS_SEEN]))
    return [target.astype(float) for target in targets if target.dtype.kind in "iubf"]


def label_loss(trainee: Trainee, plan: Plan, kind: str, data: Indexed) -> Loss | None:
    first = data[0]
    if plan.loss is not None:
        return _own(import_named(plan.loss) if isinstance(plan.loss, str) else plan.loss)
    outputs, weights = trainee.source.signature.outputs, plan.exit_weights or (1.0,)
    if plan.exit_weights and (len(weights) != len(outputs) or min(weights) < 0 or first.target is None):
        raise InputError(
            f"--exit-weights needs labelled training data, and a weight of zero or more for each of the model's "
            f"{len(outputs)} output(s); got {list(weights)}."
        )
    if first.target is None:
        return None
    if not isinstance(first.target, int | float | np.ndarray | np.generic):
        journal.note("No built-in loss reads such labels, so only the teacher is followed (--loss names yours)")
        return None

    labels = _some_labels(data)
    if kind == "values" and all(y.size > 1 and np.isin(y, (0, 1)).all() for y in labels):
        kind = "tags as probabilities" if trainee.gives_probabilities else "tags"

    def loss(result: Any, targets: Tensor) -> Tensor:
        exits = output_tensors(result, trainee.model.conventions.outputs).values()
        parts = [weight * _usual(scores.float(), targets, kind) for weight, scores in zip(weights, exits, strict=False)]
        return torch.stack(parts).sum()

    return loss


def _usual(scores: Tensor, targets: Tensor, kind: str) -> Tensor:
    if kind not in ("logits", "probabilities"):
        if scores.numel() != targets.numel():
            shapes = f"{format_shape(scores.shape)} and the labels {format_shape(targets.shape)}"
            raise InputError(f"The outputs have shape {shapes}. Name your own --loss, or pass --label-weight 0.")
        wanted = targets.float().reshape(scores.shape)
        if kind == "values":
            return functional.mse_loss(scores, wanted)
        return functional.binary_cross_entropy_with_logits(scores if kind == "tags" else scores.logit(1e-6), wanted)
    is_mask = scores.ndim == 4 and targets.ndim > 2
    if is_mask and scores.shape[2:] != targets.shape[-2:]:
        scores = functional.interpolate(scores, targets.shape[-2:], mode="bilinear")
    logits = class_logits(scores, kind == "probabilities")
    classes = targets.argmax(1) if targets.shape == logits.shape else targets.flatten().long()
    if is_mask and logits.shape[1] <= UNLABELLED:
        known = (classes != UNLABELLED) & (classes >= 0)
        logits, classes = logits[known], classes[known]
    if len(classes) != len(logits) or ((classes < 0) | (classes >= logits.shape[1])).any():
        raise InputError(f"A training label is not one of the model's classes, 0 to {logits.shape[1] - 1}.")
    return functional.cross_entropy(logits, classes, reduction="sum") / max(len(classes), 1)


def _own(function: Any) -> Loss:
    function = function() if isinstance(function, type) else function

    def loss(result: Any, targets: Any) -> Tensor:
        try:
            value = function(result, targets)
        except OvdeployError:
            raise
        except Exception as error:
            raise InputError(f"The loss failed with {type(error).__name__}: {gist(error)}.") from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError("The loss must take (outputs, labels), and return a tensor of one number.")
        return value.reshape(())

    return loss
