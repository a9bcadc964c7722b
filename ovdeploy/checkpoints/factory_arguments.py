"""Decides which of an architecture's arguments may be stored in a file, or taken from one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# These choose weights to fetch or read, and have no part in the architecture.
_ABOUT_WEIGHTS = re.compile(r"pretrained.*|weights(_backbone)?|checkpoint.*|cache_dir")


def storable(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a model's constructor arguments for storing in a checkpoint, without those that choose pretrained weights.

    Return None if any remaining value is not a number, a single word, None or a list of those, since other text could
    name a file, a host or code.
    """
    kept = {name: value for name, value in arguments.items() if not _ABOUT_WEIGHTS.fullmatch(name)}
    return kept if all(map(_is_plain, kept.values())) else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return bool(re.fullmatch(r"\w*", value)) if isinstance(value, str) else isinstance(value, int | float | None)
