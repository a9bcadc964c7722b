"""Gives a run's samples in the form that a model with a smaller input takes."""

from __future__ import annotations

import dataclasses
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path, open_data
from ovdeploy.modalities.image import Geometry
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.resizing import preprocessing_of, resampled_inputs


def resized_samples(samples: Indexed, data: Any, manifest: Manifest, options: DataOptions) -> Indexed:
    """Return `samples`, which were read from `data`, at the size that `manifest` takes.

    Wherever it can be done, the images are read again as `predict` will read them. Otherwise the tensors are scaled.
    """
    # A loader may shuffle, and ready tensors have no image behind them.
    if is_data_path(data) and _came_from_an_image(samples[0], data):
        with journal.muted():
            again = open_data(data, Encoder(manifest), options)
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
