"""`setting` declares a dataclass field with its default, help, check and search range."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

StrPath = str | os.PathLike[str]
# Takes the flag and the value. Returns the value in its usual spelling, or raises InputError.
Check = Callable[[str, Any], Any]
_KEY = "ovdeploy.setting"


class Holds(enum.Enum):
    """What a setting's text can be. That decides how a recipe records it, and whether a bundle may store it."""

    # Text that may come from the user's data, such as a column's name. It is never stored in a bundle.
    PRIVATE = enum.auto()
    # One of a few choices, a shape, or the name of a part of the model. It is always stored.
    PUBLIC = enum.auto()
    # Any values. They are stored where they are only words and numbers.
    WORDS = enum.auto()
    # A name, which is stored, or `file.py:function`, whose path follows the settings file.
    CODE = enum.auto()
    # A path, which follows the settings file and is never stored.
    PATH = enum.auto()
    # A path, or samples in memory, which no recipe records.
    SAMPLES = enum.auto()


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high` that a search tries, on a logarithmic scale if `log`."""

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True, kw_only=True)
class Setting:
    """The declaration of one setting: its default, help text, check, search range and flag.

    The function `setting` makes these, and its docstring describes each field.
    """

    name: str = ""
    default: Any
    help: str
    check: Check | None
    search: Range | tuple[Any, ...] | None
    searchable: bool
    type: Any
    metavar: str | None
    parse: Callable[[str, Any], Any] | None
    flag: str | None
    holds: Holds
    in_recipe: bool
    per_command: bool

    @property
    def key(self) -> str:
        """The setting's name in a settings file or a recipe, which is its flag without the dashes."""
        return self.flag or self.name.replace("_", "-")

    def checked(self, value: Any) -> Any:
        """Return `value` in its usual spelling, or the default for None. Raise InputError if it is not allowed."""
        if value is None:
            return self.default
        return self.check(f"--{self.key}", value) if self.check else value


def setting(
    default: Any,
    help: str,
    *,
    check: Check | None = None,
    search: Range | tuple[Any, ...] | None = None,
    searchable: bool = False,
    type: Any = None,
    metavar: str | None = None,
    parse: Callable[[str, Any], Any] | None = None,
    flag: str | None = None,
    holds: Holds = Holds.PRIVATE,
    in_recipe: bool = True,
    per_command: bool = False,
) -> Any:
    """Declare a field of a dataclass as a setting.

    Args:
        default: The value where none is given.
        help: A sentence or two for the user. The command line adds the default, unless it is zero or empty.
        check: Refuses a bad value. `checks.py` has the usual ones.
        search: The range or the choices that a search tries unless the user gives others.
        searchable: Whether the user may give a range with --search. It is implied by `search`.
        type: What one value is: bool, int, float or str, or list[str] for a repeatable flag. By default it is the
            type of `default`, or else str.
        metavar: What stands for the value in the command's help.
        parse: Turns the flag's text into the value, where `type` does not. `parsing.py` has the usual ones.
        flag: The flag without its dashes, where it differs from the field's name.
        holds: What the setting's text can be, such as a path.
        in_recipe: Whether a recipe records it. False for where a run writes, and for whether it resumes.
        per_command: Whether a settings file must put it in a command's own table, since commands that shared it would
            overwrite each other's work.
    """
    if type is None:
        type = default.__class__ if isinstance(default, int | float) else str
    declaration = Setting(
        default=default,
        help=help,
        check=check,
        search=search,
        searchable=searchable or search is not None,
        type=type,
        metavar=metavar,
        parse=parse,
        flag=flag,
        holds=holds,
        in_recipe=in_recipe,
        per_command=per_command,
    )
    return dataclasses.field(default=default, metadata={_KEY: declaration})


def settings_of(group: Any) -> dict[str, Setting]:
    """Return the settings that a dataclass, or an instance of one, declares, by the names of their fields."""
    return {
        field.name: dataclasses.replace(field.metadata[_KEY], name=field.name)
        for field in dataclasses.fields(group)
        if _KEY in field.metadata
    }


def values_of(group: Any) -> dict[str, Any]:
    """Return the value of each setting of a dataclass instance, by the name of its field."""
    return {name: getattr(group, name) for name in settings_of(group)}


class Checked:
    """A base for dataclasses of settings, which runs each field's check when an instance is made."""

    def __post_init__(self) -> None:
        for name, declared in settings_of(self).items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))
