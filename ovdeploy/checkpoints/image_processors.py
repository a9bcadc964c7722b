"""Turns a transformers image processor into a bundle's preprocessing, and checks that both give the same tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.checkpoints.metadata import ModelMetadata, Unfollowed
from ovdeploy.modalities.image import ImagePreprocessing, preprocess_image
from ovdeploy.signature import Array

Prepare = Callable[[Image.Image], Array]
# Widths and heights: landscape, portrait, smaller than most inputs, and long enough to meet a limit on the longer side.
_PROBE_SIZES = ((411, 300), (300, 411), (97, 75), (640, 211))
# transformers resizes with torchvision or Pillow, which round a pixel differently by a level or two.
_LEVELS_APART = 2.5
_PROBE_COLOUR = (255, 0, 0)


def with_image_processor(metadata: ModelMetadata, processor: Any, channels: int) -> ModelMetadata:
    """Return the metadata with image preprocessing that does what a transformers image `processor` does.

    The two are compared on test pictures. If they cannot be made to agree, the metadata's `unfollowed` says why.
    """
    name = type(processor).__name__.removesuffix("Pil")
    # Swin2SR's processor pads to a whole number of windows, as its model does too. Only the model takes that off again.
    options = {"do_pad": False} if name.startswith("Swin2SR") else {}

    def prepare(image: Image.Image) -> Array:
        given = image.convert("L") if channels == 1 else image
        return np.asarray(processor(given, return_tensors="pt", **options)["pixel_values"][0])

    stated = _stated(processor.to_dict(), name, channels)
    measured = _with_measured_normalisation(stated, prepare)
    if measured is None:
        reason = f"{name} does more to the pixels than subtract a mean and divide, which a bundle cannot follow."
        return dataclasses.replace(metadata, unfollowed=Unfollowed(reason, ("resize", "mean", "std")))
    for spec in (stated, measured):
        if all(_agrees(spec, prepare, size) for size in _PROBE_SIZES):
            return dataclasses.replace(metadata, preprocessing=spec)
    reason = f"{name} resizes or pads images in a way that a bundle cannot follow."
    return dataclasses.replace(metadata, preprocessing=measured, unfollowed=Unfollowed(reason, ("resize",)))


def _stated(config: Mapping[str, Any], name: str, channels: int) -> ImagePreprocessing:
    """Return the preprocessing that an image processor's settings describe."""
    size = config.get("size") or {}
    crop_size = config.get("crop_size") or {}
    crop = (crop_size["height"], crop_size["width"]) if config.get("do_center_crop") and "height" in crop_size else None
    resize = size.get("shortest_edge") or ((size["height"], size["width"]) if "height" in size else None)
    if isinstance(resize, int) and name.startswith("Levit"):
        resize = int(256 / 224 * resize)
    elif isinstance(resize, int) and config.get("crop_pct"):
        # ConvNeXt's rule, which ResNet shares: crop below 384 pixels, and squash from there on.
        if resize < 384 or name.startswith("PoolFormer"):
            crop = crop or (resize, resize)
            resize = int(resize / config["crop_pct"])
        else:
            resize = (resize, resize)
            crop = None
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    return ImagePreprocessing(
        resize=resize if config.get("do_resize", True) else None,
        longest_side=size.get("longest_edge"),
        crop=crop,
        interpolation=Image.Resampling(config.get("resample", 2)).name.lower(),
        color=_color(channels, is_flipped=bool(config.get("do_flip_channel_order"))),
        mean=tuple(np.atleast_1d(mean).astype(float).tolist()),
        std=tuple(np.atleast_1d(std).astype(float).tolist()),
        rounding="transformers",
    )


def _with_measured_normalisation(spec: ImagePreprocessing, prepare: Prepare) -> ImagePreprocessing | None:
    """Return `spec` with the mean, deviation and channel order that the image processor `prepare` really applies.

    They are measured by calling `prepare` on pictures of one colour. That covers every setting which only scales or
    shifts, such as `rescale_factor` and EfficientNet's `include_top`. Return None if no such values fit.
    """

    def centre_of(colour: tuple[int, int, int]) -> Array:
        planes = prepare(Image.new("RGB", _PROBE_SIZES[0], colour)).astype(np.float64)
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2] if planes.ndim == 3 else np.zeros(0)

    black = centre_of((0, 0, 0))
    white = centre_of((255, 255, 255))
    grey = centre_of((51, 51, 51))
    span = white - black
    if len(span) != spec.channels or not (span > 0).all() or not np.allclose((grey - black) / span, 0.2, atol=0.005):
        return None
    is_flipped = spec.channels == 3 and ((centre_of(_PROBE_COLOUR) - black) / span).argmax() == 2
    return dataclasses.replace(
        spec,
        color=_color(spec.channels, is_flipped=bool(is_flipped)),
        # Adding zero turns -0.0 into 0.0.
        mean=tuple(float(f"{value:.6g}") + 0 for value in -black / span),
        std=tuple(float(f"{value:.6g}") for value in 1 / span),
    )


def _color(channels: int, *, is_flipped: bool) -> str:
    if channels == 1:
        return "L"
    return "BGR" if is_flipped else "RGB"


def _agrees(spec: ImagePreprocessing, prepare: Prepare, size: tuple[int, int]) -> bool:
    """Return whether `spec` and the processor's `prepare` give the same tensor for a random picture of this size."""
    coarse = np.random.default_rng(0).integers(0, 256, (size[1] // 10, size[0] // 10, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)
    ours = preprocess_image(image, spec)[0]
    theirs = prepare(image)
    return bool(ours.shape == theirs.shape and np.abs(ours - theirs).max() <= _LEVELS_APART / 255 / min(spec.std))
