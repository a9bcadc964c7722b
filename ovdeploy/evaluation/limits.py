"""The limits on a search's time and trials."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from ovdeploy.settings.budget import LimitSettings


class LimitReached(Exception):
    """The limit on trials or on time is reached."""


@dataclass(frozen=True)
class Limits(LimitSettings):
    """The most time and trials that a search may take."""

    started: float = field(default_factory=time.monotonic)

    @property
    def deadline(self) -> float:
        return self.started + (self.timeout or math.inf)
