"""Orders the combinations of rewrites from mild to strong, and picks the next one to try."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovdeploy.transforms.base import Level, Recipe
from ovdeploy.transforms.registry import recipe_of

# The share of the time that the first trial keeps. A bold one shows best how the drop grows with the error.
_FIRST_WORK = 0.61
# The share of the last trial's time that the next one keeps, where no forecast says how far to go...
_FURTHER_WORK = 0.8
# ...and the least that it keeps where one does.
_FURTHEST_WORK = 0.6
# A trial is not worth its time if it would keep more than this share of the best one's.
_WORTHWHILE_WORK = 0.92
# Points whose work is in a ratio above this hardly differ in speed.
_LEAST_STEP = 0.95
# The path ends once no more than this share of the time is left.
_LEAST_WORK = 0.12

# For each rewrite, its levels from mild to strong.
Levels = Sequence[Iterator[Level]]
# For each recipe that was tried, whether it passed.
Outcomes = Mapping[Recipe, bool]


@dataclass(frozen=True)
class Point:
    """One combination of rewrites, with the share of the time and the output error that it is expected to leave."""

    recipe: Recipe
    work: float
    distance: float


# Tells whether a point is expected to keep within some bound.
Fits = Callable[[Point], bool]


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

        It is for a search without a forecast. The recipes get stronger until one misses, and then
        bisect between the strongest pass and that miss.
        """
        low, high = self._bounds(outcomes)
        if high is not None:
            return self._points[(low + high) // 2].recipe if high - low > 1 else None
        wanted = self._points[low].work * _FURTHER_WORK if low >= 0 else _FIRST_WORK
        self.reach(wanted)
        # The path may be known only now, as after --resume.
        if self._bounds(outcomes) != (low, None):
            return self.next_point(outcomes)
        beyond = self._points[low + 1 :]
        return min(beyond, key=lambda point: abs(point.work - wanted)).recipe if beyond else None

    def forecast_point(self, outcomes: Outcomes, fits: Fits) -> Recipe | None:
        """Return the strongest untried recipe that `fits` expects to pass; None if it would gain too little."""
        low, high = self._bounds(outcomes)
        best_work = self._points[low].work if low >= 0 else 1.0
        if high is None:
            least_work = best_work * _FURTHEST_WORK
            self._extend(lambda: self._points[-1].work <= least_work or not fits(self._points[-1]))
            beyond = [point for point in self._points[low + 1 :] if point.work >= least_work]
            beyond = beyond or self._points[low + 1 : low + 2]
        elif fits(self._points[high]):
            # That one missed for a reason that the forecast does not see, such as a harmed class.
            beyond = self._points[low + 1 : (low + high) // 2 + 1]
        else:
            beyond = self._points[low + 1 : high]
        safe = list(itertools.takewhile(fits, beyond))
        return safe[-1].recipe if safe and safe[-1].work <= best_work * _WORTHWHILE_WORK else None

    def furthest(self, fits: Fits, least_work: float) -> Point | None:
        """Return the strongest point up to which all fit, but none that leaves much less than `least_work`."""
        self._extend(lambda: self._points[-1].work <= least_work or not fits(self._points[-1]))
        return next(reversed(list(itertools.takewhile(fits, self._points))), None)

    def point_of(self, recipe: Recipe) -> Point | None:
        """Return the point of a recipe, or None if it is not on the part of the path that is known."""
        return next((point for point in self._points if point.recipe == recipe), None)

    def reach(self, work: float) -> None:
        """Work out the path as far as the points that leave this share of the time, as a resumed search must."""
        self._extend(lambda: bool(self._points) and self._points[-1].work <= work)

    def strongest_fitting(self, outcomes: Outcomes, fits: Fits) -> Recipe | None:
        """Return the strongest recipe that `fits`; None if none does, or if one that passed is about as fast."""
        safe = list(itertools.takewhile(fits, self._points))
        best_work = min([1.0, *(point.work for point in safe if outcomes.get(point.recipe))])
        is_worthwhile = bool(safe) and safe[-1].work <= best_work * _WORTHWHILE_WORK
        return safe[-1].recipe if is_worthwhile and safe[-1].recipe not in outcomes else None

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
        """The share of the time that the reached level leaves."""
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
            reached = [track.reached for track in tracks if track.reached]
            yield Point(recipe_of(level.transform for level in reached), work, sum(level.distance for level in reached))
