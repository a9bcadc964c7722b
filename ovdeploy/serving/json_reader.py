"""Reads a request's JSON in small pieces, and stops as soon as it has too many parts."""

from __future__ import annotations

import io
import sys
import time
from typing import Any, TypeVar, cast

import pydantic
import rapidjson

from ovdeploy.errors import InputError
from ovdeploy.serving.limits import MAX_JSON_PARTS
from ovdeploy.serving.messages import BOM, SMALL_BYTES, Message, first_problem

Parsed = TypeVar("Parsed", bound=Message)
# What a list, an object or a key takes in Python, and what a number takes with its place in a list.
_PART_BYTES = 200
_NUMBER_BYTES = 40


def most_bytes_for(length: int) -> int:
    """Return the most memory that JSON of this length takes once it is read. A number may have only four bytes."""
    return length // 4 * _NUMBER_BYTES + min(length // 4, MAX_JSON_PARTS) * _PART_BYTES


class JsonReader(rapidjson.Decoder):
    """Reads one request's JSON. The parser calls the methods below `message` as it goes.

    Attributes:
        size: About how much memory the values that were read take.
        is_abandoned: Set it from any thread to stop the reading.
    """

    size = 0
    is_abandoned = False

    def __new__(cls) -> JsonReader:
        # Python's own conversion takes ten times as long. This one may differ in a double's last digit.
        return cast(JsonReader, super().__new__(cls, number_mode=rapidjson.NM_NATIVE | rapidjson.NM_NAN))

    def message(self, kind: type[Parsed], text: bytes) -> Parsed:
        """Return the JSON in `text` as a message of this kind, or raise InputError with its first problem."""
        self._source = io.BytesIO(text.removeprefix(BOM))
        self._parts = 0
        self._open_objects: list[dict[str, Any]] = []
        try:
            values = self(self, chunk_size=SMALL_BYTES)  # type: ignore[arg-type]
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"The request is not valid: Invalid JSON: {str(error).rstrip('.')}.") from None
        finally:
            del self._source, self._open_objects
        if not isinstance(values, dict):
            raise InputError("The request is not valid: it must be a JSON object.")
        try:
            return kind.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError(first_problem(error.errors(include_url=False, include_input=False))) from None

    def read(self, size: int) -> bytes:
        if self.is_abandoned:
            raise InputError("The client has left.")
        if self._parts + sum(map(len, self._open_objects)) > MAX_JSON_PARTS:
            raise InputError(
                f"The JSON has over {MAX_JSON_PARTS:,} lists, objects, keys and texts. Send a tensor's data flat, or "
                "as bytes."
            )
        if self._source.tell() > size:
            # The event loop would otherwise wait 5 ms for the interpreter's lock, at each of its steps.
            time.sleep(0)
        return self._source.read(size)

    def start_object(self) -> dict[str, Any]:
        self._open_objects.append({})
        return self._open_objects[-1]

    def end_object(self, mapping: dict[str, Any]) -> dict[str, Any]:
        self._open_objects.pop()
        self._parts += 1 + len(mapping)
        self.size += _PART_BYTES * (1 + len(mapping))
        return mapping

    def end_array(self, values: list[Any]) -> list[Any]:
        self._parts += 1
        self.size += _PART_BYTES + _NUMBER_BYTES * len(values)
        return values

    def string(self, text: str) -> str:
        self._parts += 1
        self.size += sys.getsizeof(text)
        return text
