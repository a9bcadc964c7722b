"""The limits on a search's time and trials."""

from __future__ import annotations

import enum
import math
import time
from dataclasses import dataclass, field

from ovdeploy.settings.budget import LimitSettings


class Limit(enum.Enum):
    """The limits that can end a search or a training run. Each value is the option that raises the limit."""

    TIMEOUT = "--timeout"
    MAX_TRIALS = "--max-trials"
    EPOCHS = "--epochs"


@dataclass(frozen=True)
class StopReason:
    """Why a search or a training run stopped.

    Attributes:
        text: The reason for people, in words that follow "It stopped because".
        limit: The limit that was reached, or None if raising a limit would not help.
    """

    text: str
    limit: Limit | None = None

    @classmethod
    def reached(cls, limit: Limit, value: float | None) -> StopReason:
        """Return the reason that `limit`, which was set to `value`, was reached."""
        shown = f"{value:g}" if limit is Limit.TIMEOUT else value
        return cls(f"{limit.value} {shown} was reached", limit)

    def __str__(self) -> str:
        return self.text


class LimitReached(Exception):
    """Ends a search whose limit on trials or on time is reached. `reason` says which."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Limits(LimitSettings):
    """The most time and trials that a search may take."""

    started: float = field(default_factory=time.monotonic)

    def check(self, trials: int) -> None:
        """Raise `LimitReached` if the time is up, or if no trial is left after `trials` of them."""
        if self.max_trials and trials >= self.max_trials:
            raise LimitReached(StopReason.reached(Limit.MAX_TRIALS, self.max_trials))
        if time.monotonic() >= self.deadline:
            raise LimitReached(StopReason.reached(Limit.TIMEOUT, self.timeout))

    @property
    def deadline(self) -> float:
        """The moment at which the time is up, on the clock of `time.monotonic`."""
        return self.started + (self.timeout or math.inf)
