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

STRUCTURED_SUFFIXES = (".json", ".yaml", ".yml", ".csv", ".tsv")
_NAME_COLUMNS = ("name", "classname", "labelname", "displayname", "label", "labels", "class", "classes", "category")
_VALUE_COLUMNS = ("pixelvalue", "value", "index", "id", "classid")
_INDEX = re.compile(r"[0-9]{1,9}(\.0*)?")
_NUMBER_FIRST = re.compile(r"\s*(?P<index>[0-9]{1,9})[\s:,](?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+)[ \t](?P<index>[0-9]{1,9})\s*")
# A line of CVAT's labelmap.txt, and one of CamVid's label_colors.txt.
_COLOUR_LINES = (
    re.compile(r"(?P<name>.+?)\s*:\s*(?P<r>\d{1,3})\s*,\s*(?P<g>\d{1,3})\s*,\s*(?P<b>\d{1,3})\s*(:.*)?"),
    re.compile(r"(?P<r>\d{1,3})\s+(?P<g>\d{1,3})\s+(?P<b>\d{1,3})\s+(?P<name>.+)"),
)

# What stands for a class in a mask: a number, or red, green and blue.
PixelValue = int | tuple[int, ...]


def read_labels(path: Path, *, keeps_spaces: bool = False) -> tuple[str, ...]:
    """Return the class names in a file, in class order.

    The file may have one name a line, a table of indices and names, JSON, YOLO's YAML, or names with colours.
    With `keeps_spaces`, the names in JSON and YAML are not stripped.
    """
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            labels = labels_in(json.loads(text), keeps_spaces=keeps_spaces)
        elif path.suffix.lower() in (".yaml", ".yml"):
            from ovdeploy.data.yaml_text import parse_yaml

            stored = parse_yaml(text, as_text=True)
            stored = stored.get("names", stored) if isinstance(stored, dict) else stored or []
            labels = labels_in(stored, keeps_spaces=keeps_spaces)
        elif colours := _by_colour(text, path):
            labels = tuple(colours.values())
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


def read_mask_classes(path: Path) -> dict[PixelValue, str]:
    """Return each class's name by its colour or its value in the masks. A plain list of names gives an empty dict."""
    text = read_text(path)
    if colours := _by_colour(text, path):
        return colours
    if path.suffix.lower() not in (".csv", ".txt"):
        return {}
    rows = parse_delimited(text, _NAME_COLUMNS, str(path)).rows
    header = [plain_name(cell) for cell in rows[0][1]] if rows else []
    columns = [next((header.index(n) for n in names if n in header), -1) for names in (_VALUE_COLUMNS, _NAME_COLUMNS)]
    if min(columns) >= 0:
        pairs = [(n, [(cells + [""] * len(header))[c] for c in columns]) for n, cells in rows if cells != rows[0][1]]
        for number, (value, name) in pairs:
            if not (name and _INDEX.fullmatch(value)):
                raise InputError(f"Line {number} of {path} must have a name, and a whole number as its pixel value.")
    else:
        # Each row but a header has a number and a name, in either order.
        pairs = [(n, sorted(filter(None, cells), key=lambda cell: not _INDEX.fullmatch(cell))) for n, cells in rows]
        pairs = pairs[1:] if pairs and not _INDEX.fullmatch(pairs[0][1][0]) else pairs
        if not all(len(cells) == 2 and _INDEX.fullmatch(cells[0]) for _, cells in pairs):
            return {}
    return _once_each(sorted((int(float(value)), name) for _, (value, name) in pairs), path)


