"""Reads a text file as editors and spreadsheets save it."""

from __future__ import annotations

import re
from pathlib import Path

from charset_normalizer import from_bytes

from ovdeploy.errors import InputError, reject_lfs_pointer


def read_text(path: Path) -> str:
    try:
        reject_lfs_pointer(path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    readings = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # In a short file, the library may rank Windows-1252 above valid UTF-8, which is never an accident.
    text = min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset, default=None)
    if text is None or "\0" in str(text):
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(text).lstrip("\ufeff")


def lines_of(text: str) -> list[str]:
    """Not `splitlines`, which also ends a line at characters that a text may hold."""
    return re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))
