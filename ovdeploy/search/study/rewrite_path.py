"""Orders the combinations of rewrites from mild to strong, and picks the next one to try."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovdeploy.transforms.base import Recipe
from ovdeploy.transforms.measuring import Level
from ovdeploy.transforms.registry import recipe_of

# The share of the multiply-adds that the first trial keeps.
_FIRST_WORK = 0.75
# The share of the last trial's multiply-adds that the next one keeps, until one misses.
_FURTHER_WORK = 0.8
# Points whose work is in a ratio above this hardly differ in speed.
_LEAST_STEP = 0.95
# The path ends once no more than this share of the multiply-adds is left.
_LEAST_WORK = 0.2

# For each rewrite, its levels from mild to strong.
Levels = Sequence[Iterator[Level]]
# For each recipe that was tried, whether it passed.
Outcomes = Mapping[Recipe, bool]


@dataclass(frozen=True)
class Point:
    """One combination of rewrites, and the share of the multiply-adds that it is expected to leave."""

    recipe: Recipe
    work: float


class RewritePath:
    """A sequence of recipes, each of which takes one rewrite a level further: the one that costs least for its saving.

    Distances are taken to add up, and shares of the work to multiply, so that no combination has to be measured.
    A level is measured only when the path gets that far.

    Args:
        levels: The levels of the rewrites to combine.
        has_time: Tells whether there is time to measure another level.
        otherwise: The levels to use for a model to which none of `levels` applies.
    """

    def __init__(self, levels: Levels, has_time: Callable[[], bool], otherwise: Levels = ()) -> None:
        def points() -> Iterator[Point]:
            yield from _walk(levels, has_time)
            if not self._points:
                yield from _walk(otherwise, has_time)

        self._points: list[Point] = []
        self._more = points()

    def next_point(self, outcomes: Outcomes) -> Recipe | None:
        """Return the recipe to try next, given whether each recipe in `outcomes` passed; None if none is left.

        The recipes get stronger until one misses, and then bisect between the strongest pass and that miss.
        """
        low, high = self._bounds(outcomes)
        if high is not None:
            return self._points[(low + high) // 2].recipe if high - low > 1 else None
        wanted = self._points[low].work * _FURTHER_WORK if low >= 0 else _FIRST_WORK
        self._extend(lambda: bool(self._points) and self._points[-1].work <= wanted)
        # The path may be known only now, as after --resume.
        if self._bounds(outcomes) != (low, None):
            return self.next_point(outcomes)
        beyond = self._points[low + 1 :]
        return min(beyond, key=lambda point: abs(point.work - wanted)).recipe if beyond else None

    def first_miss(self, outcomes: Outcomes) -> Recipe | None:
        """Return the next recipe on the path after the strongest one that passed, or None at the end of the path."""
        low, _ = self._bounds(outcomes)
        self._extend(lambda: len(self._points) > low + 1)
        return self._points[low + 1].recipe if len(self._points) > low + 1 else None

    def halfway_to(self, recipe: Recipe, outcomes: Outcomes) -> Recipe | None:
        """Return the recipe halfway between `recipe` and the strongest tried one before it; None if there is none."""
        recipes = [point.recipe for point in self._points]
        before = recipes[: recipes.index(recipe)] if recipe in recipes else []
        low = max((index for index, milder in enumerate(before) if milder in outcomes), default=-1)
        return before[(low + len(before)) // 2] if len(before) - low > 1 else None

    def _bounds(self, outcomes: Outcomes) -> tuple[int, int | None]:
        """Return the index of the strongest point that passed, or -1, and that of the next one that missed, or None."""
        known = [outcomes.get(point.recipe) for point in self._points]
        low = max((index for index, passed in enumerate(known) if passed), default=-1)
        high = next((index for index, passed in enumerate(known) if passed is False and index > low), None)
        return low, high

    def _extend(self, is_enough: Callable[[], bool]) -> None:
        """Work out further points, until `is_enough` says so or the path ends."""
        while not is_enough():
            point = next(self._more, None)
            if point is None:
                return
            self._points.append(point)


class _Track:
    """The state of one rewrite while the path is built: the level that it has `reached`, and the next one `ahead`."""

    def __init__(self, levels: Iterator[Level]) -> None:
        self._levels = levels
        self.reached: Level | None = None
        self.ahead: Level | None = None

    @property
    def work(self) -> float:
        """The share of the multiply-adds that the reached level leaves."""
        return self.reached.work if self.reached else 1.0

    def look_ahead(self) -> None:
        """Measure levels until one saves more work than the reached one, and keep that as `ahead`."""
        self.ahead = next((level for level in self._levels if level.work < self.work), None)

    def price(self) -> float:
        """Return the distance that the next level adds, for the work that it saves."""
        assert self.ahead is not None
        distance = self.reached.distance if self.reached else 0.0
        return (self.ahead.distance - distance) / math.log(self.work / self.ahead.work)


def _walk(levels: Levels, has_time: Callable[[], bool]) -> Iterator[Point]:
    """Yield ever stronger combinations of rewrites, given each rewrite's `levels` from mild to strong.

    Each step advances the rewrite that adds the least output error for the work that it saves. It ends when little work
    is left, the levels run out, or `has_time()` is false.
    """
    tracks = [_Track(one) for one in levels]
    # Of two steps with one price, the one that was measured first is taken.
    measured: list[_Track] = []
    last_work = 1.0
    while last_work > _LEAST_WORK:
        for track in tracks:
            if track not in measured:
                if not has_time():
                    return
                track.look_ahead()
                measured.append(track)
        offered = [track for track in measured if track.ahead and math.isfinite(track.ahead.distance)]
        if not offered:
            return
        cheapest = min(offered, key=_Track.price)
        cheapest.reached = cheapest.ahead
        measured.remove(cheapest)
        work = math.prod(track.work for track in tracks)
        if work <= last_work * _LEAST_STEP:
            last_work = work
            yield Point(recipe_of(track.reached.transform for track in tracks if track.reached), work)
