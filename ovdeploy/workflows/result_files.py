"""A result as the JSON or CSV file that `--output` names."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Protocol

from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.publishing import staging, write_file
from ovdeploy.errors import InputError
from ovdeploy.reports.tables import write_csv

SCHEMA_VERSION = 1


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
        rows = result.to_rows()
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_csv(path, [columns, *([row.get(column) for column in columns] for row in rows)], marks_encoding=False)
    else:
        text = json.dumps({"schema_version": SCHEMA_VERSION, **result.to_dict()}, indent=2, allow_nan=False) + "\n"
        write_file(path, text.encode())
