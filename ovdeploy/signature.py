"""The names, shapes and types of what a model takes and gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `None` in `shape` is a free axis, whose size at export is in `example_shape`."""

    name: str
    shape: Shape
    dtype: str
    batch_axis: int | None = None
    example_shape: tuple[int, ...] | None = None
    # The least and greatest value seen in an integer input, so that valid ones can be made up.
    value_range: tuple[int, int] | None = None

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.name} {format_shape(self.shape)} {self.dtype}"

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TensorSpec:
        spec = cls(**with_tuples(stored))
        np.dtype(spec.dtype)
        return spec


@dataclass(frozen=True)
class Limit:
    """The sizes of a free axis, or the values of an input, within which an export is right."""

    input: str
    # None for the values.
    axis: int | None
    least: int | None
    most: int | None
    reason: str
    # Sizes go up from `least` by this.
    step: int = 1

    def outlier(self, array: Array) -> int | None:
        """The size or the value that is outside the limit, if there is one."""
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
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    limits: tuple[Limit, ...] = ()
    # The lengths of the embedding tables. A graph does not show that these, unlike indexing, take no negative ids.
    embedding_rows: tuple[int, ...] = ()
    # What each input may be filled up with along axis 1, where export has shown that this changes no output.
    padding: tuple[int, ...] = added_field(())

    @property
    def batched(self) -> bool:
        """Whether samples can be stacked into one call, and each one's outputs taken apart again."""
        return all(spec.batch_axis == 0 for spec in self.inputs) and all(
            spec.batch_axis is not None for spec in self.outputs
        )

    @property
    def fixed_batch(self) -> int | None:
        return self.inputs[0].shape[0] if self.batched else None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Signature:
        inputs, outputs = (tuple(map(TensorSpec.from_json, stored[side])) for side in ("inputs", "outputs"))
        limits = tuple(Limit(**limit) for limit in stored.get("limits", ()))
        if not {limit.input for limit in limits} <= {spec.name for spec in inputs}:
            raise ValueError("it limits an input that the model lacks")
        return cls(inputs, outputs, limits, *(tuple(stored.get(key, ())) for key in ("embedding_rows", "padding")))

    @classmethod
    def of(cls, model: ov.Model) -> Signature:
        """What the graph alone tells: a leading axis that matches the first input's is the batch."""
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
    """NumPy's view of an array, a torch tensor or nested lists."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return np.asarray(value.numpy())
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"A tensor was expected, but {gist(error)}.") from error
