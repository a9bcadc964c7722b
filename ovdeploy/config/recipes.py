"""The recipe of a result: the settings that make it again, as data and as a settings file."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ovdeploy.bundle.output_files import write_output
from ovdeploy.bundle.shareable import NOT_STORED
from ovdeploy.imports import HUBS
from ovdeploy.settings.catalog import SETTINGS, keys_holding
from ovdeploy.settings.fields import Holds

# Stands for an argument that was an object in memory.
IN_PYTHON = "<given in Python>"
_HEADING = "# Written by ovdeploy."
FORMAT_VERSION = 1
_KEYS = {declared.name: declared.key for declared in SETTINGS}
_PATHS = keys_holding(Holds.PATH, Holds.SAMPLES)
_CODE = keys_holding(Holds.CODE)
_SAMPLES = keys_holding(Holds.SAMPLES)
_NOT_REPEATED = frozenset(declared.name for declared in SETTINGS if not declared.in_recipe)


def arguments_of(verb: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the verb's named arguments that differ from its defaults. `values` must hold every one of them."""
    given = {}
    for name, parameter in inspect.signature(verb).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        value = values[name]
        is_default = isinstance(value, str | int | float | None) and value == parameter.default
        is_empty = isinstance(value, tuple | list) and not value
        if not (is_default or is_empty):
            given[name] = value
    return given


def as_recipe(arguments: Mapping[str, Any], relative: Callable[[str], str | None]) -> dict[str, Any]:
    """Return a verb's arguments as plain data under the flags' names.

    `relative` rewrites each path, so that none is absolute. An argument that holds an object becomes IN_PYTHON.
    """
    recipe = {}
    for name, value in arguments.items():
        if name in _NOT_REPEATED or value is None:
            continue
        key = _KEYS.get(name, name.replace("_", "-"))
        plain = _plain(key, value, relative)
        recipe[key] = IN_PYTHON if IN_PYTHON in json.dumps(plain) else plain
    return recipe


def _plain(key: str, value: Any, relative: Callable[[str], str | None]) -> Any:
    """Return the value of the setting `key` as plain data, with IN_PYTHON in the place of each object."""
    if isinstance(value, str | os.PathLike):
        return relocated(key, os.fspath(value), lambda path: relative(path) or Path(path).name)
    if key in _SAMPLES:
        return IN_PYTHON
    if isinstance(value, list | tuple):
        return [_plain(key, "?" if item is None else item, relative) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(_key_of_entry(key, str(name)), item, relative) for name, item in value.items()}
    return value if isinstance(value, int | float) else IN_PYTHON


def _key_of_entry(key: str, entry: str) -> str:
    """Return the name of the setting that decides whether `entry`, in the dict-valued setting `key`, holds a path.

    It is `key` for the entry "name", `entry` itself inside the setting "search", and otherwise "".
    """
    if entry == "name":
        # A policy's name may be file.py:function.
        return key
    # The entries of `search` are settings themselves.
    return entry if key == "search" else ""


def recipe_text(verb: str, recipe: Mapping[str, Any], bundle: Path, folder: Path) -> str:
    """Return a recipe as the text of a settings file in `folder`. The recipe's own paths are relative to `bundle`."""

    def from_folder(path: str) -> str:
        try:
            return Path(os.path.relpath(bundle.resolve() / path, folder.resolve())).as_posix()
        except ValueError:
            # On another drive.
            return (bundle / path).resolve().as_posix()

    left_out = [key for key, value in recipe.items() if value == NOT_STORED]
    moved = as_recipe({key: value for key, value in recipe.items() if key not in left_out}, from_folder)
    plain = {key: value for key, value in moved.items() if IN_PYTHON not in (value, recipe.get(key))}
    comments = [f"{_HEADING} To make the result again: ovdeploy {verb} --config THIS_FILE"]
    comments += [f"# {key} was given in Python, and must be named in [{verb}]." for key in moved if key not in plain]
    comments += [f"# {key} is not stored with the model, and must be named in [{verb}]." for key in left_out]
    return "\n".join([*comments, tomli_w.dumps({"format-version": FORMAT_VERSION, verb: plain})])


def write_recipe_file(path: Path, verb: str, recipe: Mapping[str, Any], bundle: Path) -> Path:
    """Write a bundle's recipe as a settings file, and return its path."""
    write_output(path, recipe_text(verb, recipe, bundle, path.parent).encode())
    return path


def relocated(key: str, text: str, move: Callable[[str], str]) -> str:
    """Return `text`, the value of the setting `key`, with the path in it replaced by `move(path)`.

    A value that holds no path is returned unchanged.
    """
    where, colon, name = text.rpartition(":")
    if where.endswith(".py") and key in _PATHS | _CODE:
        return f"{move(where)}{colon}{name}"
    is_name = text.startswith(HUBS) or (key, text) == ("rewind", "untrained")
    return move(text) if key in _PATHS and not is_name else text
