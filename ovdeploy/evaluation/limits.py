"""The limits on a search's time and trials."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from ovdeploy.errors import InputError


class LimitReached(Exception):
    """The limit on trials or on time is reached."""


@dataclass(frozen=True)
class Limits:
    """The most time and trials that a search may take."""

    timeout: float | None = None
    max_trials: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, limit in (("timeout", self.timeout), ("max-trials", self.max_trials)):
            if limit is not None and not limit > 0:
                raise InputError(f"--{name} is {limit}; it must be above zero.")

    @property
    def deadline(self) -> float:
        return self.started + (self.timeout or math.inf)
