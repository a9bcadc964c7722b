"""A result as the JSON or CSV file that `--output` names."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.publishing import staging, write_file
from ovdeploy.errors import InputError

SCHEMA_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Tabular(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

    def to_rows(self) -> list[dict[str, Any]]: ...


def check_result_file(path: StrPath | None) -> None:
    """Refuse an output that cannot be written before the work, and not after it."""
    if path is None:
        return
    if Path(path).suffix.lower() not in (".json", ".csv"):
        raise InputError(f"The output {path} must end in .json or .csv.")
    with staging(path, single_file=True):
        pass


def write_result_file(path: StrPath, result: Tabular) -> None:
    if Path(path).suffix.lower() == ".csv":
        text = as_csv(result.to_rows())
    else:
        text = json.dumps({"schema_version": SCHEMA_VERSION, **result.to_dict()}, indent=2, allow_nan=False) + "\n"
    write_file(path, text.encode(errors="backslashreplace"))


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writeheader()
    writer.writerows({column: _as_text(value) for column, value in row.items()} for row in rows)
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a label or a file name as a formula."""
    is_formula = isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith("="))
    return f"'{value}" if is_formula else value
