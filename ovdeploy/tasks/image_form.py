"""How a model writes its output image, and how a target image is brought to the same form."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Modality, image_steps_of, is_raw
from ovdeploy.modalities.image import Geometry, ImagePreprocessing, load_image
from ovdeploy.signature import Array, Tensors, format_shape
from ovdeploy.tasks.depth import read_depth
from ovdeploy.tasks.model_facts import ModelFacts
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.planes import region, resized, shared_part, size_of

# The words that a manifest's `output_range` may be, in place of the values of black and white.
LIKE_INPUT = "input"
DEPTH = "depth"


@dataclass(frozen=True)
class ImageForm:
    """The layout, channel order and range of a model's output image. "Planes" are [channels, height, width]."""

    manifest: ModelFacts

    @property
    def is_depth(self) -> bool:
        """Whether the output is a depth map, and not a picture."""
        return self.manifest.output_range == DEPTH

    @property
    def _steps(self) -> ImagePreprocessing | None:
        """The steps that prepare the model's input, if that is an image."""
        return image_steps_of(self.manifest.preprocessing)

    def planes(self, outputs: Tensors) -> Array:
        """Return the first sample's output as planes, in the model's own units."""
        output = first_output(outputs)[0].astype(np.float32, copy=False)
        if output.ndim == 2:
            return np.asarray(output[None])
        return np.asarray(output.transpose(2, 0, 1) if self.has_channels_last else output)

    def pixels(self, planes: Array) -> Array:
        """Turn planes on a 0–1 scale into uint8 pixels: [height, width, 3] in RGB order, or [height, width]."""
        # Unlike a clip, fmax also makes zero of NaN.
        levels = np.rint(np.minimum(np.fmax(planes, 0), 1) * 255).astype(np.uint8)
        return np.ascontiguousarray(levels[0] if len(levels) == 1 else np.dstack(tuple(self.in_model_order(levels))))

    @property
    def has_channels_last(self) -> bool:
        """Whether the output is [batch, height, width, channels]."""
        shape = self.manifest.signature.outputs[0].shape
        return len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The output's channels, height and width, with None for any that is not fixed."""
        shape = self.manifest.signature.outputs[0].shape[1:]
        if len(shape) == 2:
            return (1, *shape)
        return (shape[2], *shape[:2]) if self.has_channels_last else shape

    def in_model_order(self, planes: Array) -> Array:
        """Reorder planes from RGB to the model's channel order, or back."""
        return planes[::-1] if self._steps and self._steps.color == "BGR" else planes

    def black_and_span(self, channels: int) -> tuple[Array, Array]:
        """Return the value that means black in a model's output image, and the distance from that to white.

        `output_range` is (black, white), or a string for the range of the model's normalised input, which `modality`
        gives. Both arrays broadcast over [channels, height, width].
        """
        given = self.manifest.output_range
        return black_and_span((0, 1) if given == DEPTH else given or LIKE_INPUT, self.manifest.preprocessing, channels)

    def scaled(self, planes: Array) -> Array:
        """Bring planes from the model's own units to a 0–1 scale. Depths stay as they are."""
        black, span = self.black_and_span(len(planes))
        return np.asarray((planes - black) / span)

    def target(self, label: Any, geometry: Geometry | None) -> Array:
        """Read a target image or depth map, and return it in the layout and the units of the model's output.

        With `geometry`, it is also cropped and resized as the input image was.
        """
        planes = self._target_planes(label)
        if geometry is not None:
            planes = self._placed(planes, geometry)
        return planes.transpose(1, 2, 0) if self.has_channels_last else planes

    def _target_planes(self, label: Any) -> Array:
        """Read a target image or depth map as planes in the model's own units and channel order."""
        if self.is_depth:
            return read_depth(label)
        if not is_raw(label) and label.dtype not in (np.uint8, np.uint16):
            return self.as_planes(label).astype(np.float32)
        pixel_range = self._steps.pixel_range if self._steps else None
        if is_raw(label):
            image = load_image(label, pixel_range)
            wanted = {1: "L", 3: "RGB", None: image.mode}[self.shape[0]]
            label = np.asarray(image if image.mode == wanted else image.convert(wanted))
        if label.dtype == np.uint16:
            from ovdeploy.modalities.deep_images import DeepImage

            DeepImage.of_pixels(self.as_planes(label).transpose(1, 2, 0)).check_range(pixel_range, "A target")
        planes = self.in_model_order(self.as_planes(label)).astype(np.float32) / np.iinfo(label.dtype).max
        if label.dtype == np.uint16 and pixel_range:
            low, high = pixel_range
            planes = ((planes * np.iinfo(label.dtype).max - low) / (high - low)).clip(0, 1)
        black, span = self.black_and_span(len(planes))
        return np.asarray(planes * span + black)

    def as_planes(self, image: Array) -> Array:
        """Return an image as planes, whether its channels come first, come last or are missing."""
        is_last = image.ndim == 3 and image.shape[2] in (1, 3) and (self.has_channels_last or len(image) not in (1, 3))
        if image.ndim == 2:
            return image[None]
        return image.transpose(2, 0, 1) if is_last else image

    def _placed(self, planes: Array, geometry: Geometry) -> Array:
        """Crop and resize a target as its input was. Pixels that only pad the input get NaN."""
        if geometry.original == geometry.resized == geometry.size:
            return planes
        factors = (1, 1) if self.is_depth else np.divide(planes.shape[1:], geometry.original)
        sizes = zip(self.shape[1:], geometry.size, factors, strict=True)
        size = tuple(fixed or round(side * factor) for fixed, side, factor in sizes)
        of_original, of_input = shared_part(geometry)
        inside = region(of_input, size)
        interpolation = self._steps.interpolation if self._steps else "bilinear"
        if self.is_depth:
            interpolation = "nearest"
        placed = np.full((len(planes), *size), np.nan, np.float32)
        placed[:, *inside] = resized(planes, size_of(inside), interpolation, of_original)
        return placed


def black_and_span(
    output_range: Sequence[float] | str, modality: Modality | None, channels: int
) -> tuple[Array, Array]:
    """Return the value that means black in a model's output image, and the distance from that to white.

    `output_range` is (black, white), or a string for the range of the model's normalised input, which `modality` gives.
    Both arrays broadcast over [channels, height, width].
    """
    black = np.zeros(1)
    span = np.ones(1)
    if not isinstance(output_range, str):
        black = black + output_range[0]
        span = span * (output_range[1] - output_range[0])
    elif images := image_steps_of(modality):
        black = -np.divide(images.mean, images.std)
        span = 1 / np.array(images.std)
    black, span = (a if len(a) == channels else a.mean(keepdims=True) for a in (black, span))
    return black.astype(np.float32)[:, None, None], span.astype(np.float32)[:, None, None]


def read_target_array(path: str | os.PathLike[str]) -> Array:
    """Read one target image from a .npy file."""
    try:
        array: Array = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as a NumPy array. Save it again, or remove it.") from error
    if array.ndim not in (2, 3) or array.dtype.kind not in "iuf":
        raise InputError(f"{path} is {format_shape(array.shape)} {array.dtype}; a target must be one image.")
    return array
