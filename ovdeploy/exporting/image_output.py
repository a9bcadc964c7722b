"""Finds out whether a model's output is an image, and in which range, by running it on a test picture.

Shapes alone cannot tell three colours from three classes.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.pixels import from_pixels
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.examples import sized
from ovdeploy.signature import Array
from ovdeploy.tasks.image_form import DEPTH, LIKE_INPUT, ImageForm, black_and_span
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.planes import resized

Range = tuple[float, float] | str
_RANGES: tuple[Range, ...] = (LIKE_INPUT, (0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
# Models overshoot black and white by up to this share of the range.
_OVERSHOOT = 0.2


@dataclass(frozen=True)
class Response:
    """A test picture, and the first output that an image model gave for it, from which to guess whether it makes
    images.

    Both are [channels, height, width], and the picture runs from 0 to 1. `images` is the model's preprocessing.
    """

    picture: Array
    output: Array
    images: ImagePreprocessing

    @classmethod
    def of(cls, run: Run, manifest: Manifest) -> Response | None:
        """Run a model on a test picture, and return that picture with the model's first output.

        Return None if the model takes no images or fails, or unless the output has 1 or 3 channels of finite values.
        """
        images = manifest.modality.image_steps
        spec = manifest.signature.inputs[0]
        if images is None or len(spec.shape) != 4:
            return None
        shape = spec.example_shape or sized(spec.shape)
        size = shape[1:3] if images.layout == "NHWC" else shape[2:]
        pixels = np.stack([_blotches(size, seed) for seed in range(images.channels)], -1)
        outputs = attempt(run, {spec.name: from_pixels(np.repeat(pixels[None], shape[0], 0), images)})
        if outputs is None:
            return None
        output = ImageForm(manifest).planes(outputs)
        if len(output) not in (1, 3) or not output.size or not np.isfinite(output).all():
            return None
        return cls(pixels.transpose(2, 0, 1) / np.float32(255), output, images)

    @property
    def is_image(self) -> bool:
        """Return whether the output looks like an image or a depth map, and not like class scores."""
        down, across = np.divide(self.output.shape[1:], self.picture.shape[1:])
        if not math.isclose(down, across, rel_tol=0.1):
            return False
        if self.is_depth:
            return bool(down >= 0.25)
        if len(self.output) == 3 and np.allclose(self.output.sum(0), 1, atol=1e-3):
            return False
        if down > 1.4:
            return True
        # Class scores go far beyond any range of pixels.
        if down < 0.7 or not any(map(self._stays_in, (self.likely_range, (-1.0, 1.0)))):
            return False
        return len(self.output) == 3 or (len(self.picture) == 1 and self._follows_the_picture())

    @property
    def is_depth(self) -> bool:
        """Return whether the output looks like a depth map: one channel, never negative, beyond 1, and unlike the
        input.
        """
        is_unbounded = self.output.min() >= 0 and self.output.max() > 1.5
        return bool(len(self.output) == 1 and is_unbounded and not self._follows_the_picture())

    @property
    def likely_range(self) -> Range:
        """Return the output's likely values for black and white, such as (0.0, 255.0).

        The result is DEPTH for a depth map, and LIKE_INPUT if the output is on the input's scale or fits no other.
        """
        if self.is_depth:
            return DEPTH
        for candidate in _RANGES:
            dark, bright = self._extremes(candidate)
            if self._stays_in(candidate) and dark < 0.25 and bright > 0.7:
                return candidate
        is_in_levels = self._stays_in(_RANGES[-1]) and self._extremes(LIKE_INPUT)[1] > 10 and self.output.mean() > 30
        return _RANGES[-1] if is_in_levels else LIKE_INPUT

    @property
    def has_unknown_range(self) -> bool:
        """Return whether the output plainly shows the test picture, but in none of the usual ranges of pixels."""
        return self._follows_the_picture() and not self._stays_in(self.likely_range)

    def _extremes(self, candidate: Range) -> Array:
        black, span = black_and_span(candidate, self.images, len(self.output))
        return np.quantile((self.output - black) / span, (0.02, 0.98))

    def _stays_in(self, candidate: Range) -> bool:
        dark, bright = self._extremes(candidate)
        # A twentieth of 255 is more than most logits reach.
        return bool(dark >= (-0.05 if candidate == _RANGES[-1] else -_OVERSHOOT) and bright <= 1 + _OVERSHOOT)

    def _follows_the_picture(self) -> bool:
        """Return whether the output correlates closely with the test picture's brightness in its mid-tones.

        That holds for a denoised or enlarged copy of the picture, and not for a segmentation mask.
        """
        size = self.picture.shape[1:]
        given = self.picture.mean(0).ravel()
        made = resized(self.output, size).mean(0).ravel()
        is_grey = (given > 0.1) & (given < 0.9)
        if is_grey.sum() < 8 or not (made[is_grey].std() > 0 and given[is_grey].std() > 0):
            return False
        return bool(np.corrcoef(given[is_grey], made[is_grey])[0, 1] > 0.93)


def _blotches(size: tuple[int, ...], seed: int) -> Array:
    """Return a smooth random grey picture that reaches both black and white, and that a denoiser leaves alone."""
    coarse = np.random.default_rng(seed).permutation(np.linspace(-100, 355, 16)).reshape(4, 4).astype(np.float32)
    smooth = Image.fromarray(coarse).resize((size[1], size[0]), Image.Resampling.BICUBIC)
    return np.asarray(smooth).clip(0, 255).astype(np.uint8)


def with_image_output(manifest: Manifest, given: Any, response: Response | None) -> Manifest:
    """Return the manifest with its task set to image-to-image, and with the output's values for black and white.

    `given` is the user's --output-range. If it is None, the range is guessed from `response`, the model's output for a
    test picture. Raise InputError if `given` is invalid, or if the output is in no usual range.
    """
    output_range = _settled_range(given, response)
    images = manifest.modality.image_steps
    if output_range != DEPTH and images and images.size:
        journal.note(
            f"Each image is brought to {images.size[0]}×{images.size[1]}, so a larger one loses detail. If the model "
            f"runs at any size, export it with --input-shape 1,{images.channels},?,?"
        )
    return dataclasses.replace(manifest, task=ImageToImage.name, output_range=output_range)


def _settled_range(given: Any, response: Response | None) -> Range:
    if isinstance(given, str) and "," not in given:
        return choose("output range", given, (LIKE_INPUT, DEPTH))
    if given is not None:
        try:
            black, white = map(float, given.split(",") if isinstance(given, str) else given)
        except (TypeError, ValueError):
            black = white = math.nan
        if not -math.inf < black < white < math.inf:
            raise InputError(
                f"--output-range takes the values of black and white, such as 0,255; or {LIKE_INPUT}, or {DEPTH}. "
                f"Got {given!r}."
            )
        return black, white
    if response and response.has_unknown_range:
        raise InputError(
            f"The output for a test picture runs from {response.output.min():.3g} to {response.output.max():.3g}, "
            "which is no usual range of pixels. Name the values of black and white with --output-range LOW,HIGH, or "
            "check the input's --mean and --std."
        )
    found = response.likely_range if response else LIKE_INPUT
    words = {LIKE_INPUT: "an image on the input's scale", DEPTH: "a depth map"}
    told = words[found] if isinstance(found, str) else f"an image from {found[0]:g} for black to {found[1]:g} for white"
    journal.assume(f"the output is {told} (override with --output-range)")
    return found
