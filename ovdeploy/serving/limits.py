"""How much a request may ask of the service."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import MAX_PIXELS

# Of one text. A tokenizer reads all of it, even where the model takes only the start.
MAX_CHARACTERS = 100_000
# Of a JSON body's lists, objects and keys. Parsed, each takes a hundred times the bytes that it came in.
MAX_JSON_PARTS = 250_000
MAX_HEADER_BYTES = 1_000_000
# --max-seconds is at this rate or below. Silence at a higher one would fill the memory from a small file.
USUAL_SAMPLE_RATE = 48_000
# How long an upload may stall.
STALL_SECONDS = 30
# How long the requests in flight may take after a signal.
GRACE_SECONDS = 60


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
        if self.max_pixels > MAX_PIXELS:
            raise InputError(f"--max-pixels can be at most {MAX_PIXELS:,}, the largest image that ovdeploy decodes.")

    @property
    def body_bytes(self) -> int:
        return round(self.max_body * 1e6)

    def check_seconds(self, seconds: float, rate: int, at_once: float = float("inf")) -> None:
        """Raise InputError if audio that lasts `seconds`, at the sample rate `rate`, is longer than the server allows.

        The limit is `max_seconds`, lowered in proportion for rates above 48 kHz, and at most `at_once`, the most
        seconds that the model can take in one call.
        """
        most = min(self.max_seconds * min(USUAL_SAMPLE_RATE / rate, 1), at_once)
        if seconds > most:
            remedy = "Cut it into parts, or raise --max-seconds" if most < at_once else "Cut it into parts"
            raise InputError(
                f"The audio lasts at least {seconds:,.1f} s, and the limit is {most:g} s at {rate:,} Hz. {remedy}."
            )

    def check_batch(self, count: int) -> None:
        if count > self.max_batch:
            raise InputError(
                f"The request has {count:,} items, and the limit is {self.max_batch:,}. Send them in several "
                "requests, or raise --max-batch."
            )
