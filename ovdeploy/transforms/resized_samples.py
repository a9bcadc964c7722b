"""Gives a run's samples in the form that a model with a smaller input, or with less padding, takes."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path, open_data
from ovdeploy.modalities.image import Geometry, geometry_for
from ovdeploy.signature import Tensors
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.resizing import preprocessing_of, resampled_inputs


def resized_samples(samples: Indexed, data: Any, manifest: Manifest, options: DataOptions) -> Indexed:
    """Return `samples`, which were read from `data`, at the full size that `manifest` takes.

    Wherever it can be done, the images are read again as `predict` will read them. Otherwise the tensors are scaled.
    """
    # A loader may shuffle, and ready tensors have no image behind them.
    if is_data_path(data) and _came_from_an_image(samples[0], data):
        with journal.muted():
            untrimmed = dataclasses.replace(manifest, signature=manifest.signature.at_full_size())
            again = open_data(data, Encoder(untrimmed), options)
        if isinstance(again, Indexed) and len(again) == len(samples):
            return again
    journal.assume("the data's images cannot be read again at a smaller size, so its tensors are scaled down instead")
    return resampled(samples, manifest)


def resampled(samples: Indexed, manifest: Manifest) -> Indexed:
    """Return the samples with their tensors scaled down to the manifest's size, which blurs them a little."""
    size = preprocessing_of(manifest)[1]

    def smaller(sample: Sample) -> Sample:
        context = _scaled(sample.context, size) if isinstance(sample.context, Geometry) else sample.context
        return dataclasses.replace(sample, inputs=resampled_inputs(sample.inputs, manifest), context=context)

    return samples.mapped(smaller)


def trimmed(samples: Indexed, manifest: Manifest) -> Indexed:
    """Return samples of the manifest's full size as `predict` encodes them: with the padding that it cuts off gone."""

    def trim(sample: Sample) -> Sample:
        if not isinstance(sample.context, Geometry):
            return sample
        inputs, geometry = _trim(sample.inputs, sample.context, manifest)
        return dataclasses.replace(sample, inputs=inputs, context=geometry)

    return samples.mapped(trim) if manifest.signature.other_shapes else samples


def fitted_feed(feed: Tensors, manifest: Manifest) -> Tensors:
    """Return an image model's input tensors at the size that this manifest's model takes for that image.

    It is for costs and timings, which have only the tensors. The padding is told by its even colour.
    """
    images, size = preprocessing_of(manifest)
    (pixels,) = feed.values()
    old = pixels.shape[images.size_axes]
    feed = feed if old == size else resampled_inputs(feed, manifest)
    if not manifest.signature.other_shapes:
        return feed
    image = pixels[0] if images.layout == "NHWC" else pixels[0].transpose(1, 2, 0)
    is_picture = (image != image[-1, -1]).any(2)
    spans = [np.flatnonzero(is_picture.any(axis)) for axis in (1, 0)]
    height, width = (int(np.ptp(span)) + 1 if span.size else whole for span, whole in zip(spans, old, strict=True))
    return _trim(feed, geometry_for(images, height, width), manifest)[0]


def _trim(inputs: Tensors, geometry: Geometry, manifest: Manifest) -> tuple[Tensors, Geometry]:
    """Cut letterboxed input tensors down to the smallest shape that holds the image. Return those and the geometry."""
    images = preprocessing_of(manifest)[0]
    new = images.trimmed(geometry, manifest.signature.other_shapes)
    top = new.top - geometry.top
    left = new.left - geometry.left
    part = [slice(None)] * 4
    part[images.size_axes] = slice(top, top + new.size[0]), slice(left, left + new.size[1])
    return {name: np.ascontiguousarray(pixels[tuple(part)]) for name, pixels in inputs.items()}, new


def _came_from_an_image(sample: Sample, data: Any) -> bool:
    """Return whether a sample was preprocessed from an image, and was not a ready tensor."""
    # A detector's ready tensors get a geometry too, in which nothing moves.
    is_array = str(data).lower().endswith((".npz", ".npy"))
    return isinstance(sample.context, Geometry) and not (is_array and sample.context.original == sample.context.size)


def _scaled(old: Geometry, size: tuple[int, int]) -> Geometry:
    """Return the geometry `old` (an image's size and offset in the model's input) for an input scaled to `size`."""
    down = size[0] / old.size[0]
    across = size[1] / old.size[1]
    resized = round(old.resized[0] * down), round(old.resized[1] * across)
    return Geometry(old.original, resized, round(old.top * down), round(old.left * across), size)
