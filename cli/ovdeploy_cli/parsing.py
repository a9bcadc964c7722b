"""Turns the options' values, as they are typed, into what the SDK takes."""

from __future__ import annotations

import ast
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from ovdeploy.errors import InputError


def parsed(options: dict[str, Any]) -> Any:
    return {
        name: _PARSERS[name](name.replace("_", "-"), value) if name in _PARSERS else value
        for name, value in options.items()
    }


def share(flag: str, text: str) -> float:
    """`1%` is another spelling of 0.01."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise InputError(f"--{flag} takes a number such as 0.01 or 1%; got '{text}'.") from None


def _shares(flag: str, text: str) -> list[float]:
    return [share(flag, part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []()"))]


def _numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split(r"\s*[,;]\s*|\s+", text.strip().strip("[]()").strip())))
    except ValueError:
        raise InputError(
            f"--{flag} takes numbers with commas between them, such as 0.5,0.5,0.5; got '{text}'."
        ) from None


def _size(flag: str, text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"[\[(\s]*([0-9]{1,9})(?:\s*[,xX× ]\s*([0-9]{1,9}))?[\])\s]*", text)
    if not match:
        raise InputError(f"--{flag} takes a size such as 256, or a height and width such as 192x256; got '{text}'.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _pairs(flag: str, example: str, parse: Callable[[str], Any], _: str, pairs: list[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes KEY=VALUE, such as {example}; got '{pair}'.")
        arguments[name.strip()] = parse(text.strip())
    return arguments


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def _range(text: str) -> Any:
    """As typed, or JSON as it arrives from a settings file."""
    return _literal(text) if text.startswith(("{", "[", '"')) else text


def _policies(_: str, specs: list[str]) -> list[dict[str, Any]]:
    """NAME,KEY=VALUE,... as typed, or JSON as a settings file's tables arrive."""
    policies = []
    for spec in specs:
        name, *pairs = re.split(r",\s*(?=[\w-]+\s*=)", spec)
        typed = {key.strip(): _literal(text.strip()) for key, _, text in (pair.partition("=") for pair in pairs)}
        policies.append(_literal(spec) if spec.startswith("{") else {"name": name.strip(), **typed})
    return policies


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "mean": _numbers,
    "std": _numbers,
    "resize": _size,
    "crop": _size,
    "arch_args": functools.partial(_pairs, "--arch-arg", "num_classes=10", _literal),
    "search": functools.partial(_pairs, "--search", "macs=0.2..0.5", _range),
    **dict.fromkeys(("drop", "confidence", "ratio", "macs", "sparsity", "step"), share),
    "backend_options": functools.partial(_pairs, "--backend-option", "device_id=0", str),
    "levels": _shares,
    "exit_thresholds": _shares,
    "exit_weights": _numbers,
    "policies": _policies,
}
