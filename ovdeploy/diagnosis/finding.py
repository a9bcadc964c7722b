"""What one check found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A "note" limits what can be done; a "problem" breaks something. Both come with `advice`."""

    topic: str
    status: Literal["ok", "note", "problem"]
    detail: str
    advice: str | None = None
