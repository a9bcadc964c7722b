"""Builds image preprocessing as nodes of an OpenVINO graph, to give the same tensors as Pillow does in `image.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from openvino import opset13 as ops

from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.line_image import LinePreprocessing
from ovdeploy.signature import TensorSpec
from ovdeploy.symbolic import Symbol, arange, concatenate, symbol, where

IMAGE = "image"
# The strips in which an image's height and its width are resized. In one, a photo would take 55 bytes a pixel. The
# width goes first, so far fewer pixels are left for the height.
_STRIPS = (4, 16)


@dataclass(frozen=True)
class Axis:
    """Holds, as graph nodes, how an image is resized and cropped along its height or its width.

    The size is a plain number where it is the same for every image.
    """

    original: Symbol
    resized: Symbol
    offset: Symbol
    size: Any


Axes = tuple[Axis, Axis]


def _sinc(x: Symbol) -> Symbol:
    angle = (x * math.pi).at_least(0.01)
    return angle.apply(ops.sin) / angle


def _cubic(x: Symbol) -> Symbol:
    return where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Each filter's radius, and its weight at a distance within that.
_FILTERS: dict[str, tuple[float, Callable[[Symbol], Symbol]]] = {
    "box": (0.5, lambda x: x * 0 + 1),
    "bilinear": (1, lambda x: 1 - x),
    "hamming": (1, lambda x: _sinc(x) * (0.54 + 0.46 * (x * math.pi).apply(ops.cos))),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: _sinc(x) * _sinc(x / 3)),
}


def resample(rows: Symbol, places: Symbol, step: Symbol, interpolation: str, strips: int = 1) -> Symbol:
    """Build the nodes that interpolate a matrix's rows at the positions `places`, with one of Pillow's filters.

    Row i spans the positions from i to i + 1. `step` is the distance between the places, which widens the filter when
    shrinking. OpenVINO's own Interpolate is over ten times slower, and cannot crop or pad. More `strips` take less
    memory.
    """
    last = rows.size(0) - 1
    if interpolation == "nearest":
        # A place on the border of two rows belongs to the later, however it was rounded.
        return rows.take((places * (1 + 3e-7)).floor().at_least(0).at_most(last)).astype(np.float32)
    radius, weight_at = _FILTERS[interpolation]
    # When shrinking, the filter widens to take in every row.
    width = step.at_least(1)
    first = (places - width * radius + 0.5).floor()
    taps = first[:, None] + arange((width * 2 * radius).apply(ops.ceiling))
    distance = ((taps + 0.5 - places[:, None]) / width).apply(ops.absolute)
    weights = where((distance <= radius) & (taps >= 0) & (taps <= last), weight_at(distance), 0)
    weights /= weights.sum(1, keepdims=True).at_least(1e-6)
    return _weighted_sums(rows, taps.at_least(0).at_most(last), weights, strips)


def _weighted_sums(rows: Symbol, taps: Symbol, weights: Symbol, strips: int) -> Symbol:
    """Build the nodes that give, for each row of `taps` and `weights`, the weighted sum of the `rows` that it picks.

    The sums are made in so many `strips`, one after the other, which then share the memory for the picked rows.
    """

    def sums(picks: Symbol, shares: Symbol) -> Symbol:
        # Not a matrix product, which a CPU with BF16 would compute in that.
        return (rows.take(picks).astype(np.float32) * shares[:, :, None]).sum(1)

    if strips == 1:
        return sums(taps, weights)
    count = taps.fixed_size(0) or taps.size(0)
    # The last row is repeated until the strips are of one size.
    order = arange((count + strips - 1) // strips * strips).at_most(count - 1).reshape(strips, -1)
    taps, weights = taps.take(order), weights.take(order)
    return concatenate([sums(taps[strip], weights[strip]) for strip in range(strips)])[:count]


def along_both_axes(planes: Symbol, change: Callable[[Symbol, int], Symbol]) -> Symbol:
    """Apply `change` to planes of [channels, height, width] along the width and then the height, as Pillow does.

    `change` gets a matrix whose rows are that axis, and the axis's index: 0 for the height, 1 for the width.
    """
    channels = planes.fixed_size(0) or planes.size(0)
    height = planes.size(1)
    columns = change(planes.transpose(2, 0, 1).reshape(0, -1), 1)
    rows = change(columns.reshape(0, channels, height).transpose(2, 1, 0).reshape(0, -1), 0)
    return rows.reshape(0, channels, columns.fixed_size(0) or columns.size(0)).transpose(1, 0, 2)


def preprocess(spec: ImagePreprocessing, target: TensorSpec) -> tuple[Symbol, Symbol, Axes]:
    """Build the graph nodes that resize, crop and normalise an image as `spec` says, for the model's input `target`.

    Return the new graph input, which takes one image of any size; the preprocessed tensor; and how each axis was
    resized and cropped.
    """
    image = Symbol(ops.parameter([1, -1, -1, spec.channels], np.float32 if spec.pixel_range else np.uint8, name=IMAGE))
    axes = _axes(spec, image.size(1), image.size(2))
    planes = image[0].transpose(2, 0, 1)
    if spec.pixel_range:
        black, white = spec.pixel_range
        planes = ((planes - black) * (255 / (white - black))).clip(0, 255)

    def placed(rows: Symbol, index: int) -> Symbol:
        axis = axes[index]
        lines = arange(axis.size) + axis.offset
        step = axis.original / axis.resized
        reach = symbol(1) if isinstance(spec, LinePreprocessing) and not spec.antialias else step
        rows = resample(rows, (lines + 0.5) * step, reach, spec.interpolation, _STRIPS[index])
        rows = rows if spec.pixel_range else rows.round("half_away_from_zero").clip(0, 255)
        return where(((lines >= 0) & (lines < axis.resized))[:, None], rows, spec.padding)

    is_resized = spec.resize or spec.crop or spec.stride or isinstance(spec, LinePreprocessing)
    planes = along_both_axes(planes, placed).clip(0, 255) if is_resized else planes.astype(np.float32)
    planes = planes.take([2, 1, 0]) if spec.color == "BGR" else planes
    if spec.embedded:
        planes = planes.round()
    else:
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (spec.mean, spec.std))
        planes = (planes / 255 - mean) / std
        if isinstance(spec, LinePreprocessing):
            planes = where(arange(axes[1].size) < axes[1].resized, planes, 0)
    tensor = (planes.transpose(1, 2, 0) if spec.layout == "NHWC" else planes).astype(np.dtype(target.dtype))
    return image, tensor[None] if len(target.shape) == 4 else tensor, axes


def _axes(spec: ImagePreprocessing, height: Symbol, width: Symbol) -> Axes:
    """Return the nodes that compute, in whole numbers, how an image of this size is resized and
    cropped on each axis.
    """
    if isinstance(spec, LinePreprocessing):
        return _line_axes(spec, height, width)
    original = height, width
    if spec.stride and not spec.size:
        down, across = map(_strided_axis, original, _resized(spec, height, width), spec.stride, [spec.pads] * 2)
        return down, across
    if spec.letterbox and spec.size:
        is_tall = width * spec.size[0] <= height * spec.size[1]
        new = where(is_tall, *spec.size)
        old = where(is_tall, *original)
        is_centred = spec.letterbox == "centre"
        resized = [(_nearest(side * new, old) if is_centred else side * new // old).at_least(1) for side in original]
        offsets = [(size - side) // 2 * -int(is_centred) for size, side in zip(spec.size, resized, strict=True)]
    else:
        resized = _resized(spec, height, width)
        margins = [(whole - part) * 0.5 for whole, part in zip(resized, spec.crop or resized, strict=True)]
        offsets = [
            where(m > 0, m.round() if spec.rounding == "torchvision" else m.floor(), m.apply(ops.ceiling))
            for m in margins
        ]
    rows, columns = map(Axis, original, resized, offsets, spec.size or resized)
    return rows, columns


def _line_axes(spec: LinePreprocessing, height: Symbol, width: Symbol) -> Axes:
    """Return the nodes that compute how an image of a line is resized to the model's height, and padded."""
    scaled = width * spec.height
    canvas = spec.least_width if spec.is_fixed else (scaled // height).at_least(spec.least_width)
    resized = ((scaled + height - 1) // height).at_most(canvas)
    if spec.stride:
        canvas = (canvas + spec.stride[1] - 1) // spec.stride[1] * spec.stride[1]
    return Axis(height, symbol(spec.height), symbol(0), spec.height), Axis(width, resized, symbol(0), canvas)


def _strided_axis(original: Symbol, resized: Symbol, stride: int, pads: bool) -> Axis:
    """Return the nodes that bring an axis to a multiple of the stride: by padding to the next, or by resizing."""
    steps = (resized + stride - 1) // stride if pads else _nearest(resized, symbol(stride))
    size = steps.at_least(1) * stride
    return Axis(original, resized if pads else size, symbol(0), size)


def _resized(spec: ImagePreprocessing, height: Symbol, width: Symbol) -> list[Symbol]:
    if not isinstance(spec.resize, int):
        return list(map(symbol, spec.resize or (height, width)))
    short = height.at_most(width)
    long = height.at_least(width)
    new_short = symbol(spec.resize)
    new_long = long * spec.resize // short
    if most := spec.longest_side:
        is_over = long * spec.resize > short * most
        less = _nearest(short * most, long).at_least(1)
        new_short = where(is_over, less, new_short)
        new_long = where(is_over, where(less.equals(short), long, most), new_long)
    return [where(height <= width, new_short, new_long), where(height <= width, new_long, new_short)]


def _nearest(top: Symbol, bottom: Symbol) -> Symbol:
    """Return the quotient rounded as Python rounds it, with a tie going to the even number."""
    whole = top // bottom
    return (whole + 0.5 + 0.25 * (2 * (top - whole * bottom) - bottom).clip(-1, 1)).round()
