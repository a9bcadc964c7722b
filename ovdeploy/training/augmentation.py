"""Shifts and mirrors training images, where that leaves their labels true."""

from __future__ import annotations

import dataclasses

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.errors import InputError
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.modalities.image import Geometry
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.signature import Array
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample
from ovdeploy.training.config import TrainingConfig

# As in the usual CIFAR recipe: four pixels of 32.
_SHIFT = 1 / 8
# The model is shown so many mirrored images.
_MIRROR_SAMPLES = 96
# Mirroring is used if the model keeps this share of its answers on them.
_MIRROR_AGREEMENT = 0.8


def choose_augmentation(config: TrainingConfig, kind: str, data: Indexed, reference: ModelEngine) -> str:
    """Return the augmentation to train with: "none", "shift" or "shift-flip".

    Under "auto", images are shifted where their labels allow it, and also mirrored if the float model's answers survive
    that. `kind` says what the model's first output holds.
    """
    signature = reference.signature
    first = data[0]
    is_image = isinstance(first.context, Geometry) and len(signature.inputs[0].shape) == 4
    # Labels with a place in the image, and values measured from it, would have to move with it.
    is_safe = first.target is None or (kind != "values" and np.ndim(first.target) < 2)
    if config.augment not in ("auto", "none") and not (len(signature.inputs[0].shape) == 4 and is_safe):
        raise InputError("--augment is for images whose labels are classes, or that have none. Use --augment none.")
    if config.augment != "auto":
        return config.augment
    if not (is_image and is_safe):
        return "none"
    if kind == "values" or len(signature.outputs[0].shape) != 2:
        return "shift"
    some = list(data.subset(shuffled(len(data))[:_MIRROR_SAMPLES]))
    answers = (outputs_in_order(reference, side) for side in (some, list(map(_mirrored, some))))
    same = np.mean([_decision(a) == _decision(b) for a, b in zip(*answers, strict=True)])
    # Digits and text mean something else in a mirror, which the model shows by changing its answers.
    augment = "shift-flip" if same >= _MIRROR_AGREEMENT else "shift"
    journal.assume(f"--augment {augment}, as the model keeps {same:.0%} of its answers on mirrored images")
    return augment


def _mirrored(sample: Sample) -> Sample:
    """Return a copy of an image sample, flipped from left to right."""
    ((name, image),) = sample.inputs.items()
    across = 3 if sample.context and image.shape[2:] == sample.context.size else 2
    return dataclasses.replace(sample, inputs={name: np.flip(image, across).copy()})


def _decision(outputs: dict[str, np.ndarray]) -> int:
    """Return the index of the highest score in one sample's first output, or 0 or 1 if that holds a single score.

    A single score gives 1 if it is above 0.5 where it may be a probability, and otherwise if it is above 0.
    """
    scores = first_output(outputs).ravel()
    return int(scores.argmax() if scores.size > 1 else scores[0] > (0.5 if 0 <= scores[0] <= 1 else 0))


def augmented(images: Array, how: str, manifest: Manifest, rng: np.random.Generator) -> Array:
    """Shift each image of a batch at random, in place, and return the batch. "shift-flip" also mirrors about half."""
    is_planar = getattr(manifest.preprocessing, "layout", "NCHW") == "NCHW"
    planes = images if is_planar else images.transpose(0, 3, 1, 2)
    height, width = planes.shape[-2:]
    down = int(height * _SHIFT)
    across = int(width * _SHIFT)
    padded = np.pad(planes, ((0, 0), (0, 0), (down, down), (across, across)), "reflect")
    for row, image in enumerate(padded):
        top, left = rng.integers(2 * down + 1), rng.integers(2 * across + 1)
        direction = -1 if how == "shift-flip" and rng.integers(2) else 1
        planes[row] = image[:, top : top + height, left : left + width][:, :, ::direction]
    return images
