"""Chooses and computes the loss on the labels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.imports import import_named
from ovdeploy.signature import format_shape
from ovdeploy.tasks.choosing import task_for_labels
from ovdeploy.tasks.heads import has_decoded_boxes
from ovdeploy.tasks.judging import loss_of
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import UNLABELLED
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.distillation import class_logits
from ovdeploy.training.layers import feeding_no_layer, layers_of
from ovdeploy.training.trainable import TrainableModel

# A loss takes what forward returned, and a batch's labels.
Loss = Callable[[Any, Any], Tensor]
# The loss is chosen from so many samples' labels.
_LABELS_SEEN = 64
_LOSSES = ("cross-entropy", "binary-cross-entropy", "mse", "l1", "fitted-l1")


def loss_name(trainable: TrainableModel, metric: Metric, data: Indexed) -> str:
    """Return the name of the built-in loss that the model's task chooses for this metric and these labels."""
    targets = (np.asarray(sample.target) for sample in data.subset(shuffled(len(data))[:_LABELS_SEEN]))
    numbers = [y for y in targets if y.dtype.kind in "iubf"]
    return loss_of(task_for_labels(trainable.source.manifest, numbers), metric, [y.astype(float) for y in numbers])


def output_kind(trainable: TrainableModel, loss: str) -> str:
    """Return what the model's first output holds: class "logits", class "probabilities", or other "values"."""
    if loss != "cross-entropy":
        return "values"
    return "probabilities" if trainable.gives_probabilities else "logits"


def label_loss(trainable: TrainableModel, config: TrainingConfig, name: str, data: Indexed) -> Loss | None:
    """Return the function that computes the loss from the model's outputs and a batch's labels.

    It is the user's own if `config` has one, and otherwise the one called `name`. The result is None if `data` has no
    labels that a built-in loss can use.
    """
    first = data[0]
    if config.loss is not None:
        return _own(import_named(config.loss) if isinstance(config.loss, str) else config.loss)
    outputs = trainable.source.signature.outputs
    weights = config.exit_weights or (1.0,)
    if config.exit_weights and (len(weights) != len(outputs) or min(weights) < 0 or first.target is None):
        raise InputError(
            f"--exit-weights needs labelled training data, and a weight of zero or more for each of the model's "
            f"{len(outputs)} output(s); got {list(weights)}."
        )
    if first.target is None:
        return None
    if ":" in name:
        # The task names a function of its own, as --loss does.
        return _own(import_named(name))
    if not isinstance(first.target, int | float | np.ndarray | np.generic):
        journal.note("No built-in loss fits these labels, so only distillation is used (name yours with --loss)")
        return None

    usual = functools.partial(_built_in, choose("loss", name, _LOSSES), trainable.gives_probabilities)

    def loss(result: Any, targets: Tensor) -> Tensor:
        exits = output_tensors(result, trainable.model.metadata.outputs).values()
        parts = [weight * usual(scores.float(), targets) for weight, scores in zip(weights, exits, strict=False)]
        return torch.stack(parts).sum()

    return loss


def _built_in(name: str, are_probabilities: bool, scores: Tensor, targets: Tensor) -> Tensor:
    """Compute the named built-in loss between one output and a batch's labels."""
    if name in ("l1", "fitted-l1"):
        return _image_loss(scores, targets.float(), is_fitted=name == "fitted-l1")
    if name != "cross-entropy":
        if scores.numel() != targets.numel():
            shapes = f"{format_shape(scores.shape)} and the labels {format_shape(targets.shape)}"
            raise InputError(f"The outputs have shape {shapes}. Name your own --loss, or pass --label-weight 0.")
        wanted = targets.float().reshape(scores.shape)
        if name == "mse":
            return functional.mse_loss(scores, torch.where(wanted.isnan(), scores.detach(), wanted))
        return functional.binary_cross_entropy_with_logits(scores.logit(1e-6) if are_probabilities else scores, wanted)
    is_mask = scores.ndim in (4, 5) and targets.ndim > 2
    size = targets.shape[2 - scores.ndim :]
    if is_mask and scores.shape[2:] != size:
        scores = functional.interpolate(scores, size, mode="bilinear" if scores.ndim == 4 else "trilinear")
    logits = class_logits(scores, are_probabilities)
    classes = targets.argmax(1) if targets.shape == logits.shape else targets.flatten().long()
    if is_mask and logits.shape[1] <= UNLABELLED:
        known = (classes != UNLABELLED) & (classes >= 0)
        logits = logits[known]
        classes = classes[known]
    if len(classes) != len(logits) or ((classes < 0) | (classes >= logits.shape[1])).any():
        raise InputError(f"A training label is not one of the model's classes, 0 to {logits.shape[1] - 1}.")
    return functional.cross_entropy(logits, classes, reduction="sum") / max(len(classes), 1)


def _image_loss(images: Tensor, targets: Tensor, *, is_fitted: bool) -> Tensor:
    """Return the mean absolute error between two batches of images, over the pixels whose target is finite.

    With `is_fitted` they are depth maps: `images` are resized to the targets' size, and each map is normalised to the
    same mean and spread before the comparison.
    """
    images, targets = (side[:, None] if side.ndim == 3 else side for side in (images, targets))
    if is_fitted:
        # One channel, whether it comes first or last.
        images, targets = (side.movedim(3, 1) if side.shape[3] == 1 else side for side in (images, targets))
        images = functional.interpolate(images, targets.shape[2:], mode="bilinear")
        return torch.stack([_depth_error(*pair) for pair in zip(images, targets, strict=True)]).mean()
    gaps = [abs(a - b) / max(a, b) for a, b in zip(images.shape, targets.shape, strict=False)]
    if images.ndim != targets.ndim or max(gaps) > 0.25:
        shapes = f"{format_shape(images.shape)} and the targets {format_shape(targets.shape)}"
        raise InputError(f"The outputs have shape {shapes}. Check the pairs, or pass --label-weight 0.")
    shared = tuple(slice(min(sizes)) for sizes in zip(images.shape, targets.shape, strict=True))
    errors = (images[shared] - targets[shared].nan_to_num())[targets[shared].isfinite()]
    return errors.abs().sum() / max(len(errors), 1)


def _depth_error(depths: Tensor, target: Tensor) -> Tensor:
    """Return the mean absolute error between two depth maps, after bringing both to one mean and spread.

    The model's units need not be the sensor's, and it may give inverse depth.
    """
    given = depths[target.isfinite()]
    wanted = target[target.isfinite()]
    if len(given) < 2:
        return given.sum() * 0
    if ((given - given.mean()) * wanted).sum() < 0 and wanted.min() > 0:
        wanted = 1 / wanted
    given, wanted = (
        (side - side.mean()) / (side - side.mean()).abs().mean().clamp(min=1e-12) for side in (given, wanted)
    )
    return (given - wanted).abs().mean()


def _own(function: Any) -> Loss:
    """Return the user's loss `function`, wrapped to raise InputError if it fails or does not return one number.

    A class is instantiated first.
    """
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


def decoded_heads(trainable: TrainableModel) -> tuple[str, ...]:
    """Return the names of the last layers of a detector that decodes its own boxes, or () for any other model.

    Distillation compares these layers' outputs in place of the boxes, because the choice of boxes by non-maximum
    suppression has no gradient, and differs from model to model.
    """
    if not has_decoded_boxes(spec.name for spec in trainable.source.signature.outputs):
        return ()
    return tuple(feeding_no_layer(trainable.module, layers_of(trainable.module), trainable.example_call))
