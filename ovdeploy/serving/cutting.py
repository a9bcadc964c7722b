"""What a client asks to be done with a text that is too long."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Encoded


@dataclass(frozen=True)
class Cutting:
    """Says whether a long text may be cut, at which end, and at how many tokens. By default the model decides."""

    is_allowed: bool = True
    side: str | None = None
    max_tokens: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The options for the preprocessing."""
        return {"cut_side": self.side, "max_tokens": self.max_tokens}

    def check(self, encoded: Encoded) -> None:
        if encoded.truncated and not self.is_allowed:
            raise InputError(
                f"The text is {encoded.truncated:,} token(s) too long, and 'truncate' forbids cutting it. Split it, "
                "or leave 'truncate' out."
            )
