"""Describes the names, shapes and types of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ovdeploy.errors import InputError, gist
from ovdeploy.results import added_field, with_tuples

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int | None, ...]


def format_shape(shape: Sequence[int | None]) -> str:
    """Return a shape as text, with ? for each free axis: "[?, 3, 224, 224]"."""
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True)
class TensorSpec:
    """The description of one input or output of a model.

    Attributes:
        name: The tensor's name.
        shape: The size of each axis, or None for an axis that may have any size.
        dtype: NumPy's name for the type of its elements.
        batch_axis: The axis along which samples are stacked, or None if it has none.
        example_shape: The shape that it had at export, with a size for each free axis.
        value_range: The least and greatest value seen in an integer input, from which valid ones are made up.
        other_shapes: Further shapes, without their batch axis, that a model's only input may have. The graph is
            reshaped and compiled for each.
    """

    name: str
    shape: Shape
    dtype: str
    batch_axis: int | None = None
    example_shape: tuple[int, ...] | None = None
    value_range: tuple[int, int] | None = None
    other_shapes: tuple[tuple[int, ...], ...] = added_field(())

    def fits(self, shape: Sequence[int]) -> bool:
        """Return whether a tensor of this `shape` has the right rank, and the right size on each fixed axis."""
        if tuple(shape[1:]) in self.other_shapes:
            return self.shape[0] in (None, shape[0])
        return len(shape) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.name} {self.shapes_in_words} {self.dtype}"

    @property
    def shapes_in_words(self) -> str:
        """Return each shape that the tensor may have, as in "[1, 3, 416, 416] or [1, 3, 320, 416]"."""
        return " or ".join(map(format_shape, (self.shape, *((self.shape[0], *other) for other in self.other_shapes))))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TensorSpec:
        spec = cls(**with_tuples(stored))
        # This raises for a type that does not exist.
        np.dtype(spec.dtype)
        return spec


@dataclass(frozen=True)
class Limit:
    """The sizes of a free axis, or the values of an input, within which an export is right.

    Attributes:
        input: The name of the input that is limited.
        axis: The axis whose size is limited, or None if the input's values are.
        least: The smallest size or value allowed, if there is one.
        most: The largest size or value allowed, if there is one.
        reason: Why the limit exists, in words for the user.
        step: The sizes that are allowed go up from `least` in steps of this.
    """

    input: str
    axis: int | None
    least: int | None
    most: int | None
    reason: str
    step: int = 1

    def outlier(self, array: Array) -> int | None:
        """Return the size or value of `array` that breaks this limit, or None if the array is within it."""
        if self.axis is not None:
            low = high = int(array.shape[self.axis])
        elif array.size:
            low, high = int(array.min()), int(array.max())
        else:
            return None
        if self.least is not None and (low < self.least or (low - self.least) % self.step):
            return low
        return high if self.most is not None and high > self.most else None

    def __str__(self) -> str:
        what = "the values" if self.axis is None else f"axis {self.axis}"
        ends = (f"at {end} {size:,}" for end, size in (("least", self.least), ("most", self.most)) if size is not None)
        steps = f", in steps of {self.step}" if self.step > 1 else ""
        return f"{what} of '{self.input}' must be {' and '.join(ends)}{steps}"


@dataclass(frozen=True)
class Signature:
    """The inputs that a model takes and the outputs that it gives.

    Attributes:
        inputs: The inputs, in the model's order.
        outputs: The outputs, in the model's order.
        limits: The sizes and values of the inputs outside which the model must not be run.
        embedding_rows: The lengths of the embedding tables. Unlike indexing, these take no negative ids, which
            a graph does not show.
        padding: The value that fills up each input along axis 1. It is empty unless export has shown that
            padding changes no output.
        stepped: The first inputs of a causal graph, which it is given one token at a time while it keeps a state.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    limits: tuple[Limit, ...] = ()
    embedding_rows: tuple[int, ...] = ()
    padding: tuple[int, ...] = added_field(())
    stepped: tuple[str, ...] = added_field(())

    @property
    def batched(self) -> bool:
        """Return whether samples can be stacked into one call, and each one's outputs taken apart again."""
        return all(spec.batch_axis == 0 for spec in self.inputs) and all(
            spec.batch_axis is not None for spec in self.outputs
        )

    @property
    def fixed_batch(self) -> int | None:
        """Return the only batch size that the model takes, or None if it takes any or has no batch axis."""
        return self.inputs[0].shape[0] if self.batched else None

    @property
    def other_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the further shapes, without their batch axis, that the model's only input may have."""
        return self.inputs[0].other_shapes if len(self.inputs) == 1 else ()

    def at_full_size(self) -> Signature:
        """Return the signature of the same graph when it takes only its own input shape, and none of the others."""
        inputs = tuple(replace(spec, other_shapes=()) for spec in self.inputs)
        return replace(self, inputs=inputs)

    def unbatched(self) -> Signature:
        """Return this signature with no batch axis on any tensor, so that calls are never stacked or split."""
        inputs, outputs = (
            tuple(replace(spec, batch_axis=None) for spec in side) for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def with_outputs(self, names: Collection[str]) -> Signature:
        """Return this signature with only the named outputs, in their present order."""
        return replace(self, outputs=tuple(spec for spec in self.outputs if spec.name in names))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(TensorSpec.from_json, stored[side])) for side in ("inputs", "outputs"))
        limits = tuple(Limit(**limit) for limit in stored["limits"])
        if not {limit.input for limit in limits} <= {spec.name for spec in inputs}:
            raise ValueError("it limits an input that the model lacks")
        return cls(
            inputs=inputs,
            outputs=outputs,
            limits=limits,
            embedding_rows=tuple(stored["embedding_rows"]),
            padding=tuple(stored.get("padding", ())),
            stepped=tuple(stored.get("stepped", ())),
        )

    @classmethod
    def of(cls, model: ov.Model) -> Signature:
        """Return the signature of an OpenVINO graph, read from its inputs and outputs.

        A tensor's first axis counts as its batch axis if it has the same size as the first input's, or if both are
        free.
        """
        leading = _shape(model.inputs[0])[:1] if model.inputs else ()

        def describe(port: ov.Output, fallback: str) -> TensorSpec:
            shape = _shape(port)
            return TensorSpec(
                name=port.any_name if port.names else fallback,
                shape=shape,
                dtype=str(port.element_type.to_dtype()),
                batch_axis=0 if leading and shape[:1] == leading else None,
            )

        return cls(
            tuple(describe(port, f"input_{index}") for index, port in enumerate(model.inputs)),
            tuple(describe(port, f"output_{index}") for index, port in enumerate(model.outputs)),
        )


def _shape(port: ov.Output) -> Shape:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return ()
    return tuple(size.get_length() if size.is_static else None for size in shape)


def to_array(value: Any) -> Array:
    """Return an array, a torch tensor or nested lists as a NumPy array, without a copy where possible."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return np.asarray(value.numpy())
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"A tensor was expected, but {gist(error)}.") from error
