"""Checks and writes the JSON, CSV and PNG files that verbs are asked for. A bad name is refused before the work."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ovdeploy.bundle.folder import StrPath, is_bundle
from ovdeploy.bundle.output_files import require_replaceable, write_output
from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError
from ovdeploy.reports.tables import write_csv
from ovdeploy.results import as_json


def check_destinations(csv: StrPath | None, plot: StrPath | None, data: Any) -> None:
    """Raise InputError unless the files of --csv and --plot can be written without replacing any of `data`."""
    check_destination("--csv", csv, (".csv",), data)
    check_destination("--plot", plot, (".png",), data)


def check_destination(flag: str, destination: StrPath | None, suffixes: Sequence[str], data: Any = None) -> None:
    """Raise InputError unless the file that `flag` names has one of the suffixes and can safely be written.

    It may not be part of `data`, lie inside a bundle, or replace a file that ovdeploy did not write.
    """
    if destination is None:
        return
    path = Path(destination)
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{flag} writes a {' or '.join(suffixes)} file; got '{path}'. Give a name such as report{suffixes[0]}."
        )
    if isinstance(data, str | os.PathLike) and path.exists() and path.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{flag} would replace {path}, which is part of the data. Give another name.")
    if is_bundle(path.parent):
        raise InputError(f"{flag} names a file inside the bundle {path.parent}. Put it beside the bundle.")
    # Making the work folder shows whether anything can be written there.
    with staging(path, single_file=True):
        require_replaceable(path)


class Tabular(Protocol):
    """A result that can be written both as JSON and as CSV."""

    def to_dict(self) -> dict[str, Any]: ...

    def to_rows(self) -> list[dict[str, Any]]: ...


def check_result_file(path: StrPath | None, data: Any = None) -> None:
    """Raise InputError unless the file of --output is a JSON or CSV file that can safely be written."""
    check_destination("--output", path, (".json", ".csv"), data)


def write_result_file(path: StrPath, result: Tabular) -> None:
    """Write a result as CSV if the path ends in .csv, and otherwise as JSON."""
    if Path(path).suffix.lower() == ".csv":
        rows = result.to_rows()
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_csv(path, [columns, *([row.get(column) for column in columns] for row in rows)], marks_encoding=False)
    else:
        write_output(path, f"{as_json(result.to_dict())}\n".encode())
