"""How much a request may ask of the service."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ovdeploy.errors import InputError

# Of one text. A tokenizer reads all of it, even where the model takes only the start.
MAX_CHARACTERS = 100_000
# How long an upload may stall, and how long the requests in flight may take after a signal.
STALL_SECONDS, GRACE_SECONDS = 30, 60


@dataclass(frozen=True)
class Limits:
    # In megabytes.
    max_body: float
    max_pixels: int
    max_seconds: float
    max_batch: int
    max_queue: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 < value < float("inf"):
                raise InputError(f"--{name.replace('_', '-')} must be a number above zero; got {value}.")

    @property
    def body_bytes(self) -> int:
        return round(self.max_body * 1e6)

    def check_batch(self, count: int) -> None:
        if count > self.max_batch:
            raise InputError(
                f"The request has {count:,} items, and the limit is {self.max_batch:,}. Send them in several "
                "requests, or raise --max-batch."
            )
