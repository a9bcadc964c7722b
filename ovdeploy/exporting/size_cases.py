"""Chooses the sizes at which an export is checked: usual, odd, tiny and large ones, and any that take a branch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.exporting.free_axes import Axis, free_axes, resized
from ovdeploy.exporting.reference import Case, Extreme, Reference, Watch
from ovdeploy.exporting.size_log import Key, SizeLog, Use
from ovdeploy.signature import Array, Limit, Signature, format_shape

# A size for each free axis.
Point = tuple[int, ...]

# What all further sizes of one axis may cost together, in the elements that SizeLog counts.
_SWEEP_COST = 1 << 25
# What one size that takes another branch may cost.
_BRANCH_COST = 1 << 29
# The most runs that are spent on reaching other branches.
_MOST_BRANCH_RUNS = 32
# How many more random inputs are tried where the model took another branch.
_REPEATS = 6
_CANDIDATES = np.unique(np.r_[np.arange(1, 1 << 14), np.geomspace(1 << 14, 1 << 24, 1000).astype(int)])


class SizeCases:
    """Makes check cases by running the original model at other sizes of its free axes."""

    def __init__(self, reference: Reference, signature: Signature, example: Case, watch: Watch | None = None) -> None:
        self._reference = reference
        self._example = example
        self._watch = watch if example.log and (example.log.reads or example.log.loops) else None
        self._axes = free_axes(signature, example.inputs)
        self._origin: Point = tuple(axis.size for axis in self._axes)
        self._tried: dict[Point, Case | None] = {self._origin: example}
        self._usual: list[Point] = []
        # Beyond these lies a branch that would cost too much to check.
        self.unchecked: list[Limit] = []

    def usual(self, *, must_vary: bool) -> list[Case]:
        """Run the original with each free axis in turn at a size near the example's and at a far one, and return those
        cases.

        With `must_vary`, raise InputError if an axis should be free, but the model runs at no nearby size.
        """
        stuck = [n for n, axis in enumerate(self._axes) if not self._first(n, _near(axis))]
        for number, axis in enumerate(self._axes):
            is_image = self._example.inputs[axis.inputs[0]].ndim > 3
            if axis.index == 0:
                far_sizes = [1]
            elif is_image:
                far_sizes = [_prime_from(axis.size // 2), axis.size // 2]
            else:
                far_sizes = [384, 96]
            self._first(number, far_sizes)
        stuck = [number for number in stuck if not self._varies_with_others(number, stuck)]
        if stuck and not any(map(self._at, zip(*map(_near, self._axes), strict=True))) and must_vary:
            axis = self._axes[stuck[0]]
            raise InputError(
                f"Axis {axis.index} of '{axis.inputs[0]}' should be free, but the model itself runs at no other "
                f"size than {axis.size} that was tried. Give a fixed size in --input-shape."
            )
        self._usual = [point for point, case in self._tried.items() if case]
        return [case for point in self._usual[1:] if (case := self._tried[point])]

    def further(self) -> list[Case]:
        """Return cases at odd, tiny and large sizes, and at sizes that take another branch. Call `usual` first."""
        for number, axis in enumerate(self._axes):
            if not axis.is_batch:
                if not any(point[number] == _prime_from(point[number]) for point in self._usual):
                    self._first(number, [_prime_from(axis.size)])
                self._first(number, (size for size in (1, 2, 3, 4, 8, 16, 32, 64) if size <= axis.size))
            self._sweep(number)
        self._take_other_branches()
        cases = [
            self._with_extreme(point, case) for point, case in self._tried.items() if case and point not in self._usual
        ]
        return [*cases, *self._independent_axis_cases(), *self._repeated_cases()]

    def other_example(self) -> Case | None:
        """Return a case whose sizes take other branches than the example's, to trace in its place; None if none do."""
        point = self._origin
        for number, axis in enumerate(self._axes):
            cases = {p[number]: case for p, case in self._tried.items() if p == _moved(self._origin, number, p[number])}
            counts = {
                size: len({place for kind, place in case.differences if kind == "branch"})
                for size, case in cases.items()
                if case and size > 1
            }
            best = max(counts, key=lambda size: (counts[size], size > axis.size, -abs(size - axis.size)), default=0)
            if counts.get(best):
                point = _moved(point, number, best)
        return None if point == self._origin else self._at(point)

    def _varies_with_others(self, number: int, stuck: Sequence[int]) -> bool:
        """Return whether the model runs when the free axis with index `number` changes together with those `stuck` axes
        that have its size, as the batch does in an input and in a recurrent state. Each run is stored as a check case.
        """
        axis = self._axes[number]
        tied = [other for other in stuck if self._axes[other].size == axis.size]
        points = (
            tuple(size if other in tied else own for other, own in enumerate(self._origin))
            for size in _near(self._axes[tied[0]])
        )
        return any(map(self._at, points))

    def _sweep(self, number: int) -> None:
        """Run the model at more sizes of the free axis with index `number`, within a limit on cost, and store the
        cases.

        They catch a size that tracing turned into a constant in a way that the size log did not see.
        """
        axis = self._axes[number]
        line = self._line(self._origin, number)
        sizes = [1, 2, 3] if self._example.log else []
        if any(log.reads != line[axis.size].reads for log in line.values() if axis.size in line):
            large = [67, 263] if axis.is_batch else [1031, 4099]
            sizes += [axis.size - 1, axis.size + 1, 5, 7, *large]
            # Libraries read sizes at every layer, mostly to reshape.
            if not all(key[0].in_library for key in line[axis.size].reads):
                sizes += range(axis.size + 2, axis.size + 16)
        left: float = _SWEEP_COST
        for point in (_moved(self._origin, number, size) for size in sizes if size):
            if point in self._tried:
                continue
            cost = self._cost(point)
            if cost <= left:
                left -= cost
                self._at(point)

    def _take_other_branches(self) -> None:
        """Run the model at sizes that should take the Python branches which no run has taken yet, and store the cases.

        For each logged comparison or rounding of a size, it tries the nearest size that should change the outcome. Only
        one axis is changed at a time, because the batch axis may end up fixed.
        """
        most = len(self._tried) + _MOST_BRANCH_RUNS
        seen = set[Key]()
        # A branch that is taken for the first time may hold more.
        while True:
            logs = reversed(self._logs())
            new = {key: (point, use) for point, log in logs for key, use in log.uses.items() if key not in seen}
            if not new:
                return
            seen |= new.keys()
            for key, (point, use) in sorted(new.items(), key=lambda item: item[1][1].kind != "branch"):
                for number in range(len(self._axes)):
                    if len(self._tried) < most:
                        self._change_outcome(key, use, point, number)

    def _change_outcome(self, key: Key, use: Use, start: Point, number: int) -> None:
        axis = self._axes[number]
        size = start[number]
        # The estimate may be off, or the model may run only at multiples of its stride.
        for multiple in (1, 1, 1, 8, 32, axis.size):
            if any(log.uses.get(key, use).outcome != use.outcome for log in self._line(start, number).values()):
                return
            if len(self._line(start, number)) < 2 and start != self._origin:
                self._first(number, _near(dataclasses.replace(axis, size=size)), start)
            sizes = _sizes_that_change(use, self._line(start, number), size)
            options = (_moved(start, number, int(other)) for other in sizes[sizes % multiple == 0])
            point = next((option for option in options if option not in self._tried), None)
            if point is None:
                return
            if self._cost(point) > max(_BRANCH_COST, 4 * self._cost(self._origin)):
                if use.kind == "branch":
                    most = int(_CANDIDATES[_CANDIDATES.searchsorted(point[number]) - 1])
                    reason = f"a larger size takes another branch in {key[0]}, and was too costly to check"
                    self.unchecked += [Limit(name, axis.index, None, most, reason) for name in axis.inputs]
                return
            self._at(point)

    def _independent_axis_cases(self) -> Iterator[Case]:
        """Yield cases that resize only one of several inputs which have the same length in the example.

        A case is yielded only if the model's Python code takes another path on it, as with `if len(a) != len(b)`.
        """
        if self._example.log and self._example.log.has_own_branches:
            for axis in (axis for axis in self._axes if len(axis.inputs) > 1 and not axis.is_batch):
                for name in axis.inputs:
                    alone = dataclasses.replace(axis, inputs=(name,))
                    case = self._make({alone: _near(axis)[0]})
                    if case and case.differences:
                        yield case

    def _repeated_cases(self) -> Iterator[Case]:
        """Yield more random cases at sizes where the user's code took another branch, as a few may agree by chance."""
        differing = [(p, case) for p, case in self._tried.items() if case and case.differences]
        affordable = sorted(
            (pair for pair in differing if self._cost(pair[0]) <= _SWEEP_COST / _REPEATS), key=lambda pair: pair[0]
        )
        # The further past a threshold, the more the two ways differ.
        largest = {found: case for _, case in affordable for found in case.differences if not found.place.in_library}
        for case in {id(case): case for case in largest.values()}.values():
            for number in range(2, 2 + _REPEATS):
                if other := self._reference.widened(f"{case.name} (try {number})", case.inputs):
                    yield dataclasses.replace(other, differences=case.differences)

    def _with_extreme(self, point: Point, case: Case) -> Case:
        """Return the case, marked as extreme if one axis has a size far from the usual ones. `point` holds the axes'
        sizes.

        A mismatch on an extreme case limits that axis instead of failing the export. A case that takes another branch
        in the user's own code is not marked, since that code can be mended.
        """
        moved = [number for number, size in enumerate(point) if size != self._origin[number]]
        number = moved[0]
        axis = self._axes[moved[0]]
        if len(moved) > 1 or axis.is_batch or not all(place.in_library for _, place in case.differences):
            return case
        usual = [axis.size // 2, axis.size * 2, *(point[number] for point in self._usual)]
        if min(usual) <= point[number] <= max(usual):
            return case
        nearest = min((point[number] for point in self._usual), key=lambda size: abs(size - point[number]))

        def remake(size: int) -> Case | None:
            return self._at(_moved(point, number, size))

        extreme = Extreme(axis.inputs, axis.index, value=point[number], usual=nearest, remake=remake, step=axis.step)
        return dataclasses.replace(case, extreme=extreme)

    def _logs(self) -> list[tuple[Point, SizeLog]]:
        return [(point, case.log) for point, case in self._tried.items() if case and case.log]

    def _line(self, through: Point, number: int) -> dict[int, SizeLog]:
        """Return the size logs of the runs so far that vary only the free axis with index `number`, keyed by that
        axis's size.

        `through` gives the sizes that all other free axes must have.
        """
        return {p[number]: log for p, log in self._logs() if p == _moved(through, number, p[number])}

    def _cost(self, point: Point) -> float:
        log = self._example.log
        assert log
        cost = float(log.activations)
        for number, axis in enumerate(self._axes):
            line = self._line(self._origin, number)
            largest = max(line)
            ratio = point[number] / axis.size
            if ratio <= 1 or largest == axis.size:
                cost *= ratio
                continue
            growth = max(line[largest].activations / max(log.activations, 1), 1)
            # Attention grows faster than its input.
            power = max(math.log(growth) / math.log(largest / axis.size), 1)
            cost *= growth * (point[number] / largest) ** power
        return cost + log.weights

    def _first(self, number: int, sizes: Iterable[int], start: Point | None = None) -> bool:
        """Run the model with the free axis of index `number` at each of `sizes`, until one works. Return whether one
        did.

        The other axes have the sizes in `start`, or else the example's. Each run is stored as a check case.
        """
        taken = (self._axes[number].nearest_size(size) for size in sizes if size)
        return any(self._at(_moved(start or self._origin, number, size)) for size in taken)

    def _at(self, point: Point) -> Case | None:
        if point not in self._tried:
            self._tried[point] = self._make(dict(zip(self._axes, point, strict=True)))
        return self._tried[point]

    def _make(self, sizes: Mapping[Axis, int]) -> Case | None:
        if any((size - axis.size) % axis.step for axis, size in sizes.items()):
            return None
        for inputs in resized(self._example.inputs, sizes):
            shapes = ", ".join(format_shape(array.shape) for array in inputs.values())
            case = self._reference.varied(f"an input of shape {shapes}", inputs, self._watch)
            if case:
                differences = case.log.differences(self._example.log) if case.log and self._example.log else ()
                return dataclasses.replace(case, differences=tuple(differences))
        return None


def _near(axis: Axis) -> list[int]:
    if axis.index == 0:
        step = 1
    elif axis.size < 32:
        step = 3
    else:
        step = 32
    sizes = (axis.size + max(step, axis.step), axis.size * 2, axis.size // 2 or 2, axis.size - 1 or 2)
    return [axis.nearest_size(size) for size in sizes]


def _prime_from(size: int) -> int:
    size = max(size, 3)
    while any(size % factor == 0 for factor in range(2, math.isqrt(size) + 1)):
        size += 1
    return size


def _moved(point: Point, number: int, size: int) -> Point:
    return (*point[:number], size, *point[number + 1 :])


def _sizes_that_change(use: Use, line: Mapping[int, SizeLog], start: int) -> Array:
    """Return the sizes of an input axis at which `use`, a logged comparison or rounding, should have another outcome.

    Those nearest to the size `start` come first. `line` holds the logs of earlier runs by that axis's size, from which
    the sizes of the tensors inside the model are estimated.
    """
    known = {key: {n: line[n].reads[key] for n in sorted(line) if key in line[n].reads} for key in use.formula.reads}
    if all(len(set(values.values())) == 1 for values in known.values()):
        return _CANDIDATES[:0]
    try:
        with np.errstate(all="ignore"):
            outcomes = use.formula.evaluate({key: _interpolated(values) for key, values in known.items()})
    except (ValueError, TypeError, OverflowError):
        return _CANDIDATES[:0]
    sizes: Array = _CANDIDATES[outcomes != use.outcome]
    return sizes[np.argsort(np.abs(sizes - start), kind="stable")]


def _interpolated(values: Mapping[int, int]) -> Array:
    sizes = list(values)
    reads = list(values.values())
    slope = (reads[-1] - reads[0]) / max(sizes[-1] - sizes[0], 1)
    outside = _CANDIDATES - _CANDIDATES.clip(sizes[0], sizes[-1])
    estimates: Array = np.rint(np.interp(_CANDIDATES, sizes, reads) + slope * outside).astype(np.int64)
    return estimates
