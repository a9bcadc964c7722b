"""Holds a model's further towers, such as CLIP's text tower, each of which is compiled when it is first used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol, runtime_checkable

from ovdeploy.runtime.sequences import Runner


class LazyTower:
    """A tower that is compiled when its `engine` is first read.

    Args:
        compile_tower: Compiles the tower.
        identity: A value that is equal for towers that give the same vectors, so that those are computed only once.
            None if that is not known.
    """

    def __init__(self, compile_tower: Callable[[], Runner], identity: Hashable | None = None) -> None:
        self._compile = compile_tower
        self.identity = identity

    @functools.cached_property
    def engine(self) -> Runner:
        """The compiled tower."""
        return self._compile()


@runtime_checkable
class HasTowers(Protocol):
    """A runner of a model that may have further towers."""

    towers: Mapping[str, LazyTower]


def towers_of(model: Runner) -> Mapping[str, LazyTower]:
    """Return the further towers that came with a compiled model, by name. Most models have none."""
    return model.towers if isinstance(model, HasTowers) else {}
