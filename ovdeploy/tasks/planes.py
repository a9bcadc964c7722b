"""Arrays of shape [channels, height, width]: resizing them, and which part of the original image they cover."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ovdeploy.modalities.base import Modality, image_steps_of
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array, Tensors

# Left, top, right and bottom.
Box = tuple[float, float, float, float]


def resized(planes: Array, size: tuple[int, ...], interpolation: str = "bilinear", box: Box | None = None) -> Array:
    """Resize planes to a height and width. `box` is the part of them to take, in shares of the whole."""
    if _stays(planes.shape[1:], size, box):
        return planes
    return np.stack([resized_plane(plane, size, interpolation, box) for plane in planes])


def resized_plane(
    plane: Array, size: tuple[int, ...], interpolation: str = "bilinear", box: Box | None = None
) -> Array:
    """Resize one plane as `resized` does. The result may be read-only."""
    if _stays(plane.shape, size, box):
        return plane
    height, width = plane.shape
    part = None if box is None else (box[0] * width, box[1] * height, box[2] * width, box[3] * height)
    image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling[interpolation.upper()], part))


def _stays(own: tuple[int, ...], size: tuple[int, ...], box: Box | None) -> bool:
    return own == size and box in (None, (0, 0, 1, 1))


def input_planes(inputs: Tensors, modality: Modality | None) -> Array | None:
    """Return the image that a model saw, on a 0–1 scale and in its own channel order; None if it takes no image."""
    images = image_steps_of(modality)
    if images is None:
        return None
    (tensor,) = inputs.values()
    image = tensor[0] if tensor.ndim == 4 else tensor
    planes = (image.transpose(2, 0, 1) if images.layout == "NHWC" else image).astype(np.float32)
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (images.mean, images.std))
    return planes / 255 if images.embedded else planes * std + mean


def shared_part(geometry: Geometry) -> tuple[Box, Box]:
    """Return the region that the original image and the model's input have in common, as two boxes of 0–1 fractions.

    The first locates it in the original, of which a crop leaves some out. The second locates it in the input, of which
    some may be padding.
    """
    start = np.array([geometry.left, geometry.top])
    whole = geometry.resized[::-1]
    size = geometry.size[::-1]
    corners = np.stack([np.maximum(start, 0), np.minimum(start + size, whole)])
    of_original, of_input = (tuple(part.ravel().tolist()) for part in (corners / whole, (corners - start) / size))
    return of_original, of_input


def region(box: Box, size: tuple[int, ...]) -> tuple[slice, slice]:
    """Return the rows and columns, at least one each, that `box` in 0–1 fractions covers in an image of this size."""

    def span(start: float, end: float, length: int) -> slice:
        first = min(round(start * length), length - 1)
        return slice(first, max(round(end * length), first + 1))

    return span(box[1], box[3], size[0]), span(box[0], box[2], size[1])


def size_of(spans: tuple[slice, slice]) -> tuple[int, int]:
    """Return the height and width of a `region`."""
    return spans[0].stop - spans[0].start, spans[1].stop - spans[1].start
