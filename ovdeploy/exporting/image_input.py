"""Works out a model's image preprocessing from its metadata, the user's options and its input shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import GUESSABLE
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.options import ImageOptions
from ovdeploy.modalities.base import Modality, image_steps_of
from ovdeploy.modalities.image import INTERPOLATIONS, ImagePreprocessing
from ovdeploy.signature import TensorSpec, format_shape

_OPTIONS = tuple(ImageOptions.__annotations__)


def wanted_size(options: ImageOptions) -> tuple[int, int] | None:
    """Return the image's height and width that the `crop` or `resize` option implies, or None if neither is given."""
    size = options.get("crop") or options.get("resize")
    return None if size is None else _pair(size, "--crop or --resize")


def require_preprocessing(metadata: ModelMetadata, options: Mapping[str, Any]) -> None:
    """Raise InputError if the model came with a preprocessing that ovdeploy cannot reproduce.

    There is no error if the user's `options` replace the steps in question, as --resize or --mean may.
    """
    unfollowed = metadata.unfollowed
    if unfollowed is None:
        return
    if not unfollowed.options:
        raise InputError(unfollowed.reason)
    if all(options.get(name) is not None for name in unfollowed.options):
        return
    size = metadata.preprocessing.size if metadata.preprocessing else None
    examples = {"resize": f"{size[0]}x{size[1]}" if size else "HEIGHTxWIDTH", "mean": "R,G,B", "std": "R,G,B"}
    flags = " ".join(f"--{name} {examples[name]}" for name in unfollowed.options)
    raise InputError(
        f"{unfollowed.reason} To use a preprocessing of your own, pass {flags}, and check the accuracy with "
        "'ovdeploy evaluate'."
    )


