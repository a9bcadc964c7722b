"""The inputs on which an export is checked. Tracing freezes branches and sizes, so one input proves little."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.data.dataset import stack
from ovdeploy.errors import InputError
from ovdeploy.exporting.image_input import from_pixels, to_pixels
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.examples import made_up
from ovdeploy.signature import Array, Signature, Tensors, format_shape
from ovdeploy.tasks.samples import Sample

# Scale and shift. Together they send most branches on a value's sign or size the other way.
_STRESSES = ((-1, 0), (0, 0), (0.01, 0), (30, 0), (1, 5), (1, -5))


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Tensors
    expected: Tensors


class CaseMaker:
    def __init__(self, run: Run, signature: Signature, example: Tensors, embedded: ImagePreprocessing | None) -> None:
        self._run, self._signature, self._example, self._embedded = run, signature, example, embedded
        self._rng = np.random.default_rng(1)

    def make(self, samples: Sequence[Sample], *, stress: bool, outputs: Tensors | None = None) -> list[Case]:
        """`outputs` are those of the example, where they are known already."""
        known = outputs is not None and not self._embedded
        cases = [
            Case("the example", self._example, outputs)
            if known and outputs
            else self._case("the example", self._example)
        ]
        cases.append(self._varied("another input", self._example))
        for number, sample in enumerate(samples, 1):
            cases.append(self._case(f"sample {number} of the data", stack([sample], self._signature.fixed_batch)))
        for scale, shift in _STRESSES if stress else ():
            moved = {
                n: a * np.float32(scale) + np.float32(shift) if a.dtype.kind == "f" else a
                for n, a in self._example.items()
            }
            cases.append(self._case(f"the example times {scale} plus {shift}", moved))
        cases += self._other_sizes()
        usable = [case for case in cases if case and _is_informative(case.expected)]
        if not usable:
            raise InputError(
                "The model gives only NaN or infinity on every input tried, so an export cannot be checked. "
                "Check the weights, or give a realistic --example or --data."
            )
        return usable

    def _case(self, name: str, inputs: Tensors) -> Case | None:
        if self._embedded:
            inputs = {
                key: from_pixels(to_pixels(array, self._embedded), self._embedded) for key, array in inputs.items()
            }
        expected = attempt(self._run, inputs)
        return None if expected is None else Case(name, inputs, expected)

    def _varied(self, name: str, like: Tensors) -> Case | None:
        """New values in the shapes of `like`. Integers may have rules, such as sorted lengths, so fall back."""
        specs = {spec.name: spec for spec in self._signature.inputs}
        fresh = {
            key: self._floats(a) if a.dtype.kind == "f" else made_up(specs[key], a.shape, self._rng)
            for key, a in like.items()
        }
        for inputs in (fresh, {key: fresh[key] if array.dtype.kind == "f" else array for key, array in like.items()}):
            case = self._case(name, inputs)
            if case and _is_informative(case.expected):
                return case
        return case

    def _floats(self, like: Array) -> Array:
        """Values like the example's own, since a model may only make sense in their range."""
        if like.size < 2 or not like.std() > 0:
            return self._rng.standard_normal(like.shape).astype(like.dtype)
        return self._rng.choice(like.ravel(), like.shape)

    def _other_sizes(self) -> Iterator[Case | None]:
        """A second size on each free axis. Axes at one position with one size, as of ids and mask, move together."""
        groups: dict[tuple[int, int], list[str]] = defaultdict(list)
        for spec in self._signature.inputs:
            for axis in (axis for axis, size in enumerate(spec.shape) if size is None):
                groups[axis, self._example[spec.name].shape[axis]].append(spec.name)
        alone = {key: self._resized({key: names}) for key, names in groups.items()}
        yield from alone.values()
        # A branch on a size may lie further off, as where a long text is cut.
        for (axis, size), names in groups.items():
            is_image = self._example[names[0]].ndim > 3
            far = [1] if axis == 0 else [size // 2] if is_image else [384, 96]
            yield self._resized({(axis, size): names}, [other for other in far if other not in (0, size)])
        stuck = [key for key, case in alone.items() if case is None]
        if stuck:
            case = self._resized(groups)
            if case is None:
                axis, size = stuck[0]
                raise InputError(
                    f"Axis {axis} of '{groups[stuck[0]][0]}' should be free, but the model itself runs at no other "
                    f"size than {size} that was tried. Give a fixed size in --input-shape."
                )
            yield case

    def _resized(self, groups: dict[tuple[int, int], list[str]], sizes: Sequence[int] | None = None) -> Case | None:
        """The first of some other sizes at which the model runs."""
        for step in range(4 if sizes is None else len(sizes)):
            inputs = dict(self._example)
            for (axis, size), names in groups.items():
                other = (size + (1 if axis == 0 else 3 if size < 32 else 32), size * 2, size // 2, size - 1)[step] or 2
                other = other if sizes is None else sizes[step]
                inputs |= {name: inputs[name].take(np.arange(other), axis, mode="wrap") for name in names}
            shapes = ", ".join(format_shape(array.shape) for array in inputs.values())
            if case := self._varied(f"an input of shape {shapes}", inputs):
                return case
        return None


def _is_informative(outputs: Tensors) -> bool:
    return all(array.size == 0 or np.isfinite(array).any() for array in outputs.values())
