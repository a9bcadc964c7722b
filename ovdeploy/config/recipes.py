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

# Stands for an argument that was an object in memory.
IN_PYTHON = "<given in Python>"
_HEADING = "# Written by ovdeploy."
_FLAGS = {"policies": "policy", "arch_args": "arch-arg"}
FORMAT_VERSION = 1
_PATHS = (
    *("model", "original", "data", "calibration-data", "train-data", "example", "labels", "output"),
    *("teacher", "checkpoints", "save-initial", "rewind", "study", "report", "csv", "plot", "draw"),
)
_CODE = ("arch", "decoder", "teacher-arch", "metric", "loss", "optimizer", "scheduler", "policy")
_SAMPLES = ("data", "train-data", "calibration-data", "example")
_NOT_REPEATED = ("output", "resume", "report", "checkpoints")


def arguments_of(verb: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the caller set. `values` is the verb's locals() as it begins."""
    given = {}
    for name, parameter in inspect.signature(verb).parameters.items():
        value = values[name]
        is_default = isinstance(value, str | int | float | None) and value == parameter.default
        if name != "options" and not is_default and not (isinstance(value, tuple | list) and not value):
            given[name] = value
    return given | dict(values["options"])


def as_recipe(arguments: Mapping[str, Any], relative: Callable[[str], str | None]) -> dict[str, Any]:
    """Plain data under the flags' names. `relative` rewrites each path, so that none is absolute."""

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return relocated(key, os.fspath(value), lambda path: relative(path) or Path(path).name)
        if key in _SAMPLES:
            return IN_PYTHON
        if isinstance(value, list | tuple):
            return [plain(key, "?" if item is None else item) for item in value]
        if isinstance(value, Mapping):
            return {
                str(name): plain(key if name == "name" else str(name) if key == "search" else "", item)
                for name, item in value.items()
            }
        return value if isinstance(value, int | float) else IN_PYTHON

    kept = {name: value for name, value in arguments.items() if name not in _NOT_REPEATED and value is not None}
    flags = {_FLAGS.get(name, name.replace("_", "-")): value for name, value in kept.items()}
    recipe = {key: plain(key, value) for key, value in flags.items()}
    return {key: IN_PYTHON if IN_PYTHON in json.dumps(value) else value for key, value in recipe.items()}


def recipe_text(verb: str, recipe: Mapping[str, Any], bundle: Path, folder: Path) -> str:
    """A settings file for `folder`. The recipe's own paths are relative to `bundle`."""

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
    write_output(path, recipe_text(verb, recipe, bundle, path.parent).encode())
    return path


def relocated(key: str, text: str, move: Callable[[str], str]) -> str:
    """A setting's value, with the path in it moved if it has one."""
    where, colon, name = text.rpartition(":")
    if where.endswith(".py") and key in (*_PATHS, *_CODE):
        return f"{move(where)}{colon}{name}"
    is_name = text.startswith(HUBS) or (key, text) == ("rewind", "untrained")
    return move(text) if key in _PATHS and not is_name else text
