"""Reads ovdeploy.toml, or another settings file in TOML or YAML. Its keys are the commands' flags."""

from __future__ import annotations

import re
import tomllib
from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ovdeploy.config.recipes import FORMAT_VERSION
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, gist, nearest
from ovdeploy.settings.catalog import SETTINGS

DEFAULT_FILE = "ovdeploy.toml"
MAX_BYTES = 1 << 20
MAX_DEPTH = 8
MAX_VALUES = 100_000
# One value for every command would make them overwrite each other's work.
_PER_COMMAND = frozenset(declared.key for declared in SETTINGS if declared.per_command)
# These commands have the flag in another sense than a key at the top has, so they take it only from their own table.
_NOT_INHERITED = {"benchmark": ("data", "metric"), "compare": ("drop",), "quantize": ("format",)}
_INHERITED_BY_INSPECT = ("model", "device", "key", "layers", "json", "verbose")


def read_settings(path: Path, command: str, flags: Mapping[str, Collection[str]]) -> ChainMap[str, Any]:
    """Read a settings file, and return the values that apply to `command`, by their flags' names.

    Those in the command's own table, such as [quantize], win over those at the top of the file. `flags` holds the flags
    of every command, so that a misspelt key anywhere in the file raises InputError.
    """
    stored = _normalised(_parse(path), path)
    version = stored.pop("format-version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise InputError(f"{path} has format version {version}; this ovdeploy reads {FORMAT_VERSION}. Upgrade it.")
    every_flag = {flag for names in flags.values() for flag in names}
    # Some words, such as finetune, are both a command and a flag.
    commands = [n for n in flags if n in stored and (n not in every_flag or isinstance(stored[n], dict | None))]
    tables = {name: _normalised(stored.pop(name) or {}, path) for name in commands}
    for name, table in tables.items():
        _check_keys(table, flags[name], f"the [{name}] table of {path}")
    misplaced = [key for key in stored if key in _PER_COMMAND]
    if misplaced:
        raise InputError(f"In {path}, '{misplaced[0]}' belongs in a command's own table, such as [export].")
    _check_keys(stored, {*flags, *every_flag}, str(path))
    if command == "inspect":
        inherited = set(_INHERITED_BY_INSPECT)
    else:
        inherited = set(flags[command]) - set(_NOT_INHERITED.get(command, ()))
    own = tables.get(command, {})
    top = {key: value for key, value in stored.items() if key in inherited and key not in own}
    return ChainMap(*({key: value for key, value in part.items() if value is not None} for part in (own, top)))


def _check_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> None:
    """Refuse a key that is not among `known`, and suggest the nearest one."""
    for key in table:
        if key not in known:
            raise InputError(f"Unknown key '{key}' in {where}.{nearest(key, known)}")


def _normalised(table: Any, path: Path) -> dict[str, Any]:
    """Return a table with its keys spelled as flags are: in lower case, and with dashes."""
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold keys with values, and a table of them under each command's name.")
    keys = [str(key).strip().lower().replace("_", "-") for key in table]
    if len(set(keys)) < len(keys):
        raise InputError(f"{path} sets '{max(keys, key=keys.count)}' twice.")
    return dict(zip(keys, table.values(), strict=True))


def _parse(path: Path) -> Any:
    """Read a TOML, YAML or JSON file, refusing one that is too large or too deeply nested."""
    from ovdeploy.data.yaml_text import parse_yaml

    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a settings file.")
    text = read_text(path)
    try:
        if path.suffix.lower() in (".yaml", ".yml", ".json"):
            stored = parse_yaml(text) or {}
        else:
            stored = tomllib.loads(re.sub(r"\r\n?", "\n", text))
        _check_size(stored)
    except RecursionError as error:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep.") from error
    except ValueError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path} cannot be read: {gist(error)}.{hint}") from error
    return stored


def _check_size(stored: Any) -> None:
    """Refuse data with too many values or levels. YAML aliases can make a small file enormous."""
    level = [stored]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if sum(map(len, containers)) > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        level = [item for container in containers for item in container]
    if level:
        raise RecursionError
