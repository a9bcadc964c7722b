"""Orders the combinations of reductions from mild to strong, and picks the next one to try."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ovdeploy.compression.reductions.reducer import Level, Reduction

# The share of the multiply-adds that the first trial keeps; and that each keeps of the last, until one misses.
_FIRST_WORK, _FURTHER_WORK = 0.75, 0.8
# Points that are closer than this hardly differ in speed.
_LEAST_STEP = 0.95
_LEAST_WORK = 0.2

Levels = Mapping[str, Iterator[Level]]


@dataclass(frozen=True)
class Point:
    reduction: Reduction
    work: float


class ReductionPath:
    """Each point takes one reduction a level further: the one that adds the least distance for the work it saves.

    Distances are taken to add up, and shares of the work to multiply, so that no combination has to be measured.
    A level is measured only when the path gets that far.
    """

    def __init__(self, levels: Levels, has_time: Callable[[], bool], otherwise: Levels | None = None) -> None:
        """`otherwise` is for a model to which none of `levels` applies."""

        def points() -> Iterator[Point]:
            yield from _walk(levels, has_time)
            yield from () if self._points else _walk(otherwise or {}, has_time)

        self._points, self._more = list[Point](), points()

    def next_point(self, outcomes: Mapping[Reduction, bool]) -> Reduction | None:
        """Bisects between the strongest that passed and the next that missed. `outcomes` has what was tried."""
        low, high = self._bounds(outcomes)
        if high is None:
            wanted = self._points[low].work * _FURTHER_WORK if low >= 0 else _FIRST_WORK
            self._extend(lambda: bool(self._points) and self._points[-1].work <= wanted)
            # The path may be known only now, as after --resume.
            if self._bounds(outcomes) != (low, None):
                return self.next_point(outcomes)
            beyond = self._points[low + 1 :]
            return min(beyond, key=lambda point: abs(point.work - wanted)).reduction if beyond else None
        return self._points[(low + high) // 2].reduction if high - low > 1 else None

    def first_miss(self, outcomes: Mapping[Reduction, bool]) -> Reduction | None:
        """The point after the strongest that passed."""
        low, _ = self._bounds(outcomes)
        self._extend(lambda: len(self._points) > low + 1)
        return next((point.reduction for point in self._points[low + 1 :]), None)

    def halfway_to(self, reduction: Reduction, outcomes: Mapping[Reduction, bool]) -> Reduction | None:
        """From the strongest point before it that was tried. None where no point lies between them."""
        points = [point.reduction for point in self._points]
        before = points[: points.index(reduction)] if reduction in points else []
        low = max((index for index, point in enumerate(before) if point in outcomes), default=-1)
        return before[(low + len(before)) // 2] if len(before) - low > 1 else None

    def _bounds(self, outcomes: Mapping[Reduction, bool]) -> tuple[int, int | None]:
        known = [outcomes.get(point.reduction) for point in self._points]
        low = max((index for index, passed in enumerate(known) if passed), default=-1)
        return low, next((index for index, passed in enumerate(known) if passed is False and index > low), None)

    def _extend(self, is_enough: Callable[[], bool]) -> None:
        while not is_enough() and (point := next(self._more, None)):
            self._points.append(point)


def _walk(levels: Levels, has_time: Callable[[], bool]) -> Iterator[Point]:
    reached = dict.fromkeys(levels, Level(0, 1.0, 0.0))
    ahead: dict[str, Level | None] = {}
    reduction, last = Reduction(), 1.0

    def price(name: str) -> float:
        level = ahead[name]
        assert level is not None
        return (level.distance - reached[name].distance) / math.log(reached[name].work / level.work)

    while last > _LEAST_WORK:
        for name in (name for name in levels if name not in ahead):
            if not has_time():
                return
            ahead[name] = next((level for level in levels[name] if level.work < reached[name].work), None)
        if not (offered := [name for name, level in ahead.items() if level and math.isfinite(level.distance)]):
            return
        name = min(offered, key=price)
        reached[name] = ahead.pop(name) or reached[name]
        reduction = dataclasses.replace(reduction, **{name: reached[name].value})
        if (work := math.prod(level.work for level in reached.values())) <= last * _LEAST_STEP:
            last = work
            yield Point(reduction, work)
