"""Turns the text of a flag into the value that a verb takes."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from ovdeploy.errors import InputError


def fraction(flag: str, text: str) -> float:
    """Parse a number or a percentage, so that `1%` is 0.01."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise InputError(f"{flag} takes a number such as 0.01 or 1%; got '{text}'.") from None


def fractions(flag: str, text: str) -> list[float]:
    """Parse a list of numbers or percentages, separated by commas or spaces."""
    return [fraction(flag, part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []()"))]


def numbers(flag: str, text: str) -> tuple[float, ...]:
    """Parse a list of numbers, separated by commas, semicolons or spaces."""
    try:
        return tuple(map(float, re.split(r"\s*[,;]\s*|\s+", text.strip().strip("[]()").strip())))
    except ValueError:
        raise InputError(f"{flag} takes comma-separated numbers, such as 0.5,0.5,0.5; got '{text}'.") from None


def size(flag: str, text: str) -> int | tuple[int, int]:
    """Parse an image size: one number, or a height and a width."""
    match = re.fullmatch(r"[\[(\s]*([0-9]{1,9})(?:\s*[,xX× ]\s*([0-9]{1,9}))?[\])\s]*", text)
    if not match:
        raise InputError(f"{flag} takes a size such as 256, or a height and width such as 192x256; got '{text}'.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def key_values(example: str, parse: Callable[[str], Any], flag: str, pairs: list[str]) -> dict[str, Any]:
    """Parse KEY=VALUE pairs into a dict, with `parse` for each value. `example` is shown after a mistake."""
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes KEY=VALUE, such as {example}; got '{pair}'.")
        arguments[name.strip()] = parse(text.strip())
    return arguments


def literal(text: str) -> Any:
    """Return the value that `text` spells in JSON or Python, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def policy_specs(_: str, specs: list[str]) -> list[dict[str, Any]]:
    """Parse training policies, each typed as NAME,KEY=VALUE,... or given as JSON by a settings file."""
    found = []
    for spec in specs:
        name, *pairs = re.split(r",\s*(?=[\w-]+\s*=)", spec)
        typed = {key.strip(): literal(text.strip()) for key, _, text in (pair.partition("=") for pair in pairs)}
        found.append(literal(spec) if spec.startswith("{") else {"name": name.strip(), **typed})
    return found


def search_range(text: str) -> Any:
    """Parse the value in one `--search KEY=VALUE` as JSON if it starts with {, [ or a quote. Else it stays text."""
    return literal(text) if text.startswith(("{", "[", '"')) else text
