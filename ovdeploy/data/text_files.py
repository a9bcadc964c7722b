"""Reads text files, which must be UTF-8."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ovdeploy.errors import InputError, gist, reject_lfs_pointer

_HOW_TO_SAVE = "Save it as UTF-8: 'CSV UTF-8' in a spreadsheet, or the encoding UTF-8 in an editor."


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without its byte-order mark if it has one."""
    try:
        with reporting_unreadable(path):
            reject_lfs_pointer(path)
            text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        byte = error.object[error.start]
        raise InputError(f"{path} is not UTF-8 text: line {line} has the byte 0x{byte:02X}. {_HOW_TO_SAVE}") from error
    # UTF-16 without its mark is valid UTF-8, with a zero beside each letter.
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 does. {_HOW_TO_SAVE}")
    return text


def lines_of(text: str) -> list[str]:
    """Split a text at its line ends. `splitlines` would also split at characters that a line may hold."""
    return re.split(r"\r\n|\r|\n", text.rstrip("\r\n"))


@contextlib.contextmanager
def reporting_unreadable(path: Path) -> Iterator[None]:
    """Turn the system's failure to read a file into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


@contextlib.contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn an error while a file is parsed into an InputError, which says that the file is not `what`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
        raise InputError(f"{path} cannot be read as {what}: {problem}. Export it again.") from error
