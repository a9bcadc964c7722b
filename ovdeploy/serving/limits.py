"""How much a request may ask of the service."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ovdeploy.errors import InputError
from ovdeploy.modalities.image import MAX_PIXELS

# Of one text. A tokenizer reads all of it, even where the model takes only the start.
MAX_CHARACTERS = 100_000
# Of a JSON body's lists, objects, keys and texts. Parsed, each may take fifty times the bytes that it came in.
MAX_JSON_PARTS = 250_000
MAX_HEADER_BYTES = 1_000_000
MAX_HEADERS = 1000
# The items in a request, unless --max-batch is given. OpenAI takes so many texts, and LangChain sends 1,000.
_MOST_ITEMS = 256
_MOST_TEXTS = 2048
# --max-seconds is at this rate or below. Silence at a higher one would fill the memory from a small file.
USUAL_SAMPLE_RATE = 48_000
# How long an upload or an answer may stall.
STALL_SECONDS = 30
# How long the requests in flight may take after a signal.
GRACE_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    # In megabytes.
    max_body: float
    max_pixels: int
    max_seconds: float
    max_batch: int | None
    max_queue: int
    max_characters: int
    # In megabytes.
    max_memory: float

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None and not 0 < value < float("inf"):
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

    def most_items(self, *, are_texts: bool = False) -> int:
        return self.max_batch or (_MOST_TEXTS if are_texts else _MOST_ITEMS)

    def check_batch(self, count: int, *, are_texts: bool = False) -> None:
        if count > (most := self.most_items(are_texts=are_texts)):
            raise InputError(
                f"The request has {count:,} items, and the limit is {most:,}. Send them in several requests, or raise "
                "--max-batch."
            )

    def check_characters(self, count: int) -> None:
        if count > self.max_characters:
            raise InputError(
                f"The request's texts have {count:,} characters, with a query counted once for each document, and the "
                f"limit is {self.max_characters:,}. Send them in several requests, or raise --max-characters."
            )
