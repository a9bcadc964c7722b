"""Feeds a detector's inputs that take the image's size or scale, so that the model takes only the image.

They are given the size of the image input itself, and a scale of 1. Boxes then come in that input's pixels, as any
other detector's do.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec
from ovdeploy.tasks.decoders import LISTS

# What each column of such an input holds.
Columns = tuple[Literal["height", "width", "1"], ...]
# The inputs that PaddleDetection and Detectron define. They may only clip boxes, which no trial would show.
_DEFINED: dict[str, Columns] = {
    "im_shape": ("height", "width"),
    "scale_factor": ("1", "1"),
    "im_info": ("height", "width", "1"),
}
# What an input holds, by how a box's left, top, right and bottom change when its first column is doubled.
_BY_EFFECT: dict[tuple[float, ...], Columns] = {
    (2, 1, 2, 1): ("width", "height"),
    (1, 2, 1, 2): ("height", "width"),
    (0.5, 1, 0.5, 1): ("1", "1"),
    (1, 0.5, 1, 0.5): ("1", "1"),
}


def only_the_image(signature: Signature) -> Signature | None:
    """Return the signature with only its image input, if all its other inputs could be sizes; otherwise None."""
    images = [spec for spec in signature.inputs if len(spec.shape) == 4 and spec.shape[1] in (1, 3)]
    sizes = [spec for spec in signature.inputs if spec.shape[1:] in ((2,), (3,))]
    if len(images) != 1 or not sizes or len(sizes) + 1 != len(signature.inputs):
        return None
    return dataclasses.replace(signature, inputs=tuple(images))


@dataclass(frozen=True)
class SizeInputs:
    """The inputs of a detector that follow from its image input.

    Attributes:
        image: The name of the image input.
        columns: What each of the other inputs holds.
    """

    image: str
    columns: dict[TensorSpec, Columns]

    @classmethod
    def of(cls, signature: Signature, run: Run, example: Tensors) -> SizeInputs | None:
        """Return the model's size inputs, or None unless it gives boxes and each of its other inputs is understood.

        `example` holds only the image.
        """
        (image,) = example
        others = [spec for spec in signature.inputs if spec.name != image]
        trial = cls(image, {spec: _DEFINED.get(spec.name, ("height", "width")) for spec in others})
        feed = trial.added_to(example)
        outputs = attempt(run, feed)
        if outputs is None or not any(a.ndim in (2, 3) and 4 <= a.shape[-1] <= 7 for a in outputs.values()):
            return None
        found = {}
        for spec in others:
            columns = _DEFINED.get(spec.name) or _by_effect(run, feed, outputs, spec.name)
            if columns is None:
                return None
            found[spec] = columns
        return cls(image, found)

    def __str__(self) -> str:
        return " and ".join(f"'{spec.name}' gets [{', '.join(columns)}]" for spec, columns in self.columns.items())

    def added_to(self, inputs: Tensors) -> Tensors:
        """Return the inputs of the original model for a batch of images."""
        count, _, height, width = inputs[self.image].shape
        values = {"height": height, "width": width, "1": 1}
        return inputs | {
            spec.name: np.array([[values[column] for column in columns]] * count, spec.dtype)
            for spec, columns in self.columns.items()
        }

    def feeding(self, run: Run) -> Run:
        """Return a function that runs the original model on only an image."""
        return lambda inputs: run(self.added_to(inputs))

    def build_into(self, model: ov.Model) -> None:
        """Replace these inputs, in place, by nodes that compute them from the image's shape."""
        shape = ops.shape_of(model.input(self.image))
        count, height, width = (ops.gather(shape, np.array([axis]), np.array(0)) for axis in (0, 2, 3))
        values = {"height": height, "width": width, "1": ops.constant(np.array([1], np.int64))}
        for spec, columns in self.columns.items():
            port = model.input(spec.name)
            row = ops.convert(ops.concat([values[column] for column in columns], 0), port.get_element_type())
            rows = ops.broadcast(row, ops.concat([count, ops.constant(np.array([len(columns)], np.int64))], 0))
            for target in port.get_target_inputs():
                target.replace_source_output(rows.output(0))
            model.remove_parameter(port.get_node())
        model.validate_nodes_and_infer_types()


def _by_effect(run: Run, feed: Tensors, outputs: Tensors, name: str) -> Columns | None:
    """Return what an input of two columns holds, from how it stretches the boxes; or None if it does something else."""
    doubled = feed[name].copy()
    doubled[:, 0] *= 2
    changed = attempt(run, feed | {name: doubled})
    if changed is None:
        return None
    for factors, columns in _BY_EFFECT.items():
        if any(_is_stretched(before, changed[key], factors) for key, before in outputs.items()):
            return columns
    return None


def _is_stretched(before: Array, after: Array, factors: tuple[float, ...]) -> bool:
    """Return whether the corners in each row changed by these factors, and its other columns stayed as they were."""
    if before.ndim < 2 or before.shape != after.shape or np.array_equal(before, after):
        return False
    width = before.shape[-1]
    starts = {0} if width == len(factors) else {columns.box for columns in LISTS.values() if columns.width == width}
    scales = (np.pad(factors, (start, width - start - len(factors)), constant_values=1) for start in starts)
    return any(np.allclose(before * scale, after, rtol=1e-3, atol=0) for scale in scales)
