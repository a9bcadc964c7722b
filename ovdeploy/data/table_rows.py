"""Picks the rows of a table that are the samples asked for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ovdeploy.data.options import DataOptions
from ovdeploy.data.split_column import rows_of_split
from ovdeploy.data.table_text import Row, Table, header_and_rows
from ovdeploy.data.totals import without_totals


def sample_rows(
    table: Table, path: Path, options: DataOptions, splits: Sequence[str], *, has_header: bool
) -> tuple[list[str], list[Row]]:
    """Return the header and the rows of the preferred split, without any rows of totals."""
    header, rows = header_and_rows(table, path, has_header=has_header)
    return rows_of_split(header, without_totals(header, rows, path), splits, options, path)
