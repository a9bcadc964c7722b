"""Converts between uint8 pixels and a model's normalised image tensors, in NumPy or inside the graph."""

from __future__ import annotations

import numpy as np
import openvino as ov

from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array


def _per_channel(values: tuple[float, ...], spec: ImagePreprocessing) -> Array:
    return np.broadcast_to(np.array(values, np.float32), spec.channels)


def to_pixels(tensor: Array, spec: ImagePreprocessing) -> Array:
    """Undo an image tensor's normalisation, and return the nearest uint8 pixels in NHWC layout."""
    values = tensor if spec.layout == "NHWC" else np.moveaxis(tensor, -3, -1)
    pixels = np.rint((values * _per_channel(spec.std, spec) + _per_channel(spec.mean, spec)) * 255)
    return np.ascontiguousarray(pixels.clip(0, 255), np.uint8)


def from_pixels(pixels: Array, spec: ImagePreprocessing) -> Array:
    """Normalise uint8 NHWC pixels into the tensor that the model takes."""
    values = (pixels / np.float32(255) - _per_channel(spec.mean, spec)) / _per_channel(spec.std, spec)
    return np.ascontiguousarray(values if spec.layout == "NHWC" else np.moveaxis(values, -1, -3))


def embed(model: ov.Model, spec: ImagePreprocessing) -> ov.Model:
    """Build the normalisation into the graph, so that it takes uint8 NHWC pixels. Resizing stays outside it."""
    rank = len(model.inputs[0].get_partial_shape())
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"[-rank:]))
    steps.input().model().set_layout(ov.Layout(spec.layout[-rank:]))
    mean, std = ((_per_channel(values, spec) * 255).tolist() for values in (spec.mean, spec.std))
    steps.input().preprocess().convert_element_type(ov.Type.f32).mean(mean).scale(std)
    return steps.build()
