"""Two models' answers on one image, at the size at which the report shows them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.data.dataset import stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.modalities.image import Geometry, image_to_show, load_image
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import AnswerImages
from ovdeploy.tasks.planes import input_planes, region
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Sample

_SIDE, _DETAIL = 448, 208


def answer_images(sample: Sample, models: Sequence[Callable[[Any], Tensors]], task: Task) -> AnswerImages | None:
    """`models` are the float one and the result. None where the input is no image."""
    signature, images = task.manifest.signature, task.manifest.preprocessing
    if (planes := input_planes(sample.inputs, images)) is None:
        return None
    planes = planes[::-1] if getattr(images, "color", None) == "BGR" else planes
    seen = load_image(np.rint(planes.transpose(1, 2, 0).clip(0, 1) * 255).astype(np.uint8))
    feed, count = stack([sample], signature.fixed_batch), signature.fixed_batch or 1
    outputs = [unstack(model(feed), signature, count)[0] for model in models]
    if task.gives_images:
        return _detail(seen, *(task.decode(side, None) for side in outputs))
    size = seen.height, seen.width
    geometry: Geometry = sample.context or Geometry(size, size, 0, 0, size)
    image = _original(sample, seen, geometry)
    scale = _SIDE / max(geometry.original)
    height, width = (max(round(side * scale), 1) for side in geometry.original)
    # Decoded as if the original had this size, so that boxes and masks fit the picture.
    before, after = (task.decode(side, dataclasses.replace(geometry, original=(height, width))) for side in outputs)
    return AnswerImages(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)), before, after)


def _original(sample: Sample, seen: Image.Image, geometry: Geometry) -> Image.Image:
    """The sample's file; for one from an array or a loader, what the model saw of it."""
    with contextlib.suppress(InputError):
        if os.path.isfile(sample.name):  # noqa: PTH113
            return image_to_show(sample.name)
    canvas = Image.new(seen.mode, geometry.resized[::-1])
    canvas.paste(seen, (geometry.left, geometry.top))
    return canvas


def _detail(seen: Image.Image, before: Prediction, after: Prediction) -> AnswerImages | None:
    """The part where two output images differ most, at its own size: a thumbnail would average the difference away."""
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
    sums = np.pad(errors.cumsum(0, np.float64).cumsum(1), ((1, 0), (1, 0)))
    windows = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
    top, left = np.unravel_index(windows.argmax(), windows.shape)
    return int(top), int(left)
