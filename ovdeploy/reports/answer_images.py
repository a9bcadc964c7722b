"""Gets two models' answers on one image, at the size at which the report shows them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry, image_to_show, load_image
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import MakesImages
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.model_facts import ModelFacts
from ovdeploy.tasks.planes import input_planes, region
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Sample

# The longer side of a picture with boxes or masks, in pixels.
_SIDE = 448
# The side of the part that is shown of an output image.
_DETAIL = 208


@dataclasses.dataclass(frozen=True, eq=False)
class AnswerImages:
    """A small picture of one input image, with the float model's and the compressed model's predictions for it."""

    image: Array
    before: Prediction
    after: Prediction


def input_image(sample: Sample, manifest: Manifest) -> Image.Image | None:
    """Return a sample as a picture, or None if its input is no image."""
    seen = _as_seen(sample, manifest)
    return None if seen is None else _original(sample, seen, _geometry(sample, seen))


def answer_images(sample: Sample, models: Sequence[Callable[[Any], Tensors]], task: Task) -> AnswerImages | None:
    """Run both `models`, the float one first, on a sample, and return its picture with their predictions.

    Return None if the input is no image.
    """
    signature = task.manifest.signature
    seen = _as_seen(sample, task.manifest)
    if seen is None:
        return None
    feed = stack([sample], signature.fixed_batch)
    count = signature.fixed_batch or 1
    outputs = [unstack(model(feed), signature, count)[0] for model in models]
    if isinstance(task, MakesImages):
        return _detail(seen, *(task.decode(side, None) for side in outputs))
    geometry = _geometry(sample, seen)
    image = _original(sample, seen, geometry)
    scale = _SIDE / max(geometry.original)
    height, width = (max(round(side * scale), 1) for side in geometry.original)
    # Decoded as if the original had this size, so that boxes and masks fit the picture.
    before, after = (task.decode(side, dataclasses.replace(geometry, original=(height, width))) for side in outputs)
    return AnswerImages(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)), before, after)


def _as_seen(sample: Sample, manifest: ModelFacts) -> Image.Image | None:
    """Return the picture that the model's input tensor holds, or None if it is no image."""
    planes = input_planes(sample.inputs, manifest.preprocessing)
    if planes is None:
        return None
    if getattr(manifest.preprocessing, "color", None) == "BGR":
        planes = planes[::-1]
    return load_image(np.rint(planes.transpose(1, 2, 0).clip(0, 1) * 255).astype(np.uint8))


def _geometry(sample: Sample, seen: Image.Image) -> Geometry:
    size = seen.height, seen.width
    return sample.context if isinstance(sample.context, Geometry) else Geometry(size, size, 0, 0, size)


def _original(sample: Sample, seen: Image.Image, geometry: Geometry) -> Image.Image:
    """Return the image in the sample's file, or for a sample without a file, what the model saw of it."""
    with contextlib.suppress(InputError):
        if os.path.isfile(sample.name):  # noqa: PTH113
            return image_to_show(sample.name)
    canvas = Image.new(seen.mode, geometry.resized[::-1])
    canvas.paste(seen, (geometry.left, geometry.top))
    return canvas


def _detail(seen: Image.Image, before: Prediction, after: Prediction) -> AnswerImages | None:
    """Return a full-resolution crop of the input and of both models' output images, where those differ most.

    A thumbnail would average the difference away. Return None unless both predictions are images of one shape.
    """
    if before.values is None or after.values is None or before.values.shape != after.values.shape:
        return None
    size = before.values.shape[:2]
    errors = np.square(np.nan_to_num(before.values.astype(np.float32) - after.values)).reshape(*size, -1).sum(2)
    window = np.minimum(size, _DETAIL)
    top, left = _worst_corner(errors, *window)
    rows, columns = slice(top, top + window[0]), slice(left, left + window[1])
    part = region((left / size[1], top / size[0], columns.stop / size[1], rows.stop / size[0]), seen.size[::-1])
    return AnswerImages(
        np.asarray(seen)[part].copy(),
        dataclasses.replace(before, values=before.values[rows, columns].copy()),
        dataclasses.replace(after, values=after.values[rows, columns].copy()),
    )


def _worst_corner(errors: Array, height: int, width: int) -> tuple[int, int]:
    """Return the top and left of the window of this size in which the errors add up to the most."""
    sums = np.pad(errors.cumsum(0, np.float64).cumsum(1), ((1, 0), (1, 0)))
    windows = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
    top, left = np.unravel_index(windows.argmax(), windows.shape)
    return int(top), int(left)
