"""The base of the rewrites that take a shortcut, and check its answer as the model runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ovdeploy.transforms.base import Context, Level, Recipe, Rewrite, Transform
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.model import Model


@dataclass(frozen=True)
class SelfChecking(Rewrite):
    """A rewrite that leaves the weights' knowledge whole, and does the exact work where its shortcut is in doubt.

    What it changes is another reading of an unclear input, as often better as worse, and no damage that grows with its
    output error. So a search tries it before the other rewrites, and judges it by its scores and not by a forecast.
    """

    @classmethod
    def measured_levels(cls, model: Model, context: Context, measure: Callable[[Transform], Level]) -> Iterator[Level]:
        """Yield each of `levels` with the work that it leaves, and with no error."""
        for level in cls.levels(model, context):
            yield Level(level, context.once(Yardstick).work_of(Recipe((level,)).apply(model, context)), distance=0.0)


def checks_itself(recipe: Recipe) -> bool:
    """Return whether a recipe has rewrites, and all of them are `SelfChecking`."""
    return bool(recipe.rewrites) and all(isinstance(rewrite, SelfChecking) for rewrite in recipe.rewrites)
