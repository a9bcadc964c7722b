"""Tells a text from the name of a file, so that a mistyped name is not given to a model as its input."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from pathlib import Path

from ovdeploy.errors import InputError

_FILE_ENDING = re.compile(
    r"(?i)[^\s.]\.(csv|tsv|tab|txt|jsonl?|ndjson|parquet|conll|xlsx?|ods|docx?|pdf|md|np[yz]|zip|gz|jpe?g|png|wav|mp3)$"
)
_ANY_ENDING = re.compile(r"\w\.[A-Za-z]\w{1,7}$")
_PATH_START = re.compile(r"(\.\.?|~)[/\\]\w|[A-Za-z]:\\")
_LONGEST_NAME = 255
_LIKENESS = 0.85
_AS_TEXT = "If it is meant as a text, put it in a .txt file and name that."


def refuse_file_name(item: object, *, is_alone: bool) -> None:
    """Raise InputError if an input that would be taken as a text looks like the name of a file or a folder.

    The caller has found that it is no readable file of texts. `is_alone` says that it is the only input: among many
    texts, a word such as "data" may name a folder by chance, and is let through.
    """
    if not isinstance(item, str | os.PathLike):
        return
    name = os.fspath(item)
    is_path = not isinstance(item, str)
    if not is_path and (len(name) > _LONGEST_NAME or "://" in name or "\n" in name or not re.search(r"\w", name)):
        return
    has_ending = bool(_ANY_ENDING.search(name))
    # Unlike Path's methods, these functions take any text.
    if os.path.lexists(name):
        if is_path or is_alone or has_ending or os.path.dirname(name):  # noqa: PTH120
            raise InputError(
                f"{name} is not a file of texts that ovdeploy reads: a .txt, CSV, TSV, JSON Lines or Parquet file. "
                + _AS_TEXT
            )
        return
    similar = _similar_file(name) if has_ending else None
    if is_path or similar or _reads_as_path(name):
        suggestion = f" Did you mean '{similar}'?" if similar else ""
        raise InputError(f"There is no file {name}.{suggestion} {_AS_TEXT}")


def _reads_as_path(name: str) -> bool:
    """Say whether a text is shaped like a path. A sentence that only ends in a file's name is not."""
    words = len(name.split())
    folder = Path(name).parent
    is_in_folder = folder.name not in ("", "..") and os.path.isdir(folder)  # noqa: PTH112
    is_in_place = is_in_folder or bool(_PATH_START.match(name))
    if _FILE_ENDING.search(name):
        return words <= 2 or is_in_place
    return words == 1 and is_in_place


def _similar_file(name: str) -> Path | None:
    """Return a data file in the same folder whose name is nearly this one, or None if there is none."""
    path = Path(name)
    with contextlib.suppress(OSError, ValueError):
        files = {file.name.lower(): file for file in path.parent.iterdir() if _FILE_ENDING.search(file.name)}
        for match in difflib.get_close_matches(path.name.lower(), files, 1, _LIKENESS):
            return files[match]
    return None
