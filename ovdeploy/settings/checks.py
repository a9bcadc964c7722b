"""The checks that several settings share. Each returns the value that it accepts, or raises InputError."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ovdeploy.errors import InputError, choose
from ovdeploy.settings.fields import Check


def must(is_allowed: Callable[[Any], bool], rule: str) -> Check:
    """Return a check that refuses a value unless `is_allowed`, with the message "--flag is VALUE; RULE."."""

    def check(flag: str, value: Any) -> Any:
        if not is_allowed(value):
            raise InputError(f"{flag} is {value}; {rule}.")
        return value

    return check


def at_least(least: int) -> Check:
    """Return a check that refuses a number below `least`."""
    return must(lambda value: value >= least, f"it must be {least} or more")


def whole_from(least: int) -> Check:
    """Return a check that accepts only whole numbers from `least` up."""
    return must(lambda value: isinstance(value, int) and value >= least, f"it must be a whole number from {least} up")


def one_of(what: str, choices: Iterable[str]) -> Check:
    """Return a check that accepts one of `choices` in any letter case. Its message calls the setting `what`."""
    return lambda _, value: choose(what, value, choices)


def one_of_or_code(what: str, choices: Iterable[str]) -> Check:
    """Return a check that accepts one of `choices`, `file.py:function` or an object, and leaves it as it is."""

    def check(_: str, value: Any) -> Any:
        if isinstance(value, str) and ":" not in value:
            choose(what, value, choices)
        return value

    return check


above_zero = must(lambda value: value > 0, "it must be above zero")
