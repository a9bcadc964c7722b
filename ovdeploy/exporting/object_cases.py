"""Makes check inputs in which a detector finds objects, since agreeing on empty lists proves nothing of an export."""

from __future__ import annotations

import dataclasses

import numpy as np
from PIL import Image, ImageDraw

from ovdeploy.errors import InputError
from ovdeploy.exporting.cases import Cases
from ovdeploy.exporting.pixels import from_pixels, to_pixels
from ovdeploy.exporting.reference import Case, Reference
from ovdeploy.modalities.base import Modality, image_steps_of
from ovdeploy.signature import Array
from ovdeploy.tasks.heads import has_decoded_boxes

_PICTURES = 8
_SHAPES = 6


def with_objects(cases: Cases, reference: Reference, modality: Modality | None) -> Cases:
    """Return the cases plus a drawing in which the detector finds an object, if it found none in any of them.

    Raise InputError if it finds none in the drawings either. Other models' cases are returned as they are.
    """
    example = cases.usual[0]
    if not has_decoded_boxes(example.expected) or any(map(_has_objects, cases)):
        return cases
    if images := image_steps_of(modality):
        ((name, like),) = example.inputs.items()
        shape = to_pixels(like, images).shape
        for seed in range(_PICTURES):
            pixels = np.broadcast_to(_drawing(shape[-3], shape[-2], seed)[..., : images.channels], shape)
            case = reference.case("a drawing of shapes", {name: from_pixels(pixels, images).astype(like.dtype)})
            if case and _has_objects(case):
                return dataclasses.replace(cases, usual=[*cases.usual, case])
    raise InputError(
        "The detector finds no object in any input that was tried, so an export cannot be checked. Export it with "
        "--data or an --example in which it finds some. If those hold objects, check its preprocessing."
    )


def _has_objects(case: Case) -> bool:
    return case.expected["scores"].size > 0


def _drawing(height: int, width: int, seed: int) -> Array:
    """Return coloured discs and boxes on a smooth background, in which detectors see balls, kites and the like."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    for number in range(_SHAPES):
        corner = rng.uniform(0, 0.7, 2) * (width, height)
        opposite = corner + rng.uniform(0.1, 0.3, 2) * (width, height)
        draw = pen.ellipse if number % 2 else pen.rectangle
        draw([*corner.tolist(), *opposite.tolist()], fill=tuple(rng.integers(0, 256, 3).tolist()))
    return np.asarray(image)
