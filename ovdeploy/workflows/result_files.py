"""A result as the JSON or CSV file that `--output` names."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.publishing import write_file
from ovdeploy.reports.destinations import check_destination
from ovdeploy.reports.tables import write_csv
from ovdeploy.results import as_json


class Tabular(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

    def to_rows(self) -> list[dict[str, Any]]: ...


def check_result_file(path: StrPath | None, data: Any = None) -> None:
    check_destination("--output", path, (".json", ".csv"), data)


def write_result_file(path: StrPath, result: Tabular) -> None:
    if Path(path).suffix.lower() == ".csv":
        rows = result.to_rows()
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_csv(path, [columns, *([row.get(column) for column in columns] for row in rows)], marks_encoding=False)
    else:
        write_file(path, f"{as_json(result.to_dict())}\n".encode())
