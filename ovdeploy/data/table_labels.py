"""A table's labels: a class, a number, a list of labels, or several columns of numbers."""

from __future__ import annotations

import ast
import contextlib
import math
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.labels import indices_by_name, match_classes
from ovdeploy.data.table_text import NUMBER, Row, column_named, plain_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array
from ovdeploy.tasks.base import Task, are_binary

LABEL_COLUMNS = ("label", "labels", "class", "classid", "classname", "target", "category", "sentiment", "choice", "y")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}(?P<more>(?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d*)?"
)
_PLAIN = re.compile(r"-?(?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)")
_DOUBTFUL = re.compile(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}")
ID_COLUMNS = ("", "id", "idx", "index", "unnamed:0", "indexlevel0")


def label_columns(
    header: list[str],
    rows: list[Row],
    taken: Collection[int | None],
    wanted: str | None,
    manifest: Manifest,
    path: Path,
) -> list[int]:
    """Several are one for each of the model's labels or targets, in the model's order."""
    others = [n for n, name in enumerate(header) if n not in taken and plain_name(name) not in ID_COLUMNS]
    others = [n for n in others if n != _unlabelled_column(header, manifest)]
    if wanted:
        others = [column_named(header, name, path) for name in ([wanted] if wanted in header else wanted.split(","))]
    by_name = [n for n in others if plain_name(header[n]) in LABEL_COLUMNS and not wanted]
    found = [n for n in by_name if plain_name(header[n]) == "label"] or by_name or others
    if len(found) < 2:
        return found
    indices = indices_by_name((header[n] for n in found), manifest)
    if len(set(indices.values())) == len(indices) == manifest.class_count:
        return sorted((n for n in found if header[n] in indices), key=lambda n: indices[header[n]])
    names = first_few(header[n] for n in found)
    values = [[number_in(cells[n]) for n in found if cells[n]] for _, cells in rows[:200]]
    kind, are_ticks = Task.of(manifest).target_kind, all(set(row) <= {0, 1} for row in values)
    if are_ticks and len(set(indices.values())) == len(found) and kind in ("classes", "label sets"):
        journal.assume(f"the model's labels other than {names} apply to no row of {path.name}")
        return found
    is_one_hot = are_ticks and all(row.count(1) <= 1 for row in values)
    needs_one_label = manifest.task_known and kind == "classes" and not is_one_hot
    if not wanted and (needs_one_label or any(None in row for row in values) or len(found) != manifest.class_count):
        raise InputError(
            f"Which column of {path} holds the label: {names}? Name it with --label-column, or several as A,B."
        )
    journal.assume(f"the columns {names} are the model's outputs, in that order")
    return found


def _unlabelled_column(header: list[str], manifest: Manifest) -> int | None:
    """Roboflow adds one to the columns of the classes, for the images that have none."""
    is_extra = len(header) > 2 and not indices_by_name(["Unlabeled"], manifest)
    if "Unlabeled" in header and is_extra and (manifest.labels or len(header) - 1 != manifest.class_count):
        return header.index("Unlabeled")
    return None


def without_unlabelled(header: list[str], rows: list[Row], manifest: Manifest, path: Path) -> list[Row]:
    column = _unlabelled_column(header, manifest)
    kept = [(number, cells) for number, cells in rows if column is None or not number_in(cells[column])]
    if 0 < len(kept) < len(rows):
        journal.warn(f"Left out {len(rows) - len(kept)} row(s) that {path.name} marks as unlabeled.")
    return kept or rows


def read_targets(
    header: list[str], rows: list[Row], columns: list[int], manifest: Manifest, path: Path
) -> tuple[list[Any], tuple[str, ...] | None]:
    """Each row's target, and the class names where the table gives them and the model has none."""
    if not any(cells[n] for _, cells in rows for n in columns):
        return [None] * len(rows), None
    if len(columns) > 1:
        values = read_numbers(header, rows, columns, path)
        places = list(indices_by_name((header[n] for n in columns), manifest).values())
        if len(set(places)) == len(columns) < (manifest.class_count or 0) and are_binary([values]):
            values = values @ np.eye(manifest.class_count or 0)[places]
        return list(values), None
    labels = [(number, cells[columns[0]]) for number, cells in rows]
    return _lists(labels, manifest, path) or _single(labels, manifest, path)


def read_numbers(header: list[str], rows: list[Row], columns: list[int], path: Path) -> Array:
    """A row for each of `rows`. A cell that is empty or holds no number is named."""
    values = np.array([[number_in(cells[n]) for n in columns] for _, cells in rows], np.float64)
    if len(bad := np.argwhere(np.isnan(values))):
        (number, cells), column = rows[bad[0, 0]], columns[bad[0, 1]]
        more = f" {len(bad) - 1:,} more cell(s) hold none." * (len(bad) > 1)
        raise InputError(
            f"{'Row' if path.suffix.lower() == '.parquet' else 'Line'} {number} of {path} has "
            f"{repr(cells[column][:40]) if cells[column] else 'nothing'} in '{header[column]}', where a number is "
            f"needed.{more}"
        )
    _refuse_ambiguous(rows, columns, path)
    return values


