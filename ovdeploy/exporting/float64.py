"""A model or an example in float64 is exported in float32, and compared with what it gives in float64."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from ovdeploy.errors import ParityError
from ovdeploy.exporting.checking import check
from ovdeploy.exporting.flattening import FlatModule, leaves
from ovdeploy.exporting.job import FLOAT64_ADVICE
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.exporting.reference import Case
from ovdeploy.signature import Array, Tensors, to_array


@dataclasses.dataclass(frozen=True)
class Float64Model:
    """The model as the user runs it."""

    flat: FlatModule
    # The example before it was rounded.
    example: Tensors

    @classmethod
    def of(cls, flat: FlatModule, original: torch.nn.Module | None, example: Tensors) -> Float64Model | None:
        """`original` is the module with its float64 tensors, if it had any. None where nothing runs in float64."""
        given = (to_array(leaf) for _, leaf in leaves((flat.call.args, flat.call.kwargs), ""))
        own = {
            name: exact if exact.dtype == np.float64 and exact.shape == array.shape else array
            for (name, array), exact in zip(example.items(), given, strict=True)
        }
        doubled = {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in own.items()}
        if original is None:
            options = [own] if any(array.dtype == np.float64 for array in own.values()) else []
        else:
            flat, options = flat.with_inner(original), [own, doubled]
        return next((cls(flat, inputs) for inputs in options if attempt(flat.run, inputs) is not None), None)

    def taking_float32(self) -> FlatModule:
        """For a model that runs only with its float64 tensors, since its forward makes more of them."""
        flat = self.flat.with_inner(self.flat.inner)
        flat.widened = tuple(array.dtype == np.float64 for array in self.example.values())
        return flat

    def cases(self, usual: Sequence[Case]) -> list[Case]:
        """The example, and `usual` with digits beyond float32's. Each has the inputs that the export would get."""
        rng = np.random.default_rng(2)

        def refined(array: Array) -> Array:
            # Whole numbers that float32 holds may be counts or ids.
            has_more_digits = (array % 1 != 0) | (abs(array) > 2**24)
            return np.asarray(array + np.spacing(array) * rng.uniform(-0.49, 0.49, array.shape) * has_more_digits)

        wide = [name for name, array in self.example.items() if array.dtype == np.float64]
        exact = {"the example": self.example}
        for case in usual:
            name = "an input near the example" if case.name in exact else case.name
            exact[name] = case.inputs | {key: refined(case.inputs[key]) for key in wide}
        found = ((name, inputs, attempt(self.flat.run, inputs)) for name, inputs in exact.items())
        return [
            Case(f"{name} rounded to float32", _rounded(inputs), wanted) for name, inputs, wanted in found if wanted
        ]


def require_little_loss(run: Run, cases: Sequence[Case], tolerance: float) -> None:
    """`run` is the torch model in float32. No conversion can be closer than that."""
    if cases and not (parity := check(run, cases, tolerance)).passed:
        told = f"The model needs float64, so nothing was written: {parity.worst}.\n{FLOAT64_ADVICE}"
        raise ParityError(told, parity)


def _rounded(inputs: Tensors) -> Tensors:
    return {name: array.astype(np.float32) if array.dtype == np.float64 else array for name, array in inputs.items()}
