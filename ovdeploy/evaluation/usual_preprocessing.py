"""The ways in which images are commonly normalised, and tensors converted from one way to another."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import MakesImages
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.image_form import DEPTH, LIKE_INPUT, black_and_span
from ovdeploy.tasks.planes import input_planes
from ovdeploy.tasks.samples import Sample

# A mean and a standard deviation, on a 0–1 scale and in RGB order.
Statistics = tuple[tuple[float, ...], tuple[float, ...]]
_PLAIN: Statistics = ((0.0,), (1.0,))
_HALVES: Statistics = ((0.5,), (0.5,))
_BYTES: Statistics = ((0.0,), (1 / 255,))
_IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CAFFE: Statistics = ((0.485, 0.458, 0.408), (1 / 255,))
_CIFAR: Statistics = ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201))
_CIFAR_EXACT: Statistics = ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616))
_CLIP: Statistics = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_MNIST: Statistics = ((0.1307,), (0.3081,))
_FASHION_MNIST: Statistics = ((0.286,), (0.353,))
# The commonest first.
_FOR_COLOUR = (_IMAGENET, _HALVES, _PLAIN, _CIFAR, _CIFAR_EXACT, _CLIP, _BYTES, _CAFFE, _MNIST)
_FOR_GREY = (_MNIST, _HALVES, _PLAIN, _FASHION_MNIST, _BYTES)
# Each is so near one of the others, or the data's own statistics, that those win wherever it would.
_NEAR_ANOTHER = (_CIFAR, _CIFAR_EXACT, _CLIP, _FASHION_MNIST)
_LEAST_STD = 0.01


def distinct_alternatives(
    guess: ImagePreprocessing, guessed: Collection[str], samples: Sequence[Sample]
) -> list[ImagePreprocessing]:
    """Return a few common image preprocessings, unlike each other, to test the guessed one against.

    `guessed` names the options that the user did not state, and only those are varied.
    """
    unlikely = (*_NEAR_ANOTHER, _MNIST) if guess.channels == 3 else _NEAR_ANOTHER
    statistics = [one for one in _statistics(guess, samples) if one not in unlikely]
    found = [_with(guess, guessed, one, guess.color) for one in statistics]
    # Values up to 255 mostly come from OpenCV, with its channel order.
    in_either_order = (_in_rgb_order(guess), *((_BYTES, _CAFFE) if guess.channels == 3 else ()))
    found += [_with(guess, guessed, one, color) for one in in_either_order for color in _colours(guess, guessed)]
    return [images for images in dict.fromkeys(found) if images != guess]


def all_alternatives(
    guess: ImagePreprocessing, guessed: Collection[str], samples: Sequence[Sample]
) -> list[ImagePreprocessing]:
    """Return every common normalisation and channel order other than `guess`, the commonest first.

    Only the options that `guessed` names are varied. One alternative has the mean and deviation of the `samples`.
    """
    statistics = [*_statistics(guess, samples), _in_rgb_order(guess)]
    found = [_with(guess, guessed, one, color) for color in _colours(guess, guessed) for one in statistics]
    return [images for images in dict.fromkeys(found) if images != guess]


def flags_for(images: ImagePreprocessing) -> str:
    """Return the flags of `export` that state this normalisation and channel order."""
    mean, std = (",".join(f"{value:.8g}" for value in values) for values in (images.mean, images.std))
    order = "" if images.color == "L" else f" --channel-order {images.color}"
    return f"--mean {mean} --std {std}{order}"


def prepared_as(wanted: ImagePreprocessing, given: ImagePreprocessing, tensor: Array) -> Array:
    """Convert an image tensor from the normalisation and channel order of `given` to those of `wanted`.

    If the graph applies `given` itself, return the pixels that it will turn into the `wanted` values.
    """
    if wanted == given:
        return tensor.astype(np.float32, copy=False)
    axis = -1 if given.layout == "NHWC" else -3
    values: Array = np.moveaxis(tensor, axis, -1).astype(np.float32)
    pixels = values / 255 if given.embedded else values * given.std + given.mean
    pixels = pixels if wanted.color == given.color else pixels[..., ::-1]
    values = (pixels - wanted.mean) / wanted.std
    if given.embedded:
        # The graph will apply the given normalisation, so that is undone here.
        values = (values * given.std + given.mean) * 255
    return np.ascontiguousarray(np.moveaxis(values, -1, axis), np.float32)


def restated_image(outputs: Tensors, manifest: Manifest, used: ImagePreprocessing) -> Tensors:
    """Convert an output image from the value range and channel order of the preprocessing `used` to the manifest's.

    The outputs of a model that makes no images are returned as they are.
    """
    given = manifest.modality.image_steps
    if not isinstance(Task.of(manifest), MakesImages) or manifest.output_range == DEPTH or used == given:
        return outputs
    assert given is not None
    name, image = next(iter(outputs.items()))
    planes = image[:, None] if image.ndim == 3 else image
    axis = 1 if planes.shape[1] in (1, 3) else 3
    planes = np.moveaxis(planes, axis, 1)
    output_range = manifest.output_range or LIKE_INPUT
    black, span = black_and_span(output_range, used, planes.shape[1])
    levels = (planes - black) / span
    levels = levels if used.color == given.color else levels[:, ::-1]
    black, span = black_and_span(output_range, given, planes.shape[1])
    return outputs | {name: np.moveaxis(levels * span + black, 1, axis).reshape(image.shape)}


def _statistics(guess: ImagePreprocessing, samples: Sequence[Sample]) -> list[Statistics]:
    """Return the (mean, std) pairs to try: the well-known ones, such as ImageNet's, and then the samples' own."""
    planes = [input_planes(sample.inputs, guess) for sample in samples]
    pixels = np.concatenate([image.reshape(guess.channels, -1) for image in planes if image is not None], 1)
    pixels = pixels[::-1] if guess.color == "BGR" else pixels
    mean = tuple(pixels.mean(1, np.float64).round(3).tolist())
    std = tuple(np.maximum(pixels.std(1, np.float64), _LEAST_STD).round(3).tolist())
    return [*(_FOR_GREY if guess.channels == 1 else _FOR_COLOUR), (mean, std)]


def _colours(guess: ImagePreprocessing, guessed: Collection[str]) -> tuple[str, ...]:
    return ("RGB", "BGR") if guess.channels == 3 and "channel_order" in guessed else (guess.color,)


def _in_rgb_order(images: ImagePreprocessing) -> Statistics:
    return (images.mean[::-1], images.std[::-1]) if images.color == "BGR" else (images.mean, images.std)


def _with(
    guess: ImagePreprocessing, guessed: Collection[str], statistics: Statistics, color: str
) -> ImagePreprocessing:
    """Return `guess` with the channel order `color`, and the mean and std of `statistics` if `guessed` names them."""
    mean, std = (values[::-1] if color == "BGR" else values for values in statistics)
    return dataclasses.replace(
        guess, mean=mean if "mean" in guessed else guess.mean, std=std if "std" in guessed else guess.std, color=color
    )