def number_in(cell: str) -> float | None:
    """With a decimal point or comma, and with marks between thousands where they cannot be either."""
    if _PLAIN.fullmatch(cell):
        return float(cell)
    cell = {"true": "1", "false": "0"}.get(cell.lower(), unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    if grouped := _GROUPED.fullmatch(cell):
        is_plain = grouped["mark"] in "' " or grouped["more"] or grouped["decimals"]
        cell = cell.replace(grouped["mark"], "") if is_plain else cell
    value = float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else math.nan
    return value if math.isfinite(value) else None


def _refuse_ambiguous(rows: list[Row], columns: list[int], path: Path) -> None:
    """1,250 may be a thousand times more than it seems, unless another number shows that its mark is decimal."""
    if path.suffix.lower() == ".parquet":
        return
    cells = [(number, column, row[column]) for number, row in rows for column in columns]
    doubtful = [(number, column, cell) for number, column, cell in cells if _DOUBTFUL.fullmatch(cell)]
    others = {cell for *_, cell in cells if not _DOUBTFUL.fullmatch(cell)} if doubtful else set()
    decimal = {found[1] for cell in others if (found := re.search(r"([.,])\d*$", cell)) and cell.count(found[1]) == 1}
    with_whole = {column for _, column, cell in cells if cell.lstrip("+-").isdecimal()}
    for number, column, cell in doubtful:
        # A point is decimal as a rule, but hardly in a column that has both 1.250 and 3.
        if cell[-4] not in decimal and (cell[-4] == "," or decimal or (cell[-1] == "0" and column in with_whole)):
            raise InputError(
                f"Line {number} of {path} has '{cell}', whose separator could mark thousands or decimals. Write "
                "numbers with a decimal point, and with nothing between thousands."
            )


def _lists(
    cells: list[tuple[int, str]], manifest: Manifest, path: Path
) -> tuple[list[Any], tuple[str, ...] | None] | None:
    """For cells such as "cat; dog", "['cat', 'dog']", "0 3" or "[0.5, 1.2]". None where each holds one label."""
    whole = indices_by_name({cell for _, cell in cells}, manifest)
    by_spaces = not any(re.search("[;,|]", cell) for _, cell in cells)
    lists = [[cell] if cell in whole else _items(cell, by_spaces=by_spaces) for _, cell in cells]
    if all(len(items) == manifest.class_count and None not in map(number_in, items) for items in lists):
        vectors = [np.array(list(map(number_in, items))) for items in lists]
        if all(cell.startswith(("[", "(")) for _, cell in cells) or are_binary(vectors):
            return vectors, None
    names, has_several = {item for items in lists for item in items}, any(len(items) > 1 for items in lists)
    is_evident = has_several and (
        len(indices_by_name(names, manifest)) == len(names) or any(cell.startswith("[") for _, cell in cells)
    )
    if not (is_evident or Task.of(manifest).target_kind == "label sets") or not manifest.class_count:
        return None
    match, labels = match_classes(names, manifest, str(path)), np.arange(manifest.class_count)
    return [
        np.isin(labels, [match.indices[item] for item in items]).astype(np.float32) for items in lists
    ], match.learned_names


def _items(cell: str, *, by_spaces: bool) -> list[str]:
    if cell.startswith(("[", "(")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [str(item).strip() for item in ast.literal_eval(cell)]
    parts = re.split(r"\s+" if by_spaces else "[;,|]", cell.strip("[]()"))
    return [item for part in parts if (item := part.strip(" '\""))]


def _single(cells: list[tuple[int, str]], manifest: Manifest, path: Path) -> tuple[list[Any], tuple[str, ...] | None]:
    """Whole numbers are class indices, other numbers are values to regress, and the rest are class names."""
    for number in (number for number, cell in cells if not cell):
        raise InputError(f"Line {number} of {path} has no label. Fill it in or remove the line.")
    words = [(number, cell) for number, cell in cells if number_in(cell) is None or cell.isalpha()]
    # Ratings from 1 to 5 are no indices of five classes, but they may be their names.
    written, labels = {cell for _, cell in cells}, manifest.labels or ()
    are_names = written <= set(labels) and not written <= set(map(str, range(len(labels))))
    if not words and not are_names:
        _refuse_ambiguous([(number, [cell]) for number, cell in cells], [0], path)
        values = [number_in(cell) or 0.0 for _, cell in cells]
        return [int(value) for value in values] if all(value.is_integer() for value in values) else values, None
    if len(words) < len(cells) / 2 and not all(cell in (manifest.labels or ()) for _, cell in words):
        raise InputError(f"Line {words[0][0]} of {path} has the label '{words[0][1]}', where the others are numbers.")
    match = match_classes((cell for _, cell in cells), manifest, str(path))
    return [match.indices[cell] for _, cell in cells], match.learned_names
