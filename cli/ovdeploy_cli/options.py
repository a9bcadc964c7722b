"""Makes a command's flags from the settings that `ovdeploy.settings` declares."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from ovdeploy.settings.fields import settings_of

# The options under each heading of a command's help, in order.
Groups = Mapping[str, Sequence["Option"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    """One flag of a command. Nearly all come from a declared setting, through `option` or `options_of`.

    Attributes:
        name: The verb's keyword.
        flags: The flag's spellings, separated by spaces.
        help: What the flag does, without its default.
        metavar: What stands for its value in the help, or None for a switch.
        type: What typer converts its text to.
        default: The verb's default.
        parse: Turns the converted value into the one that the verb takes.
        passes_default: Whether the verb is given a value that equals its default.
    """

    name: str
    flags: str
    help: str
    metavar: str | None = None
    type: Any = str
    default: Any = None
    parse: Callable[[str, Any], Any] | None = None
    passes_default: bool = False

    @property
    def flag(self) -> str:
        """The flag's first spelling, such as --output."""
        return re.split("[ /]", self.flags)[0]

    @property
    def unset(self) -> Any:
        """The value that typer gives where the flag is not typed. It is not passed on to the verb."""
        if self.type is bool:
            return self.default
        if self.parse or self.passes_default:
            return None
        return self.default or None

    def with_help(self, text: str, **changes: Any) -> Option:
        """Return this option with another help text, and with any other fields changed."""
        return dataclasses.replace(self, help=text, **changes)

    def parsed(self, value: Any) -> Any:
        """Return what was typed as the value that the verb takes."""
        return self.parse(self.flag, value) if self.parse else value

    def parameter(self, group: str, **settings: Any) -> inspect.Parameter:
        """Return the function parameter from which typer builds this option, under the heading `group`."""
        settings |= {"help": self._help_with_default(), "show_default": False}
        info = typer.Option(*self.flags.split(), metavar=self.metavar, rich_help_panel=group, **settings)
        annotation = Annotated[self.type | None, info]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=self.unset, annotation=annotation)

    def _help_with_default(self) -> str:
        """Return the help, followed by the default unless that is off, zero or empty."""
        if not self.default:
            return self.help
        if self.default is True:
            return f"{self.help} Default: on."
        shown = f"{self.default:g}" if isinstance(self.default, float) else self.default
        return f"{self.help} Default: {shown}."


def option(group: type, name: str) -> Option:
    """Return the flag of the setting that `group` declares as the field `name`."""
    declared = settings_of(group)[name]
    flags = f"--{declared.key}"
    if declared.type is bool and declared.default is not False:
        flags += f"/--no-{declared.key}"
    return Option(
        name=name,
        flags=flags,
        help=declared.help,
        metavar=declared.metavar,
        type=str if declared.parse and declared.type != list[str] else declared.type,
        default=declared.default,
        parse=declared.parse,
    )


def options_of(group: type, *names: str) -> list[Option]:
    """Return the flags of the named settings of `group`, or of all its settings."""
    return [option(group, name) for name in names or settings_of(group)]


def with_parameters(
    parameters: Sequence[inspect.Parameter],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that shows typer `parameters` in the place of a function's keywords.

    The function's positional parameters stay, as the command's arguments.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(function, eval_str=True).parameters.values()
        everything = [*(p for p in own if p.kind == p.POSITIONAL_OR_KEYWORD), *parameters]
        function.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
        return function

    return decorate


def switch(flags: str, text: str) -> Option:
    """Return an on-or-off flag that only the command line has, such as --json."""
    name = flags.split()[0].removeprefix("--").replace("-", "_")
    return Option(name=name, flags=flags, help=text, type=bool, default=False)
