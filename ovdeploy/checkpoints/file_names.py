"""Keeps the names of the user's files out of what a checkpoint records of how it was made."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any

_NAMES_A_FILE = re.compile(r"[/\\]|\.[A-Za-z]")
_DIGEST = re.compile(r"<file [0-9a-f]{8}>")


def without_file_names(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe with each file's name replaced by a hash, by which --resume can still recognise it."""
    cleaned = {}
    for key, value in recipe.items():
        # The patterns of --ignore name modules. A teacher may be a folder, whose name has no suffix.
        cleaned[key] = value if key == "ignore" else _digested(value, is_file=key == "teacher")
    return cleaned


def without_local_folder(arguments: Any) -> Any:
    """Return a transformers config without the folder that its model was loaded from, at any depth."""
    if not isinstance(arguments, Mapping):
        return arguments
    kept = {key: value for key, value in arguments.items() if key not in ("_name_or_path", "name_or_path")}
    return {key: without_local_folder(value) for key, value in kept.items()}


def _digested(value: Any, *, is_file: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _digested(item, is_file=is_file) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_digested(item, is_file=is_file) for item in value]
    if not isinstance(value, str) or _DIGEST.fullmatch(value) or not (is_file or _NAMES_A_FILE.search(value)):
        return value
    return f"<file {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]}>"
