"""How an option is declared, and how its text is parsed into the value that the SDK takes."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import typer

from ovdeploy.errors import InputError

# The options under each heading of a command's help, in order.
Groups = Mapping[str, Sequence["Option"]]


@dataclasses.dataclass(frozen=True)
class Option:
    flags: str
    metavar: str | None
    help: str
    type: Any = str
    # Must equal the SDK's default, as a value that equals it is not passed on.
    default: Any = None
    parse: Callable[[str, Any], Any] | None = None
    # The SDK's keyword, where it differs from the flag.
    keyword: str | None = None

    @property
    def flag(self) -> str:
        return re.split("[ /]", self.flags)[0]

    @property
    def name(self) -> str:
        return self.keyword or self.flag.removeprefix("--").replace("-", "_")

    def with_help(self, text: str, **changes: Any) -> Option:
        return dataclasses.replace(self, help=text, **changes)

    def parsed(self, value: Any) -> Any:
        return self.parse(self.flag, value) if self.parse else value

    def parameter(self, group: str, **settings: Any) -> inspect.Parameter:
        """The function parameter from which typer builds this option."""
        text = f"{self.help} Default: {self.default}." if self.metavar and self.default else self.help
        settings |= {"show_default": False}
        info = typer.Option(*self.flags.split(), help=text, metavar=self.metavar, rich_help_panel=group, **settings)
        annotation = Annotated[self.type | None, info]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=self.default, annotation=annotation)


def with_parameters(
    parameters: Sequence[inspect.Parameter],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer these in place of a function's keywords. Its positional parameters stay, as the arguments."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(function, eval_str=True).parameters.values()
        everything = [*(p for p in own if p.kind == p.POSITIONAL_OR_KEYWORD), *parameters]
        function.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
        return function

    return decorate


def switch(flags: str, text: str, default: bool | None = False) -> Option:
    return Option(flags, None, text, bool, default)


def fraction(flag: str, text: str) -> float:
    """`1%` is another spelling of 0.01."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise InputError(f"{flag} takes a number such as 0.01 or 1%; got '{text}'.") from None


def fractions(flag: str, text: str) -> list[float]:
    return [fraction(flag, part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []()"))]


def numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split(r"\s*[,;]\s*|\s+", text.strip().strip("[]()").strip())))
    except ValueError:
        raise InputError(f"{flag} takes comma-separated numbers, such as 0.5,0.5,0.5; got '{text}'.") from None


def size(flag: str, text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"[\[(\s]*([0-9]{1,9})(?:\s*[,xX× ]\s*([0-9]{1,9}))?[\])\s]*", text)
    if not match:
        raise InputError(f"{flag} takes a size such as 256, or a height and width such as 192x256; got '{text}'.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def key_values(example: str, parse: Callable[[str], Any], flag: str, pairs: list[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes KEY=VALUE, such as {example}; got '{pair}'.")
        arguments[name.strip()] = parse(text.strip())
    return arguments


def literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def policy_specs(_: str, specs: list[str]) -> list[dict[str, Any]]:
    """Each is NAME,KEY=VALUE,... from the command line, or JSON from a settings file's table."""
    found = []
    for spec in specs:
        name, *pairs = re.split(r",\s*(?=[\w-]+\s*=)", spec)
        typed = {key.strip(): literal(text.strip()) for key, _, text in (pair.partition("=") for pair in pairs)}
        found.append(literal(spec) if spec.startswith("{") else {"name": name.strip(), **typed})
    return found
