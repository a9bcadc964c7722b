"""Decides which of an architecture's arguments may be stored in a file, or taken from one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# These choose weights to fetch or read, and have no part in the architecture.
_ABOUT_WEIGHTS = re.compile(r"pretrained.*|weights(_backbone)?|checkpoint.*|cache_dir")


def storable(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the arguments that are safe to store, or None if any is more than a number, a word or a list of those.

    A stored text must never name a file, a host or code. Arguments that only choose pretrained weights are dropped.
    """
    kept = {name: value for name, value in arguments.items() if not _ABOUT_WEIGHTS.fullmatch(name)}
    return kept if all(map(_is_plain, kept.values())) else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return bool(re.fullmatch(r"\w*", value)) if isinstance(value, str) else isinstance(value, int | float | None)
