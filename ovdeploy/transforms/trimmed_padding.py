"""The transform that spares a detector the padding around its letterboxed images."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.shapes import with_input_shapes, with_sample_shape
from ovdeploy.modalities.image import Geometry, ImagePreprocessing, geometry_for
from ovdeploy.settings.fields import setting
from ovdeploy.signature import Signature
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.base import Task
from ovdeploy.transforms.base import Context, Rewrite, Stage
from ovdeploy.transforms.free_size import strides_of, with_free_size
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resizing import Size, preprocessing_of

_NONE = "none"
_RATIO = r"[1-9]\d{0,4}x[1-9]\d{0,4}"
# Each shape is compiled by itself, which takes memory and time at the start.
_MOST_SHAPES = 5
# A shape must save this share of all the samples' pixels.
_LEAST_SAVING = 0.005
_SAMPLES = 128
# A ratio is written in small numbers that are this close to it.
_RATIO_TOLERANCE = 0.01


def _ratios(flag: str, value: str) -> str:
    """Return `value` if it lists aspect ratios or turns the transform off, and raise InputError otherwise."""
    if not re.fullmatch(rf"{_NONE}|{_RATIO}(-{_RATIO})*", value):
        raise InputError(f"'{flag.removeprefix('--')}' is none, or widths and heights as in 4x3-16x9; got '{value}'.")
    return value


@dataclass(frozen=True)
class TrimmedPadding(Rewrite):
    """Gives a detector a few more input shapes. Each image runs at the smallest that holds it, at its usual scale.

    The graph keeps its full size, which any other image gets, and the runtime reshapes it for the others.
    """

    name = "trimmed-padding"
    plural = "trimmed padding"
    stage = Stage.INPUT
    changes_input = True

    aspect_ratios: str = setting(
        _NONE, "The images that get an input shape of their own, such as 4x3-3x4.", check=_ratios, searchable=True
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model is one graph that finds boxes in a letterboxed image, or else why not."""
        images = model.manifest.modality.image_steps
        if len(model.graphs) > 1:
            return "it has several graphs"
        if not (images and images.letterbox and isinstance(Task.of(model.manifest), ListsObjects)):
            return "it is not a detector that pads its images"
        if model.manifest.signature.other_shapes:
            return "its padding is trimmed already"
        if context.session.evaluator.metric.unscored:
            return "it has outputs besides its boxes, which could not be compared at another shape"
        return None

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform with the ratios that save the samples the most pixels, unless they save next to none."""
        evaluator = context.session.evaluator
        samples = evaluator.calibration.followed_by(evaluator.search_samples)
        contexts = (sample.context for sample in samples.subset(range(min(len(samples), _SAMPLES))))
        photos = [geometry.original for geometry in contexts if isinstance(geometry, Geometry)]
        try:
            images, size = preprocessing_of(model.manifest)
            step = strides_of(_at_full_size(model.graph, model.manifest), size)[-1]
            ratios = best_ratios(photos, images, step)
            if not ratios:
                raise InputError("the images leave little padding")
            level = cls("-".join(f"{ratio.numerator}x{ratio.denominator}" for ratio in ratios))
            level.apply(model, context)
        except InputError as error:
            journal.note(f"Skipping {cls.plural}: {error}")
            return
        yield level

    @property
    def title(self) -> str:
        """The ratios in words, such as "padding trimmed for 4:3/3:4"."""
        return "padding trimmed for " + self.aspect_ratios.replace("x", ":").replace("-", "/")

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with a graph that can be reshaped, and with the other shapes in its signature."""
        ratios = [Fraction(ratio.replace("x", "/")) for ratio in self.aspect_ratios.split("-")]
        graph, manifest = with_trimmed_padding(model.graph, model.manifest, ratios)
        return dataclasses.replace(model, graphs=dict.fromkeys(model.graphs, graph), manifest=manifest)


