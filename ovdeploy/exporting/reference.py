"""Runs the original model on each input of an export's check, to find the outputs that are expected."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovdeploy.evaluation.parity import NEAR_ZERO
from ovdeploy.exporting.pixels import from_pixels, to_pixels
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.exporting.size_log import Difference, SizeLog
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Array, Tensors

# A run that also logs what Python does with sizes. It gives None where the model fails.
Watch = Callable[[Tensors], tuple[Tensors, SizeLog] | None]
# Rounding is measured by moving each input value by this share.
_NUDGE = 2.0**-22
# How many times the inputs are moved.
_NUDGES = 3
# An export may be off by this multiple of the rounding that was measured.
_MARGIN = 4
# Of the largest input value: about a tenth of an INT8 step.
_PART_OF_A_STEP = 1e-3


@dataclass(frozen=True)
class Extreme:
    """Marks a check case whose input has a size or value far from the example's.

    If the export is wrong on such a case, it does not fail, but gets a limit that refuses those inputs. `value` is that
    size of `axis`, or that value, in the named `inputs`.
    """

    inputs: tuple[str, ...]
    # None for the inputs' values.
    axis: int | None
    value: int
    # The nearest size or value that the export must take.
    usual: int
    # The same case at another size.
    remake: Callable[[int], Case | None] = lambda _: None
    # The distance between the sizes that the model takes.
    step: int = 1


@dataclass(frozen=True)
class Case:
    """One input on which an export is checked, with the outputs that the original model gives for it."""

    name: str
    inputs: Tensors
    expected: Tensors
    log: SizeLog | None = None
    # The lines at which the model's Python went another way than on the example.
    differences: tuple[Difference, ...] = ()
    extreme: Extreme | None = None
    # Given the tolerance, the error that the original's own rounding explains. It takes several more runs.
    noise: Callable[[float], Tensors] | None = None
    # The same without its cap, for an input on which the original itself is unstable.
    instability: Callable[[], Tensors] | None = None
    # For a quantized original: each output's RMS change when a few of the inputs round the other way.
    scatter: Callable[[], dict[str, float]] | None = None

    @property
    def is_informative(self) -> bool:
        return all(array.size == 0 or np.isfinite(array).any() for array in self.expected.values())


class Reference:
    """Makes check cases by running the original model, and measures how much its own rounding moves its outputs.

    `with_nudged_weights` takes a seed, and returns a function that runs the original with its weights moved by a
    rounding error. It is for inputs that hold no floats to move.
    """

    def __init__(
        self, run: Run, embedded: ImagePreprocessing | None, with_nudged_weights: Callable[[int], Run] | None = None
    ) -> None:
        self.run = run
        self._with_nudged_weights = with_nudged_weights
        self.embedded = embedded
        self.rng = np.random.default_rng(1)
        # Each output's largest value in each case.
        self._largest: dict[str, list[float]] = defaultdict(list)

    def case(self, name: str, inputs: Tensors, watch: Watch | None = None) -> Case | None:
        """Run the original on `inputs` and return them as a check case, or None if it fails on them."""
        if self.embedded:
            inputs = {key: from_pixels(to_pixels(array, self.embedded), self.embedded) for key, array in inputs.items()}
        watched = watch(inputs) if watch else None
        expected, log = watched or (attempt(self.run, inputs), None)
        return None if expected is None else self.known(name, inputs, expected, log)

    def known(self, name: str, inputs: Tensors, expected: Tensors, log: SizeLog | None = None) -> Case:
        for key, array in expected.items():
            self._largest[key].append(float(_sizes(array).max(initial=0)))
        changes = functools.cache(lambda: self.rounding(inputs, expected))
        return Case(
            name,
            inputs,
            expected,
            log,
            noise=functools.cache(lambda tolerance: self._noise(changes(), expected, tolerance)),
            instability=lambda: _explained(changes(), expected),
            scatter=functools.cache(lambda: self._scatter(inputs, expected)),
        )

    def varied(self, name: str, like: Tensors, watch: Watch | None = None) -> Case | None:
        """Return a check case of random inputs with the shapes and ranges of `like`, or None if the model fails on
        them.

        If the model fails or gives only NaN with random integer inputs, it is tried again with the integers of `like`.
        """
        floats = like | {key: self._floats(array) for key, array in like.items() if array.dtype.kind == "f"}
        integers = {key: self._integers(array) for key, array in like.items() if array.dtype.kind != "f"}
        case = self.case(name, floats | integers, watch)
        return self.case(name, floats, watch) if integers and not (case and case.is_informative) else case

    def widened(self, name: str, like: Tensors) -> Case | None:
        """Return a check case of random inputs shaped as `like`, whose ids go up to four times the largest id in
        `like`.

        If the model fails on those, the ids stay in the range of `like`. Return None if it fails then too.
        """
        ids = {key: a for key, a in like.items() if a.dtype.kind == "i" and a.ndim > 1 and a.size and not is_mask(a)}
        wider = {
            key: self.between(a, int(a.min()), min(4 * abs(int(a.max())), np.iinfo(a.dtype).max))
            for key, a in ids.items()
        }
        return self.varied(name, like | wider) or self.varied(name, like)

    def between(self, like: Array, low: int, high: int) -> Array:
        """Return random integers from `low` to `high` inclusive, with the shape and type of `like`.

        If `like` is a vector of offsets, which rise from 0, so is the result. If it is a vector in descending order, as
        sorted lengths are, so is the result.
        """
        values = self.rng.integers(low, high, like.shape, endpoint=True).astype(like.dtype)
        if are_offsets(like):
            return np.concatenate([like[:1], np.sort(values[1:])])
        return np.sort(values)[::-1].copy() if like.ndim == 1 and (like[:-1] >= like[1:]).all() else values

    def rounding(self, inputs: Tensors, expected: Tensors) -> Tensors:
        """Return, for each output, how much each value changes when the float inputs change by a rounding error.

        If no input can be moved so, the weights are. `expected` holds the original's outputs for `inputs`. Return {}
        if the model's outputs differ from run to run anyway.
        """
        rng = np.random.default_rng(0)
        floats = {key: array for key, array in inputs.items() if array.dtype.kind == "f"}

        def changes(found: Tensors | None) -> Tensors:
            alike = (key for key, array in (found or {}).items() if array.shape == expected[key].shape)
            return {key: _sizes(found[key].astype(float) - expected[key]) for key in alike} if found else {}

        def moved(seed: int) -> Tensors | None:
            others = {key: nudged(array, rng) for key, array in floats.items()}
            if self._with_nudged_weights and all(np.array_equal(others[key], floats[key]) for key in floats):
                weights = self._with_nudged_weights
                return attempt(lambda feed: weights(seed)(feed), inputs)
            return attempt(self.run, inputs | others)

        with np.errstate(invalid="ignore"):
            if any(change.any() for change in changes(attempt(self.run, inputs)).values()):
                return {}
            runs = [changes(moved(seed)) for seed in range(_NUDGES)]
        return {key: np.max([run[key] for run in runs], 0) for key in expected if all(key in run for run in runs)}

    def _noise(self, changes: Tensors, expected: Tensors, tolerance: float) -> Tensors:
        noise = {}
        for key, change in changes.items():
            if expected[key].dtype.kind != "f":
                # A near tie, as in an argmax.
                is_rare = np.count_nonzero(change) <= change.size / 100
                noise[key] = change if is_rare else np.zeros_like(change)
        for key, explained in _explained(changes, expected).items():
            # An output with few values may be near zero by chance in one case.
            by_chance = tolerance * NEAR_ZERO * min(float(np.median(self._largest[key])), 1)
            most = tolerance * max(float(np.median(_sizes(expected[key]))), 1)
            noise[key] = np.minimum(explained, most) + by_chance
        return noise

    def _scatter(self, inputs: Tensors, expected: Tensors) -> dict[str, float]:
        rng = np.random.default_rng(0)
        floats = {key: a for key, a in inputs.items() if a.dtype.kind == "f" and a.size}
        steps = {key: _PART_OF_A_STEP * np.abs(a).max() * rng.uniform(-1, 1, a.shape) for key, a in floats.items()}
        moved = attempt(self.run, inputs | {key: np.asarray(a + steps[key], a.dtype) for key, a in floats.items()})
        return {
            key: float(np.sqrt(np.mean(np.square(_sizes(array - expected[key])))))
            for key, array in (moved or {}).items()
            if array.dtype.kind == "f" and array.size and array.shape == expected[key].shape
        }

    def _floats(self, like: Array) -> Array:
        """Return random floats with the shape and distribution of `like`, since a model may only work in that range."""
        if like.size < 2 or not like.std() > 0:
            return self.rng.standard_normal(like.shape).astype(like.dtype)
        pool = np.sort(like.ravel()[:: like.size // 4096 | 1])
        if not (pool % 1).any() or len(np.unique(pool)) < 0.9 * len(pool):
            return self.rng.choice(like.ravel(), like.shape)
        # Repeating a value would make ties, which each runtime sorts in its own way.
        places = self.rng.uniform(0, len(pool) - 1, like.shape)
        below = places.astype(int)
        return np.asarray(pool[below] + np.diff(pool)[below] * (places - below), like.dtype)

    def _integers(self, like: Array) -> Array:
        values = self.between(like, int(like.min()), int(like.max())) if like.size else like
        if is_mask(like):
            # A row that is masked from its start has no defined attention.
            values[..., 0] = like[..., 0]
        return values


def nudged(array: Array, rng: np.random.Generator) -> Array:
    """Return a float array with each value moved by a rounding error, except whole numbers that may be counts or ids.

    The whole numbers of an image are pixels. They move only away from zero, so that a cast to integers keeps them.
    """
    signs = rng.choice((-1, 1), array.shape)
    is_whole = array % 1 == 0
    are_pixels = array.ndim > 2 and np.abs(array).max(initial=0) > 1
    return np.asarray(array * (1 + _NUDGE * np.where(is_whole, are_pixels & (signs > 0), signs)), array.dtype)


def _explained(changes: Tensors, expected: Tensors) -> Tensors:
    """Return the error in each float output that is explained by the `changes` which rounding makes in the original."""
    return {
        key: _MARGIN * _largest_nearby(change, _sizes(expected[key]))
        for key, change in changes.items()
        if expected[key].dtype.kind == "f" and change.size
    }


def _sizes(array: Array) -> Array:
    return np.asarray(np.nan_to_num(np.abs(array.astype(np.float64)), posinf=0))


def _largest_nearby(change: Array, sizes: Array) -> Array:
    """Return, for each output value, the largest `change` among all values whose magnitude is at most 30 times its own.

    `sizes` holds the values' magnitudes, and `change` how far rounding moved each. A single value's own change is too
    erratic to estimate its rounding error from.
    """
    order = np.argsort(sizes, axis=None)
    ends = sizes.ravel()[order].searchsorted(30 * sizes, "right")
    return np.asarray(np.maximum.accumulate(change.ravel()[order])[ends - 1])


def is_mask(array: Array) -> bool:
    return (array.ndim > 1 or (array.ndim == 1 and array.dtype == bool)) and array.size > 0 and _is_binary(array)


def are_offsets(array: Array) -> bool:
    is_from_zero = array.ndim == 1 and array.dtype != bool and array[:1].tolist() == [0]
    return is_from_zero and bool((array[:-1] <= array[1:]).all())


def _is_binary(array: Array) -> bool:
    return bool(((array == 0) | (array == 1)).all())
