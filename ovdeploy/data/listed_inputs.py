"""Reads the texts and the rows of numbers that `predict` is given in files, and pairs a query with its passages."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.file_names import refuse_file_name
from ovdeploy.data.formats.number_tables import NumberTable
from ovdeploy.data.formats.tables import read_items
from ovdeploy.data.options import DataOptions
from ovdeploy.data.table_text import TABLE_SUFFIXES
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError
from ovdeploy.modalities.table import takes_rows
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Entities, Similarity


def listed_inputs(inputs: Sequence[Any], manifest: Manifest, options: DataOptions) -> list[tuple[str, Any]]:
    """Return a (name, item) pair for each input of `predict`, with each file replaced by the texts or rows in it.

    For a model that takes pairs of texts, a first input that is a text is the query, and is paired with each of the
    others.
    """
    if takes_rows(manifest):
        return [row for number, item in enumerate(inputs) for row in _rows(item, number, manifest, options)]
    task = Task.of(manifest)
    query = None
    if task.takes_pairs and inputs and isinstance(inputs[0], str) and not _is_table(inputs[0]):
        query, *inputs = inputs
        refuse_file_name(query, is_alone=not inputs)
        if not inputs:
            raise InputError(
                "This model takes a query or a question, and then one or more passages; or a table of pairs."
            )
    for item in inputs:
        if not _is_table(item):
            refuse_file_name(item, is_alone=len(inputs) == 1)
    items = [text for item in inputs for text in _texts(item, manifest, options, are_pairs=query is None)]
    items = items if query is None else [(query, item) for item in items]
    return [(_name(item, number), item) for number, item in enumerate(items)]


def _name(item: Any, number: int) -> str:
    is_pair = isinstance(item, tuple | list) and all(isinstance(text, str) for text in item)
    return " | ".join(item) if is_pair else item if isinstance(item, str) else f"input {number}"


def _is_table(item: Any) -> bool:
    is_path = isinstance(item, str | os.PathLike)
    return is_path and os.fspath(item).lower().endswith((*TABLE_SUFFIXES, ".json")) and os.path.isfile(item)  # noqa: PTH113


def _texts(item: Any, manifest: Manifest, options: DataOptions, *, are_pairs: bool) -> list[Any]:
    """Return the texts, or pairs of texts, in the file that `item` names; or else `item` itself."""
    if not _is_table(item):
        return [item]
    task = Task.of(manifest)
    path = Path(item)
    journal.note(f"Reading the texts in {path}")
    if path.suffix.lower() == ".txt" and not (are_pairs and task.takes_pairs):
        # A question's context is a whole document.
        return [read_text(path)] if task.takes_pairs and task.reads_in_windows else lines_of(read_text(path))
    manifest = manifest if are_pairs else dataclasses.replace(manifest, task=Task.name)
    header, rows, columns = read_items(path, options, manifest)
    if len(columns) == 1:
        return [cells[columns[0]] for _, cells in rows]
    if not are_pairs or task.label_type in (Similarity, Entities):
        first, second = (header[n] for n in columns)
        raise InputError(f"{path} has texts in '{first}' and in '{second}'. Name one with --input-column.")
    return [tuple(cells[n] for n in columns) for _, cells in rows]


def _rows(item: Any, number: int, manifest: Manifest, options: DataOptions) -> Iterator[tuple[str, Any]]:
    """Yield a (name, row of numbers) pair for each row of the table that `item` names. An item that is no path is
    yielded itself, with the name "input `number`".
    """
    if not isinstance(item, str | os.PathLike):
        yield f"input {number}", item
        return
    if not _is_table(item):
        raise InputError(f"This model takes rows of numbers, and {item} is not an existing CSV or Parquet file.")
    table = NumberTable(Path(item), manifest, options)
    yield from ((f"line {line} of {item}", row) for (line, _), row in zip(table.rows, table.values(), strict=True))
