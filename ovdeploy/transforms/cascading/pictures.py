"""The nodes that a cascade puts on an image input: those that shrink it, and those that tell an unusual picture."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array, Tensors
from ovdeploy.symbolic import Symbol, concatenate
from ovdeploy.transforms.resizing import Size

# The shares of an image's sides that a draft may see. Cutting off the rim keeps objects nearer to their usual size.
VIEWS = (1.0, 6 / 7)
# A tensor without preprocessing counts as a picture if it has at most so many channels, and sides of at least so many.
_MOST_CHANNELS = 4
_LEAST_SIDE = 8
# The usual look is that of so many pictures, without the most unusual of them.
_PICTURES = 256
_USUAL_SHARE = 0.97
# Keeps the logarithm of a blank picture's contrast finite.
_TINY = 1e-6
# No trait's spread counts as less than this, so that one which never varied does not reject every new picture.
_LEAST_SPREAD = 0.01


@dataclass(frozen=True)
class Pictures:
    """The form of the images that a model takes.

    Attributes:
        size: Their height and width.
        layout: The order of a batch's axes, "NCHW" or "NHWC".
    """

    size: Size
    layout: str

    @classmethod
    def of(cls, manifest: Manifest) -> Pictures | None:
        """Return the form of a model's one input, or None if that is not an image of a fixed size."""
        inputs = manifest.signature.inputs
        if len(inputs) > 1 or len(inputs[0].shape) != 4:
            return None
        images = manifest.modality.image_steps
        if images and images.size:
            return cls(images.size, images.layout)
        if manifest.preprocessing and not images:
            return None
        _, first, second, third = (length or 0 for length in inputs[0].shape)
        if 0 < first <= _MOST_CHANNELS and min(second, third) >= _LEAST_SIDE:
            return cls((second, third), "NCHW")
        if 0 < third <= _MOST_CHANNELS and min(first, second) >= _LEAST_SIDE:
            return cls((first, second), "NHWC")
        return None

    def described_in(self, manifest: Manifest) -> Manifest:
        """Return the manifest with a preprocessing that only gives this size, which is all that resizing asks of it."""
        return dataclasses.replace(manifest, preprocessing=ImagePreprocessing(resize=self.size, layout=self.layout))

    def shrunk(self, pixels: Symbol, size: Size, share: float) -> Symbol:
        """Return the middle of the images, which is this share of each side, at a smaller size."""
        planes = self._planes(pixels)
        top, left = (round(side * (1 - share) / 2) for side in self.size)
        if top or left:
            planes = planes[:, :, top : self.size[0] - top, left : self.size[1] - left]
        # A filter against aliasing takes longer, and the blur that it adds changes more answers than aliasing does.
        small = planes.apply(ops.interpolate, np.array(size), "linear_onnx", "sizes", axes=np.array([2, 3]))
        if self.layout == "NHWC":
            small = small.transpose(0, 2, 3, 1)
        return (small.round() if np.issubdtype(pixels.dtype, np.integer) else small).astype(pixels.dtype)

    def strangeness(self, pixels: Symbol, usual: Iterable[Tensors]) -> Symbol:
        """Return how far each image's brightness, contrast and sharpness are from those of the `usual` calls.

        It is the square of Mahalanobis's distance. A network's own features are trained to ignore just these traits,
        and a small copy of a blurred image looks sharp.
        """
        traits = self._measured(pixels, usual)
        distances = np.square((traits - traits.mean(0)) @ _whitening(traits)).sum(1)
        traits = traits[distances <= np.quantile(distances, _USUAL_SHARE)]
        centred = self._traits(pixels) - traits.mean(0)
        whitened = (centred[:, :, None] * _whitening(traits)).sum(1)
        distance: Symbol = (whitened * whitened).sum(1)
        return distance

    def added_nodes(self, port: ov.Output, size: Size) -> ov.Model:
        """Return a graph of what a draft of this size adds to a model's input `port`, so that it can be costed."""
        parameter = ops.parameter(port.get_partial_shape(), port.get_element_type())
        outputs = self.shrunk(Symbol(parameter), size, VIEWS[-1]), self._traits(Symbol(parameter))
        return ov.Model([ops.result(one.port) for one in outputs], [parameter])

    def _measured(self, pixels: Symbol, calls: Iterable[Tensors]) -> Array:
        """Return a row of traits for each of the first calls."""
        parameter = ops.parameter([1, *list(pixels.port.get_partial_shape())[1:]], pixels.dtype)
        graph = ov.Model([ops.result(self._traits(Symbol(parameter)).port)], [parameter])
        measure = ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return np.vstack([measure(list(call.values()))[0] for call in itertools.islice(calls, _PICTURES)])

    def _traits(self, pixels: Symbol) -> Symbol:
        """Return [batch, traits]: the brightness, the contrast, and the strength and sharpness of edges both ways."""
        grey = self._planes(pixels).apply(ops.reduce_mean, np.array([1]), False)
        brightness = _mean(grey)
        traits = [brightness, _log_size(grey - brightness[:, :, None])]
        # Every fourth line shows as much as all of them.
        for lines in (grey[:, :, ::4], grey[:, ::4].transpose(0, 2, 1)):
            steps = lines[:, 1:] - lines[:, :-1]
            edges = _log_size(steps)
            traits += [edges, _log_size(steps[:, 1:] - steps[:, :-1]) - edges]
        return concatenate(traits, 1)

    def _planes(self, pixels: Symbol) -> Symbol:
        planes = pixels.astype(np.float32)
        return planes.transpose(0, 3, 1, 2) if self.layout == "NHWC" else planes


def _mean(planes: Symbol) -> Symbol:
    """Return the mean of each of [batch, rows, columns], as [batch, 1]."""
    return planes.apply(ops.reduce_mean, np.array([1, 2]), False)[:, None]


def _log_size(planes: Symbol) -> Symbol:
    mean: Symbol = _mean(planes.apply(ops.absolute)) + _TINY
    return mean.apply(ops.log)


def _whitening(rows: Array) -> Array:
    """Return the matrix that gives the rows a variance of 1 in every direction."""
    centred = (rows - rows.mean(0)).astype(np.float64)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(rows))
    return np.asarray(axes / np.sqrt(variances.clip(0) + _LEAST_SPREAD**2), np.float32)
