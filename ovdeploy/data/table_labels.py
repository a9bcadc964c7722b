"""Reads a table's labels: a class, a number, a list of labels, or several columns of numbers."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.cell_numbers import currency_of, holds_quantities, number_in, read_numbers
from ovdeploy.data.labels import indices_by_name, match_classes
from ovdeploy.data.table_text import ID_COLUMNS, LABEL_COLUMNS, Row, column_named, plain_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import ClassIndex, LabelSet, are_binary


def label_columns(
    header: list[str],
    rows: list[Row],
    taken: Collection[int | None],
    wanted: str | None,
    manifest: Manifest,
    path: Path,
) -> list[int]:
    """Return the places of the columns that hold the labels, among those that are not `taken`.

    Where there are several, each is one of the model's labels or targets, in the model's order.
    """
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
    kind = Task.of(manifest).label_type
    are_ticks = all(set(row) <= {0, 1} for row in values)
    if are_ticks and len(set(indices.values())) == len(found) and kind in (ClassIndex, LabelSet):
        journal.assume(f"the model's labels other than {names} apply to no row of {path.name}")
        return found
    is_one_hot = are_ticks and all(row.count(1) <= 1 for row in values)
    needs_one_label = manifest.task_known and kind is ClassIndex and not is_one_hot
    if not wanted and (needs_one_label or any(None in row for row in values) or len(found) != manifest.class_count):
        raise InputError(
            f"Which column of {path} holds the label: {names}? Name it with --label-column, or several as A,B."
        )
    journal.assume(f"the columns {names} are the model's outputs, in that order")
    return found


def _unlabelled_column(header: list[str], manifest: Manifest) -> int | None:
    """Return the place of the column in which Roboflow marks the images without a class, or None if there is none."""
    is_extra = len(header) > 2 and not indices_by_name(["Unlabeled"], manifest)
    if "Unlabeled" in header and is_extra and (manifest.labels or len(header) - 1 != manifest.class_count):
        return header.index("Unlabeled")
    return None


def without_unlabelled(header: list[str], rows: list[Row], manifest: Manifest, path: Path) -> list[Row]:
    """Return the rows that Roboflow has not marked as unlabelled, or all of them if it has marked every one."""
    column = _unlabelled_column(header, manifest)
    kept = [(number, cells) for number, cells in rows if column is None or not number_in(cells[column])]
    if 0 < len(kept) < len(rows):
        journal.warn(f"Left out {len(rows) - len(kept)} row(s) that {path.name} marks as unlabeled.")
    return kept or rows


def read_targets(
    header: list[str], rows: list[Row], columns: list[int], manifest: Manifest, path: Path
) -> tuple[list[Any], tuple[str, ...] | None]:
    """Return each row's label, and the class names if the table gives them and the model has none."""
    if not any(cells[n] for _, cells in rows for n in columns):
        return [None] * len(rows), None
    if len(columns) > 1:
        values = read_numbers(header, rows, columns, path)
        places = list(indices_by_name((header[n] for n in columns), manifest).values())
        if len(set(places)) == len(columns) < (manifest.class_count or 0) and are_binary([values]):
            values = values @ np.eye(manifest.class_count or 0)[places]
        return list(values), None
    labels = [(number, cells[columns[0]]) for number, cells in rows]
    return _lists(labels, manifest, path) or _single(header, rows, columns[0], manifest, path)


def _lists(
    cells: list[tuple[int, str]], manifest: Manifest, path: Path
) -> tuple[list[Any], tuple[str, ...] | None] | None:
    """Read a column whose cells list several labels or numbers, such as "cat; dog", "0 3" or "[0.5, 1.2]".

    Return a vector for each cell, with 1 for each class that it lists or else with its numbers, and the class names if
    they were learned from the column. Return None if the cells are single labels.
    """
    whole = indices_by_name({cell for _, cell in cells}, manifest)
    by_spaces = not any(re.search("[;,|]", cell) for _, cell in cells)
    lists = [[cell] if cell in whole else _items(cell, by_spaces=by_spaces) for _, cell in cells]
    if all(len(items) == manifest.class_count and None not in map(number_in, items) for items in lists):
        vectors = [np.array(list(map(number_in, items))) for items in lists]
        if all(cell.startswith(("[", "(")) for _, cell in cells) or are_binary(vectors):
            return vectors, None
    names = {item for items in lists for item in items}
    has_several = any(len(items) > 1 for items in lists)
    is_evident = has_several and (
        len(indices_by_name(names, manifest)) == len(names) or any(cell.startswith("[") for _, cell in cells)
    )
    if not (is_evident or Task.of(manifest).label_type is LabelSet) or not manifest.class_count:
        return None
    match = match_classes(names, manifest, str(path))
    labels = np.arange(manifest.class_count)
    ticks = [np.isin(labels, [match.indices[item] for item in items]).astype(np.float32) for items in lists]
    return ticks, match.learned_names


def _items(cell: str, *, by_spaces: bool) -> list[str]:
    """Split a cell that lists several labels into those labels."""
    if cell.startswith(("[", "(")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [str(item).strip() for item in ast.literal_eval(cell)]
    parts = re.split(r"\s+" if by_spaces else "[;,|]", cell.strip("[]()"))
    return [item for part in parts if (item := part.strip(" '\""))]


def _single(
    header: list[str], rows: list[Row], column: int, manifest: Manifest, path: Path
) -> tuple[list[Any], tuple[str, ...] | None]:
    """Return the label in each cell of one column, and the class names if they were learned from it.

    Whole numbers are class indices, other numbers are values, and words are class names, which become indices.
    """
    cells = [(number, row[column]) for number, row in rows]
    for number, cell in cells:
        if not cell:
            raise InputError(f"Line {number} of {path} has no label. Fill it in or remove the line.")
    written = {cell for _, cell in cells}
    labels = manifest.labels or ()
    # Ratings from 1 to 5 are no indices of five classes, but they may be their names.
    are_names = written <= set(labels) and not written <= set(map(str, range(len(labels))))
    # So may $5 and 20%, where the model has a class for each.
    may_be_classes = Task.of(manifest).label_type is ClassIndex and len(written) <= (manifest.class_count or 0)
    words = [(n, cell) for n, cell in cells if number_in(cell) is None or cell.isalpha() or currency_of(cell)]
    are_amounts = not may_be_classes and not all(map(str.isalpha, written)) and holds_quantities(rows, column)
    if not are_names and (not words or are_amounts):
        values = read_numbers(header, rows, [column], path)[:, 0].tolist()
        are_indices = not words and all(value.is_integer() for value in values)
        return [int(value) for value in values] if are_indices else values, None
    if len(words) < len(cells) / 2 and not all(cell in labels for _, cell in words):
        raise InputError(f"Line {words[0][0]} of {path} has the label '{words[0][1]}', where the others are numbers.")
    match = match_classes(written, manifest, f"The column '{header[column]}' of {path}")
    return [match.indices[cell] for _, cell in cells], match.learned_names
