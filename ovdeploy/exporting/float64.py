"""Checks that a model or an example in float64 loses little by being exported in float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from ovdeploy.errors import ParityError
from ovdeploy.exporting.attempts import FLOAT64_ADVICE
from ovdeploy.exporting.checking import check
from ovdeploy.exporting.flattening import FlatModule, leaves
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.exporting.reference import Case
from ovdeploy.signature import Array, Tensors, to_array


@dataclasses.dataclass(frozen=True)
class Float64Model:
    """A model and its example as the user runs them, before their float64 tensors were rounded to float32."""

    flat: FlatModule
    # The example before it was rounded.
    example: Tensors

    @classmethod
    def of(cls, flat: FlatModule, original: torch.nn.Module | None, example: Tensors) -> Float64Model | None:
        """Return the model and its example with their float64 tensors, or None if they have none or do not run with
        them.

        `flat` and `example` are the versions that were rounded to float32. `original` is the module before that
        rounding, or None if it had no float64 tensors.
        """
        given = (to_array(leaf) for _, leaf in leaves((flat.call.args, flat.call.kwargs), ""))
        own = {
            name: exact if exact.dtype == np.float64 and exact.shape == array.shape else array
            for (name, array), exact in zip(example.items(), given, strict=True)
        }
        doubled = {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in own.items()}
        if original is None:
            options = [own] if any(array.dtype == np.float64 for array in own.values()) else []
        else:
            flat = flat.with_inner(original)
            options = [own, doubled]
        return next((cls(flat, inputs) for inputs in options if attempt(flat.run, inputs) is not None), None)

    def taking_float32(self) -> FlatModule:
        """Return the float64 model wrapped to take float32 inputs, for one that cannot run in float32 itself."""
        flat = self.flat.with_inner(self.flat.inner)
        flat.widened = tuple(array.dtype == np.float64 for array in self.example.values())
        return flat

    def cases(self, usual: Sequence[Case]) -> list[Case]:
        """Return check cases that show what rounding to float32 loses.

        Each has inputs rounded to float32, and expects the outputs that the user's model gives for the unrounded
        inputs. The inputs are the example, and those of the `usual` cases with random digits added beyond float32's
        precision.
        """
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
    """Raise ParityError if the model needs float64, which OpenVINO does not compute in.

    `run` runs the torch model on float32 inputs, and its outputs must be within `tolerance` of the float64 ones in
    `cases`.
    """
    if not cases:
        return
    parity = check(run, cases, tolerance)
    if not parity.passed:
        told = f"The model needs float64, so nothing was written: {parity.worst}.\n{FLOAT64_ADVICE}"
        raise ParityError(told, parity)


def _rounded(inputs: Tensors) -> Tensors:
    return {name: array.astype(np.float32) if array.dtype == np.float64 else array for name, array in inputs.items()}
