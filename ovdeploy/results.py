"""Turns the verbs' results, which are frozen dataclasses, into JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

SCHEMA_VERSION = 1
# The metadata of a field that JSON leaves out.
NOT_JSON = {"json": False}
T = TypeVar("T")


class Result:
    """The base class of what the verbs return."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain JSON data, as `--json` prints it."""
        plain: dict[str, Any] = jsonable(self)
        return plain


def as_json(data: Mapping[str, Any]) -> str:
    """Return `data` as the JSON text that `--json` prints, with the schema's version added."""
    return json.dumps({"schema_version": SCHEMA_VERSION, **data}, indent=2, allow_nan=False)


def added_field(default: T) -> T:
    """Return a dataclass field with this default, which `jsonable` leaves out while its value equals the default.

    It is for fields that were added to a stored format, so that files which do not use them stay as they were.
    """
    return dataclasses.field(default=default, metadata={"added": True})


def jsonable(value: Any) -> Any:
    """Turn dataclasses, paths and NumPy values into strict JSON, where NaN and infinity are null."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value) if f.metadata != NOT_JSON)
        return {f.name: jsonable(item) for f, item in fields if not f.metadata.get("added") or item != f.default}
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return value


def with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON object with its lists turned into tuples, ready to be the fields of a frozen dataclass."""
    return {key: _as_tuples(item) for key, item in stored.items()}


def _as_tuples(item: Any) -> Any:
    return tuple(map(_as_tuples, item)) if isinstance(item, list) else item
