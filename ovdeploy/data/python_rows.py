"""Recognises data in Python that is a table: a data frame, or dicts or tuples with several texts or numbers in each."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.labels import indices_by_name
from ovdeploy.data.table_text import Record, plain_name
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.table import takes_rows
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Answers, Entities, Judgements, Similarity

# The labels of the text tasks that have readers of their own.
_TEXT_LABELS = (Similarity, Judgements, Entities, Answers)


def as_records(source: Any, manifest: Manifest) -> tuple[Any, list[Record] | None]:
    """Return the data, and its rows as (number, dict) pairs if it is a table, or else None.

    The check takes the first item of an iterator, so the caller must go on with the returned data, which has that item
    back.
    """
    if not (takes_rows(manifest) or isinstance(manifest.preprocessing, Tokenizing)):
        return source, None
    if hasattr(source, "itertuples"):
        return source, list(enumerate(source.rename(columns=str).to_dict("records"), 1))
    if isinstance(source, Iterator):
        first = list(itertools.islice(source, 1))
        source = itertools.chain(first, source)
    else:
        is_indexed = hasattr(source, "__getitem__") and not isinstance(source, Mapping) and length_hint(source)
        first = [source[0]] if is_indexed and (isinstance(source, list) or not takes_rows(manifest)) else []
    if not first or not _is_row(first[0], manifest):
        return source, None
    return source, [(number, _record(row, manifest)) for number, row in enumerate(source, 1)]


def _is_row(row: Any, manifest: Manifest) -> bool:
    """Tell whether an item is a table's row for this model, and not a sample that a loader might yield."""
    if takes_rows(manifest):
        count = sum(isinstance(cell, numbers.Real) for cell in row.values()) if isinstance(row, Mapping) else 0
        return (
            count > 1
            and count >= (manifest.signature.inputs[0].shape[1] or 0)
            and not any(np.ndim(c) for c in row.values())
        )
    has_own_reader = Task.of(manifest).label_type in _TEXT_LABELS
    if isinstance(row, Mapping):
        names = {plain_name(str(key)) for key in row}
        if has_own_reader:
            return "inputids" not in names and names != {"text"}
        return any(set(pair) <= names for pair in manifest.modality.column_pairs) and not names & {"text", "inputids"}
    cells = _flat(row)
    if not (len(cells) in (2, 3) and all(isinstance(text, str) for text in cells[:2])):
        return False
    # To a classifier, a text and the name of a class are a sample and its label.
    return has_own_reader or (len(cells) == 3 and np.ndim(cells[2]) == 0 and not indices_by_name(cells[1:2], manifest))


def _flat(row: Any) -> list[Any]:
    """Return the cells of `(a, b, label)` or of `((a, b), label)` as one list."""
    if not isinstance(row, tuple) or not row:
        return []
    return [*row[0], *row[1:]] if isinstance(row[0], tuple) and len(row[0]) == len(row) == 2 else list(row)


def _record(row: Any, manifest: Manifest) -> dict[str, Any]:
    """Return a row as a dict, naming a tuple's cells after the task's usual columns."""
    if isinstance(row, Mapping):
        return dict(row)
    is_asked = Task.of(manifest).label_type is Answers
    return dict(
        zip(("question", "context", "answers") if is_asked else ("text1", "text2", "label"), _flat(row), strict=False)
    )
