"""Flags that take several numbers."""

from __future__ import annotations

import re

from ovdeploy_cli.options import share


def shares(flag: str, text: str | None) -> list[float] | None:
    """Numbers with commas between them, each of which may be a percentage."""
    return None if text is None else [share(flag, part) for part in re.split(r"\s*,\s*|\s+", text.strip(" []()"))]
