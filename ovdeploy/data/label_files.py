"""Reads a file of class names, in class order."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy.data.table_text import parse_delimited, plain_name
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist

_NAME_COLUMNS = ("name", "classname", "labelname", "displayname", "label", "labels", "class", "classes", "category")
_INDEX = re.compile(r"[0-9]{1,9}(\.0*)?")


def read_labels(path: Path) -> tuple[str, ...]:
    """One name a line, a table of indices and names, or JSON."""
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            labels = labels_in(json.loads(text))
        elif path.suffix.lower() in (".csv", ".tsv"):
            labels = _from_table(text, path)
        else:
            labels = _from_lines(text)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a list of labels, or a map of them by index: {gist(error)}.") from error
    if not labels:
        raise InputError(f"{path} holds no labels. Write one a line, in class order.")
    return labels


def labels_in(stored: Any) -> tuple[str, ...]:
    """From a list, or a map from index to name or from name to index. Raises ValueError."""
    if isinstance(stored, dict):
        is_by_name = all(isinstance(value, int) for value in stored.values()) or not _are_indices(list(stored))
        keys, values = list(stored), list(stored.values())
        indices, names = (values, keys) if is_by_name else (keys, values)
        if not _are_indices(indices):
            raise ValueError(f"neither its keys ({first_few(stored, 3)}) nor its values are all class indices")
        stored = _in_order(indices, names)
    if not isinstance(stored, list | tuple):
        raise ValueError("it holds a single value")
    # ImageNet's class index pairs each WordNet id with its name.
    names = [name[-1] if isinstance(name, list) and name else name for name in stored]
    if any(isinstance(name, dict | list) for name in names):
        raise ValueError("it holds objects where names are wanted")
    return tuple(map(str, names))


def _are_indices(values: Sequence[Any]) -> bool:
    return all(_INDEX.fullmatch(str(value).strip()) for value in values)


def _in_order(indices: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    by_index = {int(float(index)): name for index, name in zip(indices, names, strict=True)}
    if missing := [index for index in range(len(names)) if index not in by_index]:
        raise ValueError(f"the indices must run from 0 to {len(names) - 1}, and {missing[0]} has no name")
    return [by_index[index] for index in range(len(names))]


def _from_lines(text: str) -> tuple[str, ...]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [re.fullmatch(rf"{index}[\s:,]+(.+)", line) for index, line in enumerate(lines)]
    return tuple(match[1] for match in numbered if match) if all(numbered) else tuple(lines)


def _from_table(text: str, path: Path) -> tuple[str, ...]:
    table = parse_delimited(text, _NAME_COLUMNS, str(path))
    rows = [cells for _, cells in table.rows]
    # In a table without a header, a class may itself be called "label".
    if not table.has_header or any(map(_INDEX.fullmatch, rows[0])):
        rows = [cells for _, cells in parse_delimited(text, (), str(path)).rows]
        if rows and all(len(cells) == 2 for cells in rows) and _are_indices([cells[0] for cells in rows]):
            return tuple(_in_order(*zip(*rows, strict=True)))
        return _from_lines(text)
    header = [plain_name(cell) for cell in rows[0]]
    columns = [[cells[n] if n < len(cells) else "" for cells in rows[1:]] for n in range(len(header))]
    named = [columns[header.index(name)] for name in _NAME_COLUMNS if name in header]
    names = next((column for column in named if not _are_indices(column)), named[0])
    if not all(names):
        raise ValueError(f"line {table.rows[names.index('') + 1][0]} has no name")
    numbers = [column for column in columns if column is not names and _are_indices(column)]
    # Of several columns of numbers, the indices are those that start at 0.
    indices = min(numbers, key=lambda column: min(map(float, column), default=0), default=None)
    return tuple(_in_order(indices, names) if indices else names)