def best_ratios(photos: Sequence[Size], images: ImagePreprocessing, step: int) -> list[Fraction]:
    """Return the few ratios of width to height whose input sizes save the most pixels on photos of these sizes.

    Each ratio is the one that saves the most after those before it. Input sizes are multiples of `step`.
    """
    assert images.size
    needed = [_size_for(photo, images, step) for photo in photos]
    areas = [math.prod(images.size)] * len(photos)
    least_saving = _LEAST_SAVING * sum(areas)

    def areas_with(size: Size) -> list[int]:
        fits = (rows <= size[0] and columns <= size[1] for rows, columns in needed)
        return [min(area, math.prod(size)) if is_held else area for area, is_held in zip(areas, fits, strict=True)]

    ratios: list[Fraction] = []
    while photos and len(ratios) < _MOST_SHAPES:
        best = min(sorted(set(needed)), key=lambda size: sum(areas_with(size)))
        if sum(areas) - sum(areas_with(best)) < least_saving:
            break
        areas = areas_with(best)
        own = (Fraction(width, height) for (height, width), size in zip(photos, needed, strict=True) if size == best)
        ratios.append(_simplified(statistics.median_low(own), images, step))
    return ratios


def with_trimmed_padding(graph: ov.Model, manifest: Manifest, ratios: Sequence[Fraction]) -> tuple[ov.Model, Manifest]:
    """Return the graph and the manifest of a detector that also takes the shapes that fit images of these ratios.

    Raise InputError if the graph cannot take those shapes.
    """
    images, size = preprocessing_of(manifest)
    full = _at_full_size(graph, manifest)
    step = strides_of(full, size)[-1]
    sizes = {_size_for((ratio.denominator, ratio.numerator), images, step) for ratio in ratios} - {size}
    if not sizes:
        raise InputError(f"such images leave less than {step} pixels of padding")
    shapes = tuple(images.shape_at(other) for other in sorted(sizes))
    try:
        others = _signatures_at(full, shapes)
    except InputError:
        full = with_free_size(full, images.size_axes)
        others = _signatures_at(full, shapes)
    (image,) = manifest.signature.inputs
    image = dataclasses.replace(image, shape=(image.shape[0], *images.shape_at(size)), other_shapes=shapes)
    outputs = []
    for spec, *at_others in zip(manifest.signature.outputs, *(other.outputs for other in others), strict=True):
        lengths = zip(spec.shape, *(other.shape or spec.shape for other in at_others), strict=True)
        shape = tuple(length if set(rest) == {length} else None for length, *rest in lengths)
        outputs.append(dataclasses.replace(spec, shape=shape))
    signature = dataclasses.replace(manifest.signature, inputs=(image,), outputs=tuple(outputs))
    return full, dataclasses.replace(manifest, signature=signature)


def _at_full_size(graph: ov.Model, manifest: Manifest) -> ov.Model:
    """Return a copy of the graph with the size that its preprocessing gives, even if it took any size."""
    images, size = preprocessing_of(manifest)
    return with_sample_shape(graph, images.shape_at(size))


def _signatures_at(graph: ov.Model, shapes: Sequence[tuple[int, ...]]) -> list[Signature]:
    """Return the graph's signature for a sample of each of these shapes. Raise InputError if it cannot take one."""
    batch = Signature.of(graph).inputs[0].shape[0] or 1
    try:
        signatures = [Signature.of(with_input_shapes(graph, [(batch, *shape)])) for shape in shapes]
    except RuntimeError as error:
        raise InputError(f"its graph takes no other size: {gist(error)}") from error
    own = Signature.of(graph).outputs
    # A reshape to a fixed width would silently move the difference into a free batch.
    for before, after in (pair for other in signatures for pair in zip(own, other.outputs, strict=True)):
        if before.batch_axis == 0 and after.shape[0] not in (batch, None):
            raise InputError(f"its output '{before.name}' holds for one image size only")
    return signatures


def _size_for(photo: Size, images: ImagePreprocessing, step: int) -> Size:
    """Return the smallest input size, in multiples of `step`, that holds a photo at its usual scale."""
    rows, columns = geometry_for(images, *photo).resized
    return math.ceil(rows / step) * step, math.ceil(columns / step) * step


def _simplified(ratio: Fraction, images: ImagePreprocessing, step: int) -> Fraction:
    """Return the simplest ratio that is all but equal to `ratio` and has the same input size, as 3:2 for 640:427."""

    def size_of(one: Fraction) -> Size:
        return _size_for((one.denominator, one.numerator), images, step)

    simpler = (ratio.limit_denominator(most) for most in itertools.count(1))
    return next(one for one in simpler if abs(one / ratio - 1) < _RATIO_TOLERANCE and size_of(one) == size_of(ratio))