def guessed_options(modality: Modality | None, metadata: ModelMetadata, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the preprocessing options that were guessed, since neither user nor model gave them."""
    images = image_steps_of(modality)
    if images is None:
        return ()
    known = image_steps_of(metadata.preprocessing)
    is_own = known is not None and known.channels == images.channels and not metadata.guessed
    return tuple(name for name in (metadata.guessed_options if is_own else GUESSABLE) if options.get(name) is None)


def settle_preprocessing(
    inputs: Sequence[TensorSpec], known: Modality | None, options: ImageOptions, *, guessed: bool
) -> Modality | None:
    """Return the model's preprocessing: the `known` one, changed by the user's image options and fitted to the inputs.

    `known` came with the model, or is None. `guessed` says that it is only the architecture's usual one, which the user
    is then told. If the input is no image, return `known`, or None if that is for images. Raise InputError if the
    options do not suit the inputs.
    """
    given: dict[str, Any] = {k: v for k, v in options.items() if k in _OPTIONS and v is not None and v is not False}
    layout = image_layout(inputs)
    known_images = image_steps_of(known)
    if layout is None or (known and not known_images):
        if given:
            flag = "--" + next(iter(given)).replace("_", "-")
            raise InputError(
                f"{flag} is for a model with one image input of 1 or 3 channels; this one takes "
                f"{', '.join(map(str, inputs))}."
            )
        return None if known_images else known
    sizes = dict(zip(layout[-len(inputs[0].shape) :], inputs[0].shape, strict=True))
    color = "L" if sizes["C"] == 1 else choose("channel order", given.get("channel_order", "RGB"), ("RGB", "BGR"))
    base = known_images if known_images and known_images.channels == sizes["C"] else ImagePreprocessing(color=color)
    resize, crop = _geometry(base, given, (sizes["H"], sizes["W"]))
    letterbox = known_images.letterbox if known_images and "crop" not in given else None
    if options.get("letterbox") is not None:
        letterbox = (letterbox or "corner") if options["letterbox"] else None
    if "crop" not in given and (letterbox or (known_images and known_images.letterbox)):
        size = crop or resize or (known_images.size if known_images else None)
        resize = None if size is None else _pair(size, "--resize")
        crop = None
    spec = dataclasses.replace(
        base,
        resize=resize,
        crop=crop,
        letterbox=letterbox,
        longest_side=_longest_side(base, resize),
        interpolation=choose("interpolation", given.get("interpolation", base.interpolation), INTERPOLATIONS),
        color=color if "channel_order" in given else base.color,
        mean=_numbers(given.get("mean", base.mean)),
        std=_numbers(given.get("std", base.std)),
        layout=layout,
        fast_decode=bool(given.get("fast_decode", base.fast_decode)),
        pixel_range=_pixel_range(given["pixel_range"]) if "pixel_range" in given else base.pixel_range,
    )
    if None not in (sizes["H"], sizes["W"]) and spec.size != (sizes["H"], sizes["W"]):
        raise InputError(
            f"The preprocessing ({spec}) does not give the model's input shape, {format_shape(inputs[0].shape)}. "
            "Change --resize, --crop or --input-shape."
        )
    if "resize" in given and spec.crop and np.any(np.less(spec.resize or 0, spec.crop)):
        raise InputError(f"--resize is smaller than the crop, so part of each image would be black ({spec}).")
    largest = max(spec.mean), max(spec.std)
    if min(largest) > 1 or (max(largest) > 2 and spec.pixel_range is None):
        raise InputError(f"--mean and --std are on a 0–1 scale, and these look like 0–255 ({spec}). Divide by 255.")
    if base is not known and not {"mean", "std"} & given.keys():
        journal.assume(f"images are read as: {spec} (set --mean and --std if the model was trained with them)")
    elif base is known and guessed and not {"mean", "std", "resize"} <= given.keys():
        journal.assume(f"the architecture's usual preprocessing: {spec}")
    return spec


def image_layout(inputs: Sequence[TensorSpec]) -> str | None:
    """Return "NCHW" or "NHWC" if the inputs are one image, and otherwise None."""
    shape = inputs[0].shape
    if len(inputs) != 1 or inputs[0].dtype != "float32":
        return None
    # A detector takes a list of images, each without a batch axis.
    if len(shape) == 3 and inputs[0].batch_axis is None and shape[0] == 3:
        return "NCHW"
    if len(shape) != 4:
        return None
    if shape[1] in (1, 3):
        return "NCHW"
    return "NHWC" if shape[3] in (1, 3) else None


def _geometry(
    base: ImagePreprocessing, given: dict[str, Any], size: tuple[int | None, int | None]
) -> tuple[int | tuple[int, int] | None, tuple[int, int] | None]:
    fixed = (size[0], size[1]) if size[0] and size[1] else None
    crop = _pair(given["crop"], "--crop") if "crop" in given else None
    if "resize" in given:
        pair = _pair(given["resize"], "--resize")
        if np.size(given["resize"]) == 2:
            return pair, crop
        if crop is None and fixed and base.crop is None and isinstance(base.resize, tuple) and pair == fixed:
            return pair, None
        return pair[0], crop or fixed
    if crop:
        keeps_margin = base.crop == crop
        return (base.resize if keeps_margin else max(crop)), crop
    if fixed and base.size != fixed:
        return fixed, None
    return base.resize, base.crop


def _longest_side(base: ImagePreprocessing, resize: int | tuple[int, int] | None) -> int | None:
    if base.longest_side and isinstance(resize, int) and isinstance(base.resize, int):
        return round(base.longest_side * resize / base.resize)
    return None


def _pair(size: int | Sequence[int], flag: str) -> tuple[int, int]:
    sizes = np.atleast_1d(size)
    if sizes.dtype.kind != "i" or sizes.shape not in ((1,), (2,)) or not 0 < sizes.min() <= sizes.max() <= 10_000:
        raise InputError(f"{flag} takes a size, or a height and a width, from 1 to 10,000 pixels; got {size}.")
    return int(sizes[0]), int(sizes[-1])


def _pixel_range(given: float | Sequence[float]) -> tuple[float, float]:
    ends = np.atleast_1d(given)
    if ends.dtype.kind in "iuf" and ends.shape in ((1,), (2,)) and np.isfinite(ends).all():
        black = float(ends[0]) if len(ends) == 2 else 0.0
        white = float(ends[-1])
        # One small number is more likely a count of bits.
        if black < white and (len(ends) == 2 or white > 32):
            return black, white
    raise InputError(f"--pixel-range takes the values of black and white, such as 0,4095 for 12 bits; got {given}.")


def _numbers(values: float | Sequence[float]) -> tuple[float, ...]:
    try:
        return tuple(map(float, np.atleast_1d(values)))
    except ValueError as error:
        raise InputError(f"mean and std must be numbers; got {values!r}.") from error
