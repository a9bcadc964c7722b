"""Splits CSV, TSV and JSON Lines text into a header and rows, as spreadsheets and scripts write them."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist, nearest
from ovdeploy.imports import import_extra

_DELIMITERS = "\t;,|"
_TITLE_ROWS = 20
NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]+)?")
LABEL_COLUMNS = ("label", "labels", "class", "classid", "classname", "target", "category", "sentiment", "choice", "y")
ID_COLUMNS = ("", "id", "idx", "index", "unnamed:0", "indexlevel0")

# A line number, and its cells.
Row = tuple[int, list[str]]
Record = tuple[int, dict[str, Any]]
# What stands in messages for rows that were given in Python.
IN_PYTHON = Path("the data")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".parquet")
RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")


@dataclass(frozen=True)
class Table:
    """A table's rows as text, each with the number of its line."""

    rows: list[Row]
    # Whether the first row is known to be the header.
    has_header: bool


def plain_name(name: str) -> str:
    """Return a column's name in lower case, without spaces, underscores and hyphens, so that spellings match."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def parse_delimited(text: str, known_columns: Collection[str], where: str, *, may_have_gaps: bool = False) -> Table:
    """Split CSV or TSV text into rows, finding its separator and dropping any title rows above the table.

    The header is an early row that names one of `known_columns`. Without one, the table starts at the first row that
    fills as many cells as most rows do; or, with `may_have_gaps`, more than half as many.
    """
    hint = re.match(r'"?sep=(.)"?(?=[\r\n])', text)
    text = text[hint.end() :] if hint else text
    options = []
    problem = ""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    for delimiter in hint[1] if hint else _DELIMITERS:
        try:
            options.append(_rows(text, delimiter))
        except csv.Error as error:
            problem = f"{where} has a broken quotation: {error}."
    headed = [rows[start:] for rows in options if (start := _header_index(rows, known_columns)) is not None]
    if headed:
        return Table(max(headed, key=_fit), has_header=True)
    regular = [rows for rows in options if _usual_width(rows) > 1]
    if not regular and problem:
        raise InputError(problem)
    rows = regular[0] if regular else options[0]
    width = _usual_width(rows)
    least = width // 2 + 1 if may_have_gaps else width
    first = next((n for n, (_, cells) in enumerate(rows) if len(cells) >= width and _filled(cells) >= least), 0)
    return Table(rows[first:], has_header=False)


def _fit(rows: list[Row]) -> tuple[int, bool, int]:
    """Return a sort key that is highest for the rows that were split at the right separator.

    The widest header wins. Among readings with one column, the right one has a quoted text that spans lines as one row.
    """
    width = len(rows[0][1])
    if width != 1:
        return width, False, 0
    return width, all(len(cells) == 1 for _, cells in rows), -len(rows)


def _header_index(rows: list[Row], known_columns: Collection[str]) -> int | None:
    """Return the place of the header among the first rows, or None if no row names a known column."""
    named = [n for n, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if any(plain_name(c) in known_columns for c in cells)]
    # A title may itself be a word such as "Images", or hold one between commas.
    return max(named, key=lambda n: min(_filled(rows[n][1]), _usual_width(rows[n + 1 :][:50])), default=None)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[Row]) -> int:
    return Counter(_filled(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0


def _rows(text: str, delimiter: str) -> list[Row]:
    """Split text at one separator into its rows that are not empty, with their cells stripped."""
    rows: list[Row] = []
    lines = [line.split("\t") for line in re.split(r"\r\n|\r|\n", text)] if delimiter == "\t" else []
    widths = [len(cells) for cells in lines if any(cells)]
    if widths and (max(widths) == 1 or min(widths[widths.index(max(widths)) :]) == max(widths)):
        # Each line is a whole row. Such files seldom escape quotes, and a stray one must not swallow lines.
        rows = [(number, list(map(_unquoted, cells))) for number, cells in enumerate(lines, 1)]
    else:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            rows.extend((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise csv.Error(f"{error}, in the row from line {rows[-1][0] + 1 if rows else 1}") from error
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    return [(number, cells) for number, cells in stripped if any(cells)]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def json_records(text: str, where: str) -> list[Record]:
    """Return the numbered objects in JSON Lines text, or in one JSON array, whose objects are numbered like lines."""
    lines = re.split(r"\r\n|\r|\n", text)
    if re.match(r"\s*\[\s*\{", text):
        records = list(enumerate(_json("\n".join(lines), 1, where), 1))
    else:
        records = [(number, _json(line, number, where)) for number, line in enumerate(lines, 1) if line.strip()]
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f'Line {number} of {where} must be an object, such as {{"text": ..., "label": ...}}.')
    return records


def parquet_records(path: Path) -> list[Record]:
    """Return a Parquet file's rows as dicts, numbered like lines."""
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        return list(enumerate(parquet.read_table(path).to_pylist(), 1))
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {gist(error)}.") from error


def records_in(path: Path) -> list[Record]:
    """Return the numbered records of a Parquet, JSON or JSON Lines file."""
    return parquet_records(path) if path.suffix.lower() == ".parquet" else json_records(read_text(path), str(path))


def table_of(records: Sequence[Record]) -> Table:
    """Return records as a table of text, with a column for each key."""
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [_cell(record.get(key)) for key in header]) for number, record in records]
    return Table([(0, header), *rows] if rows else [], has_header=True)


def _json(text: str, first_line: int, where: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"Line {line} of {where} is not JSON: {error.msg} (column {error.colno}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Line {first_line} of {where} is not JSON: {gist(error)}.") from error


def _cell(value: object) -> str:
    return "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()


def header_and_rows(table: Table, path: Path, *, has_header: bool) -> tuple[list[str], list[Row]]:
    """Return a table's header and its rows of data, each filled up to the header's width.

    Columns without a header are called "column 1" and so on.
    """
    rows = table.rows[1:] if has_header else table.rows
    if not rows:
        raise InputError(f"{path} has no rows of data.")
    header = table.rows[0][1] if has_header else [f"column {n + 1}" for n in range(len(rows[0][1]))]
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {number} of {path} has {len(cells)} cells, and the first row has {len(header)}. "
                "Put quotes around a cell that holds the separator."
            )
        cells += [""] * (len(header) - len(cells))
    while not has_header and not any(cells[len(header) - 1] for _, cells in rows):
        # Each line ends in a separator.
        header.pop()
    return header, [(number, cells) for number, cells in rows if not has_header or cells != header]


def are_numbered(cells: list[str]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, which pandas writes as the header of columns without names."""
    names = [cell for cell in cells if cell]
    return len(names) > 2 and names == list(map(str, range(len(names))))


def group_column(header: list[str], wanted: str | None) -> int | None:
    """Return the place of the column that --group-by names, or None if there is none."""
    return next((n for n, name in enumerate(header) if wanted and plain_name(name) == plain_name(wanted)), None)


def column_named(header: list[str], name: str, path: Path) -> int:
    """Return the index of the column with this name, ignoring letter case, spaces, underscores and hyphens. Raise
    InputError unless exactly one column matches.
    """
    matches = [index for index, column in enumerate(header) if plain_name(column) == plain_name(name)]
    if len(matches) != 1:
        count = "several columns" if matches else "no column"
        raise InputError(
            f"{path} has {count} '{name}'; its columns are {first_few(header, 12)}.{nearest(name, header)}"
        )
    return matches[0]
