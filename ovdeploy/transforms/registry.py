"""Lists the transforms that a search may use, and turns a trial's parameters into a recipe of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ovdeploy.errors import InputError
from ovdeploy.transforms.balancing import Balancing
from ovdeploy.transforms.base import QUANTIZATION, Recipe, Rewrite, Transform
from ovdeploy.transforms.cascading.transform import Cascade
from ovdeploy.transforms.channel_pruning import ChannelPruning
from ovdeploy.transforms.conversion import KeepFloat
from ovdeploy.transforms.drafted_tokens import DraftedTokens
from ovdeploy.transforms.dropped_blocks import DroppedBlocks
from ovdeploy.transforms.float_training import FloatTraining
from ovdeploy.transforms.int8 import Int8
from ovdeploy.transforms.quantized_training import QuantizedTraining
from ovdeploy.transforms.short_window import ShortWindow
from ovdeploy.transforms.smaller_input import SmallerInput
from ovdeploy.transforms.token_merging import TokenMerging
from ovdeploy.transforms.trimmed_padding import TrimmedPadding
from ovdeploy.transforms.unit_pruning import UnitPruning

Kind = TypeVar("Kind", bound=type[Transform])

# Titles name the transforms in this order, and Optuna draws their parameters in it. `register` adds to the first list.
_CUTTING_WORK: list[type[Transform]] = [
    ChannelPruning,
    SmallerInput,
    TrimmedPadding,
    TokenMerging,
    DroppedBlocks,
    UnitPruning,
    DraftedTokens,
    ShortWindow,
]
# These prepare for the first list's transforms, give the precision or follow it, so they are chosen after those.
_FINISHING: list[type[Transform]] = [FloatTraining, Balancing, Int8, QuantizedTraining, KeepFloat, Cascade]


def register(kind: Kind) -> Kind:
    """Let `optimize` search a transform, and recipes name its settings. It can be used as a decorator.

    A class with the name of one that was registered from the same module replaces that, as when a cell is run again.

    Raises:
        InputError: If the class is not a frozen dataclass of its own, or another transform has one of its names.
    """
    if "__dataclass_fields__" not in vars(kind) or not hasattr(kind, "name"):
        raise InputError(f"{kind.__name__} needs the decorator @dataclass(frozen=True), and a `name`.")
    others = [other for other in registered() if (other.name, other.__module__) != (kind.name, kind.__module__)]
    if any(other.name == kind.name for other in others):
        raise InputError(f"There is a transform called '{kind.name}' already. Give {kind.__name__} another name.")
    taken = {QUANTIZATION}.union(*(other.search_parameters() for other in others))
    shared = [field.name for field in dataclasses.fields(kind) if field.name in taken]
    if shared:
        raise InputError(f"Another transform has a setting called '{shared[0]}'. Rename it in {kind.__name__}.")
    _CUTTING_WORK[:] = [*(other for other in _CUTTING_WORK if other in others), kind]
    return kind


def registered() -> list[type[Transform]]:
    """Return every transform that a search may use, in the order in which titles name them."""
    return [*_CUTTING_WORK, *_FINISHING]


def registered_rewrites() -> list[type[Rewrite]]:
    """Return the registered transforms that rewrite float graphs."""
    return [kind for kind in registered() if issubclass(kind, Rewrite)]


def recipe_for(parameters: Mapping[str, Any]) -> Recipe:
    """Return the recipe that a trial's parameters ask for."""
    recipe = Recipe()
    for kind in registered():
        transform = kind.chosen_by(parameters, recipe)
        if transform is not None:
            recipe = Recipe((*recipe, transform))
    return recipe


def recipe_of(transforms: Iterable[Transform]) -> Recipe:
    """Return these registered transforms as a recipe, in the registry's order, so equal sets give equal recipes."""
    order = registered()
    return Recipe(tuple(sorted(transforms, key=lambda transform: order.index(type(transform)))))
