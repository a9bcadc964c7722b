"""The sizes at which an export is checked: usual, odd, tiny and large ones, and those that take another branch."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.exporting.reference import Case, Extreme, Reference, Watch
from ovdeploy.exporting.size_log import Key, SizeLog, Use
from ovdeploy.signature import Array, Limit, Signature, Tensors, format_shape

# A size for each free axis.
Point = tuple[int, ...]

# In the elements that SizeLog counts: all further sizes of one axis, and one size that takes another branch.
_SWEEP_COST, _BRANCH_COST = 1 << 25, 1 << 29
_MOST_BRANCH_RUNS, _REPEATS = 32, 6
_CANDIDATES = np.unique(np.r_[np.arange(1, 1 << 14), np.geomspace(1 << 14, 1 << 24, 1000).astype(int)])


@dataclass(frozen=True)
class Axis:
    """A free axis. Those at one position with one size, as of ids and their mask, count as one."""

    index: int
    size: int
    inputs: tuple[str, ...]
    is_batch: bool


class SizeCases:
    def __init__(self, reference: Reference, signature: Signature, example: Case, watch: Watch | None = None) -> None:
        self._reference, self._example = reference, example
        self._watch = watch if example.log and (example.log.reads or example.log.loops) else None
        groups: dict[tuple[int, int], list[str]] = defaultdict(list)
        for spec in signature.inputs:
            for axis in (axis for axis, size in enumerate(spec.shape) if size is None):
                groups[axis, example.inputs[spec.name].shape[axis]].append(spec.name)
        batch = {(spec.batch_axis, spec.name) for spec in signature.inputs}
        self._axes = [Axis(*key, tuple(names), (key[0], names[0]) in batch) for key, names in groups.items()]
        self._origin: Point = tuple(axis.size for axis in self._axes)
        self._tried: dict[Point, Case | None] = {self._origin: example}
        self._usual: list[Point] = []
        # Beyond these lies a branch that would cost too much to check.
        self.unchecked: list[Limit] = []

    def usual(self) -> list[Case]:
        """On each axis by itself, a size near the example's and one far from it."""
        stuck = [n for n, axis in enumerate(self._axes) if not self._first(n, _near(axis))]
        for number, axis in enumerate(self._axes):
            is_image = self._example.inputs[axis.inputs[0]].ndim > 3
            half = axis.size // 2
            self._first(number, [1] if axis.index == 0 else [_prime_from(half), half] if is_image else [384, 96])
        if stuck and not any(map(self._at, zip(*map(_near, self._axes), strict=True))):
            axis = self._axes[stuck[0]]
            raise InputError(
                f"Axis {axis.index} of '{axis.inputs[0]}' should be free, but the model itself runs at no other "
                f"size than {axis.size} that was tried. Give a fixed size in --input-shape."
            )
        self._usual = [point for point, case in self._tried.items() if case]
        return [case for point in self._usual[1:] if (case := self._tried[point])]

    def further(self) -> list[Case]:
        """The rest, after `usual`."""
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
        """An input that takes the other way at the branches on each axis. That way may be the general one."""
        point = self._origin
        for number, axis in enumerate(self._axes):
            cases = {p[number]: case for p, case in self._tried.items() if p == _moved(self._origin, number, p[number])}
            counts = {
                size: len({place for kind, place in case.differences if kind == "branch"})
                for size, case in cases.items()
                if case and size > 1
            }
            best = max(counts, key=lambda size: (counts[size], size > axis.size, -abs(size - axis.size)), default=0)
            point = _moved(point, number, best) if counts.get(best) else point
        return None if point == self._origin else self._at(point)

    def _sweep(self, number: int) -> None:
        """More sizes where the model is quick. Its Python can freeze a size in ways that the log does not show."""
        axis, line = self._axes[number], self._line(self._origin, number)
        sizes = [1, 2, 3] if self._example.log else []
        if any(log.reads != line[axis.size].reads for log in line.values() if axis.size in line):
            large = [67, 263] if axis.is_batch else [1031, 4099]
            sizes += [axis.size - 1, axis.size + 1, 5, 7, *large]
            # Libraries read sizes at every layer, mostly to reshape.
            if not all(key[0].in_library for key in line[axis.size].reads):
                sizes += range(axis.size + 2, axis.size + 16)
        left: float = _SWEEP_COST
        for point in (_moved(self._origin, number, size) for size in sizes if size):
            if point not in self._tried and (cost := self._cost(point)) <= left:
                left -= cost
                self._at(point)

    def _take_other_branches(self) -> None:
        """For each use of a size that has had one outcome only, try the nearest size that should give another.

        Each axis does so by itself, because the batch axis may end up fixed.
        """
        most, seen = len(self._tried) + _MOST_BRANCH_RUNS, set[Key]()
        # A branch that is taken for the first time may hold more.
        while new := {k: (p, use) for p, log in reversed(self._logs()) for k, use in log.uses.items() if k not in seen}:
            seen |= new.keys()
            for key, (point, use) in sorted(new.items(), key=lambda item: item[1][1].kind != "branch"):
                for number in range(len(self._axes)):
                    if len(self._tried) < most:
                        self._change_outcome(key, use, point, number)

    def _change_outcome(self, key: Key, use: Use, start: Point, number: int) -> None:
        axis, size = self._axes[number], start[number]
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
        """Inputs that share a size in the example need not, where the model's own code compares sizes."""
        if self._example.log and self._example.log.has_own_branches:
            for axis in (axis for axis in self._axes if len(axis.inputs) > 1 and not axis.is_batch):
                for name in axis.inputs:
                    alone = dataclasses.replace(axis, inputs=(name,))
                    if (case := self._make({alone: _near(axis)[0]})) and case.differences:
                        yield case

    def _repeated_cases(self) -> Iterator[Case]:
        """More values where the user's code went another way, since the two ways may agree on a few by chance."""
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
        """A branch in the user's own code can be mended, so it is no reason to limit an axis."""
        moved = [number for number, size in enumerate(point) if size != self._origin[number]]
        number, axis = moved[0], self._axes[moved[0]]
        if len(moved) > 1 or axis.is_batch or not all(place.in_library for _, place in case.differences):
            return case
        usual = [axis.size // 2, axis.size * 2, *(point[number] for point in self._usual)]
        if min(usual) <= point[number] <= max(usual):
            return case
        nearest = min((point[number] for point in self._usual), key=lambda size: abs(size - point[number]))

        def remake(size: int) -> Case | None:
            return self._at(_moved(point, number, size))

        return dataclasses.replace(case, extreme=Extreme(axis.inputs, axis.index, point[number], nearest, remake))

    def _logs(self) -> list[tuple[Point, SizeLog]]:
        return [(point, case.log) for point, case in self._tried.items() if case and case.log]

    def _line(self, through: Point, number: int) -> dict[int, SizeLog]:
        """The logs of the runs that differ from `through` on one axis alone, by their size there."""
        return {p[number]: log for p, log in self._logs() if p == _moved(through, number, p[number])}

    def _cost(self, point: Point) -> float:
        log = self._example.log
        assert log
        cost = float(log.activations)
        for number, axis in enumerate(self._axes):
            line = self._line(self._origin, number)
            largest, ratio = max(line), point[number] / axis.size
            if ratio <= 1 or largest == axis.size:
                cost *= ratio
                continue
            growth = max(line[largest].activations / max(log.activations, 1), 1)
            # Attention grows faster than its input.
            power = max(math.log(growth) / math.log(largest / axis.size), 1)
            cost *= growth * (point[number] / largest) ** power
        return cost + log.weights

    def _first(self, number: int, sizes: Iterable[int], start: Point | None = None) -> bool:
        """Try sizes on one axis until the model runs."""
        return any(self._at(_moved(start or self._origin, number, size)) for size in sizes if size)

    def _at(self, point: Point) -> Case | None:
        if point not in self._tried:
            self._tried[point] = self._make(dict(zip(self._axes, point, strict=True)))
        return self._tried[point]

    def _make(self, sizes: Mapping[Axis, int]) -> Case | None:
        for inputs in _resized(self._example.inputs, sizes):
            shapes = ", ".join(format_shape(array.shape) for array in inputs.values())
            if case := self._reference.varied(f"an input of shape {shapes}", inputs, self._watch):
                differences = case.log.differences(self._example.log) if case.log and self._example.log else ()
                return dataclasses.replace(case, differences=tuple(differences))
        return None


def _near(axis: Axis) -> list[int]:
    step = 1 if axis.index == 0 else 3 if axis.size < 32 else 32
    return [axis.size + step, axis.size * 2, axis.size // 2 or 2, axis.size - 1 or 2]


def _prime_from(size: int) -> int:
    size = max(size, 3)
    while any(size % factor == 0 for factor in range(2, math.isqrt(size) + 1)):
        size += 1
    return size


def _moved(point: Point, number: int, size: int) -> Point:
    return (*point[:number], size, *point[number + 1 :])


def _resized(example: Tensors, sizes: Mapping[Axis, int]) -> Iterator[Tensors]:
    """The example at other sizes: with its lengths and offsets in proportion, then as they are if they still fit."""
    inputs, scaled, has_shrunk = dict(example), dict[str, float](), False
    for axis, size in ((axis, size) for axis, size in sizes.items() if size != axis.size):
        # Rows stay in their order, as they may be sorted by length.
        rows = np.arange(size) * axis.size // size if axis.index == 0 else np.arange(size) % axis.size
        inputs |= {name: inputs[name].take(rows, axis.index) for name in axis.inputs}
        for name, array in example.items() if not axis.is_batch else ():
            if name not in axis.inputs and array.dtype.kind in "iu" and array.ndim < 2 and (array <= axis.size).all():
                scaled[name] = min(scaled.get(name, math.inf), size / axis.size)
                has_shrunk |= size < array.max(initial=0)
    if scaled:
        yield inputs | {n: np.asarray(np.ceil(inputs[n] * by - 1e-9), inputs[n].dtype) for n, by in scaled.items()}
    if not has_shrunk:
        yield inputs


def _sizes_that_change(use: Use, line: Mapping[int, SizeLog], start: int) -> Array:
    """The sizes that should give `use` another outcome, nearest first. What it reads is interpolated between runs."""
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
    sizes, reads = list(values), list(values.values())
    slope = (reads[-1] - reads[0]) / max(sizes[-1] - sizes[0], 1)
    outside = _CANDIDATES - _CANDIDATES.clip(sizes[0], sizes[-1])
    estimates: Array = np.rint(np.interp(_CANDIDATES, sizes, reads) + slope * outside).astype(np.int64)
    return estimates
