"""What a search varies: the ranges that the transforms declare, and the user's own."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ovdeploy.errors import InputError, choose
from ovdeploy.settings.checks import one_of
from ovdeploy.settings.fields import Range, Setting, setting, settings_of
from ovdeploy.transforms.base import QUANTIZATIONS, Context
from ovdeploy.transforms.cascading.transform import Cascade
from ovdeploy.transforms.registry import registered, registered_rewrites

# A range as the user types it, such as 1e-4..1e-2:log.
_TYPED_RANGE = re.compile(r"\s*(.+?)\s*\.\.\s*([^:]+?)\s*(:\s*log\s*)?")


@dataclass(frozen=True)
class _RecipeChoices:
    """The search parameters that belong to no one transform."""

    quantization: str | None = setting(
        None,
        "How a trial gets its precision: calibrate, train or none.",
        check=one_of("quantization", QUANTIZATIONS),
        searchable=True,
    )


@dataclass(frozen=True)
class Space:
    """The parameters of a study's trials.

    Attributes:
        ranges: What Optuna draws, in the order in which it draws them. A seed's trials depend on that order.
        fixed: The values that every trial has.
        start: Where the search of the ranges begins.
    """

    ranges: Mapping[str, BaseDistribution]
    fixed: Mapping[str, Any]
    start: Mapping[str, Any]

    @classmethod
    def of(cls, own: Mapping[str, Any], given: Collection[str], context: Context) -> Space:
        """Return the transforms' usual ranges, with the user's own ranges in their place.

        Args:
            own: The user's own ranges, as `checked` returns them.
            given: The training options that the user set, which are not searched.
            context: The run.
        """
        # A rewritten model is calibrated as `quantize` would, unless the user says otherwise.
        kinds = [] if _asks_for_rewrites(own) else [kind for kind in registered() if not kind.trains]
        if context.training:
            kinds += [kind for kind in registered() if kind.trains]
        usual: dict[str, Any] = {}
        start: dict[str, Any] = {}
        for kind in kinds:
            usual |= {name: _as_plain_data(value) for name, value in kind.usual_ranges(context).items()}
            start |= kind.first_guess(context)
        if context.training:
            usual |= {name: getattr(context.training.config, name) for name in given if name in usual}
        wanted = usual | dict(own)
        declared = search_parameters()
        ranges = {
            name: _distribution(declared[name], value)
            for name, value in wanted.items()
            if isinstance(value, list | dict)
        }
        fixed = {name: value for name, value in wanted.items() if name not in ranges}
        return cls(ranges, fixed, start)

    @classmethod
    def only(cls, parameters: Mapping[str, Any]) -> Space:
        """Return the space of one trial, which has these parameters and draws none."""
        return cls(ranges={}, fixed=parameters, start={})

    def within(self, guess: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of `start`, overridden by `guess`, for the parameters that have ranges.

        Numbers are clamped into their ranges, and a value that is not among a parameter's choices is left out.
        """
        kept = {}
        for name, value in {**self.start, **guess}.items():
            allowed = self.ranges.get(name)
            if isinstance(allowed, FloatDistribution | IntDistribution):
                kept[name] = min(max(value, allowed.low), allowed.high)
            elif isinstance(allowed, CategoricalDistribution) and value in allowed.choices:
                kept[name] = value
        return kept


def checked(search: Mapping[str, Any] | None, *, trains: bool, resizes: bool = False) -> dict[str, Any]:
    """Check the user's `--search`, and return each entry as one value, a list, or a dict of low, high and log.

    Args:
        search: Each parameter's range in one of those forms, or as it is typed on the command line.
        trains: Whether the run has training data.
        resizes: Whether the user allows a smaller input.
    """
    declared = search_parameters()
    untrained = {name for kind in registered() if not kind.trains for name in kind.search_parameters()}
    resizing = {name for kind in registered_rewrites() if kind.changes_input for name in kind.search_parameters()}
    own: dict[str, Any] = {}
    for key, given in (search or {}).items():
        name = choose("search parameter", str(key).replace("-", "_"), declared)
        if not trains and name not in untrained:
            raise InputError(f"Searching '{key}' means training, so it needs --train-data.")
        if not resizes and name in resizing:
            raise InputError(f"Searching '{key}' changes the tensor that the model takes, so it needs --allow-resize.")
        try:
            own[name] = _checked_range(declared[name], given)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"The search range of '{key}' is {given!r}. Write a value, choices such as 2,4, or a range such as "
                "1e-4..1e-2:log; in a settings file, a list or {low = 1, high = 4, log = true}."
            ) from error
    return own


def search_parameters() -> dict[str, Setting]:
    """Return every parameter that `--search` takes, by name."""
    declared = {name: one for kind in registered() for name, one in kind.search_parameters().items()}
    return declared | settings_of(_RecipeChoices)


def _asks_for_rewrites(own: Mapping[str, Any]) -> bool:
    """Return whether the user's ranges give a rewrite or a cascade another value than the one that turns it off."""
    declared = [one for kind in registered_rewrites() for one in kind.search_parameters().values()]
    declared += Cascade.search_parameters().values()
    return any(own.get(one.name, one.default) != one.default for one in declared)


def _as_plain_data(usual: Any) -> Any:
    """Return a declared range in the form that `checked` gives. A single choice becomes a fixed value."""
    if isinstance(usual, Range):
        return dataclasses.asdict(usual)
    if isinstance(usual, tuple):
        return list(usual) if len(usual) > 1 else usual[0]
    return usual


def _checked_range(declared: Setting, given: Any) -> Any:
    """Return one parameter's value, choices or range, with every value checked and in the parameter's own type."""
    value = _parsed(given) if isinstance(given, str) else given
    several: list[Any] | dict[str, Any]
    if isinstance(value, Mapping):
        several = {
            **value,
            "low": _checked_value(declared, value["low"]),
            "high": _checked_value(declared, value["high"]),
        }
    elif isinstance(value, list | tuple):
        several = [_checked_value(declared, choice) for choice in value]
    else:
        return _checked_value(declared, value)
    # Optuna refuses a range that is empty or upside down.
    _distribution(declared, several)
    return several


def _parsed(text: str) -> Any:
    """Split a range or a list of choices as it is typed on the command line. The values stay texts."""
    match = _TYPED_RANGE.fullmatch(text)
    if match:
        return {"low": match[1], "high": match[2], "log": bool(match[3])}
    return [part.strip() for part in text.split(",")] if "," in text else text.strip()


def _checked_value(declared: Setting, value: Any) -> Any:
    """Convert one search value to the parameter's type, run the parameter's check on it, and return it.

    Raise ValueError for a number that is negative, not finite, or not whole where an integer is needed.
    """
    if declared.type is str:
        return declared.checked(str(value))
    if declared.type is bool:
        return choose(declared.key, value, ("true", "false")) == "true"
    number = float(value)
    if not math.isfinite(number) or number < 0 or (declared.type is int and not number.is_integer()):
        raise ValueError(value)
    return declared.checked(declared.type(number))


def _distribution(declared: Setting, value: Any) -> BaseDistribution:
    """Return Optuna's distribution for a list of choices, or for a dict of low, high and log."""
    if isinstance(value, list):
        return CategoricalDistribution(value)
    if declared.type is int:
        return IntDistribution(**value)
    if declared.type is float:
        return FloatDistribution(**value)
    raise ValueError(value)
