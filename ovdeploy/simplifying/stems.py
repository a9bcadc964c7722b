"""Turns a convolution of an image's interleaved slices, such as YOLOX's first layer, into one with a stride."""

from __future__ import annotations

import itertools

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.nodes import constant_values, consumers, sliced_range, stored_constant

# The end of a slice that runs to the end of any axis.
_OPEN_END = 2**31 - 1


def fold_space_to_depth(model: ov.Model) -> bool:
    """Let each such convolution read the image itself, in place. Return whether there was one.

    The slices are copied value by value, which takes longer than the convolution.
    """
    convolutions = [node for node in model.get_ordered_ops() if node.get_type_name() == "Convolution"]
    return sum(map(_fold, convolutions)) > 0


def _fold(convolution: ov.Node) -> bool:
    """Replace one convolution if it reads a whole set of interleaved slices, and return whether it did."""
    joined, weights = (value.get_node() for value in convolution.input_values())
    attributes = convolution.get_attributes()
    is_plain = attributes["auto_pad"] == "explicit" and attributes["dilations"] == [1, 1]
    if not is_plain or not stored_constant(weights) or joined.get_type_name() != "Concat":
        return False
    if joined.get_attributes()["axis"] not in (1, -3) or len(consumers(joined)) != 1:
        return False
    images, steps, corners = zip(*map(_interleaved, joined.input_values()), strict=True)
    step = steps[0][0]
    if len(set(images)) > 1 or set(steps) != {(step, step)} or step == 1:
        return False
    # The slices of all corners have one size only if the step divides the image, so the padding lies where it did.
    if sorted(corners) != list(itertools.product(range(step), repeat=2)):
        return False

    old = constant_values(weights)
    parts = np.split(old, len(corners), axis=1)
    kernel = np.zeros((*parts[0].shape[:2], old.shape[2] * step, old.shape[3] * step), np.float32)
    for (row, column), part in zip(corners, parts, strict=True):
        kernel[:, :, row::step, column::step] = part
    strides, before, after = (
        [step * size for size in attributes[key]] for key in ("strides", "pads_begin", "pads_end")
    )
    name = convolution.get_friendly_name()
    folded = opset13.convolution(images[0], kernel, strides, before, after, [1, 1], name=name)
    convolution.output(0).replace(folded.output(0))
    return True


def _interleaved(value: ov.Output) -> tuple[ov.Output, tuple[int, int], tuple[int, int]]:
    """Return the image, the steps and the corner for which a tensor is `image[:, :, row::step, column::step]`.

    A tensor that is no such slice is its own image, with steps of 1.
    """
    steps = {2: 1, 3: 1}
    starts = {2: 0, 3: 0}
    while parts := {axis % 4: part for axis, part in sliced_range(value.get_node()).items()}:
        if any(steps.get(axis) != 1 or part.stop < _OPEN_END or part.step < 2 for axis, part in parts.items()):
            break
        for axis, part in parts.items():
            steps[axis] = part.step
            starts[axis] = part.start
        value = value.get_node().input_value(0)
    return value, (steps[2], steps[3]), (starts[2], starts[3])