def _by_colour(text: str, path: Path) -> dict[PixelValue, str]:
    """Return each class's name by its colour, or an empty dict if the file gives no colours."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    for pattern in _COLOUR_LINES:
        matches = [match for _, line in lines if (match := pattern.fullmatch(line))]
        if 2 * len(matches) > len(lines):
            for number, line in lines:
                if not pattern.fullmatch(line):
                    raise InputError(
                        f"Line {number} of {path}, '{line}', must give a class and its colour as the others do."
                    )
            return _once_each([(tuple(int(match[band]) for band in "rgb"), match["name"]) for match in matches], path)
    if path.suffix.lower() != ".csv":
        return {}
    header, *rows = parse_delimited(text, _NAME_COLUMNS, str(path)).rows or [(0, [])]
    columns = [{"red": "r", "green": "g", "blue": "b"}.get(name, name) for name in map(plain_name, header[1])]
    name = next((name for name in _NAME_COLUMNS if name in columns), None)
    if name is None or not {*"rgb"} <= set(columns):
        return {}
    records = [(number, dict(zip(columns, cells, strict=False))) for number, cells in rows if cells != header[1]]
    for number, record in records:
        if not (record.get(name) and _are_indices([record.get(band) for band in "rgb"])):
            raise InputError(f"Line {number} of {path} must have a name, and whole numbers for red, green and blue.")
    return _once_each([(tuple(int(float(row[band])) for band in "rgb"), row[name]) for _, row in records], path)


def _once_each(pairs: Sequence[tuple[PixelValue, str]], path: Path) -> dict[PixelValue, str]:
    """Return a dict from pixel value to class name. Raise InputError if two classes share a value, or if a colour has a
    number above 255.
    """
    names: dict[PixelValue, str] = {}
    for value, name in pairs:
        if isinstance(value, tuple) and max(value) > 255:
            raise InputError(f"{path} gives '{name}' the colour {value}. Each number must be from 0 to 255.")
        if names.setdefault(value, name) != name:
            raise InputError(f"{path} gives {value} to both '{names[value]}' and '{name}'. Give each class its own.")
    return names


def labels_in(stored: Any, *, keeps_spaces: bool = False) -> tuple[str, ...]:
    """Return the class names in a list, or in a map from index to name or from name to index. Raise ValueError
    otherwise.
    """
    if isinstance(stored, dict):
        is_by_name = all(isinstance(value, int) for value in stored.values()) or not _are_indices(list(stored))
        keys = list(stored)
        values = list(stored.values())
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
    if None in names:
        raise ValueError(f"class {names.index(None)} has no name")
    return tuple(str(name) if keeps_spaces else str(name).strip() for name in names)


def _are_indices(values: Sequence[Any]) -> bool:
    return all(_INDEX.fullmatch(str(value).strip()) for value in values)


def _in_order(indices: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    by_index = {int(float(index)): name for index, name in zip(indices, names, strict=True)}
    if missing := [index for index in range(len(names)) if index not in by_index]:
        raise ValueError(f"the indices must run from 0 to {len(names) - 1}, and {missing[0]} has no name")
    return [by_index[index] for index in range(len(names))]


def _from_lines(text: str) -> tuple[str, ...]:
    """Return the class names in a text with one on each line, without any class numbers beside them."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    # CVAT's labelmap.txt for masks of indices has fields for colours, and leaves them empty.
    fields = [line.split(":") for line in lines if not line.startswith("#")]
    if fields and all(len(parts) == 4 and not parts[1] for parts in fields):
        return tuple(parts[0] for parts in fields)
    numbered = [re.fullmatch(rf"{index}[\s:,]+(.+)", line) for index, line in enumerate(lines)]
    return tuple(match[1] for match in numbered if match) if all(numbered) else names_by_number(lines) or tuple(lines)


def names_by_number(lines: Sequence[str]) -> tuple[str, ...]:
    """Return the names in class order if each line has another name, with its class number before or after it.

    Return nothing otherwise, as for "grade 0" and "grade 1". A name of white space alone becomes one space.
    """
    for pattern in (_NUMBER_LAST, _NUMBER_FIRST):
        names = {int(match["index"]): match["name"].strip() or " " for match in map(pattern.fullmatch, lines) if match}
        if sorted(names) == list(range(len(lines))) and len(set(names.values())) == len(lines) > 1:
            return tuple(names[index] for index in sorted(names))
    return ()


def _from_table(text: str, path: Path) -> tuple[str, ...]:
    """Return the class names in a CSV or TSV text, ordered by its column of indices if it has one."""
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
