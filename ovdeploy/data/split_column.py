"""Picks the rows of the wanted split, where a column says which split each row belongs to."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.options import DataOptions
from ovdeploy.data.split_names import FOR_CALIBRATING, FOR_EVALUATION, SPLITS, check_split, choose_split, split_of
from ovdeploy.data.table_text import LABEL_COLUMNS, Row, plain_name
from ovdeploy.errors import InputError, first_few

# These names mean a split whatever the column holds, and the others only where it names splits.
_SURE_NAMES = ("split", "splits", "datasplit", "datasetsplit")
_LIKELY_NAMES = ("set", "subset", "partition", "usage", "dataset", "phase", "fold")
# A column of yes and no, with the split that each stands for.
_FLAGS = {
    "isvalid": ("val", "train"),
    "isval": ("val", "train"),
    "istest": ("test", "train"),
    "istrain": ("train", "test"),
    "istraining": ("train", "test"),
}
_LIKENESS = 0.75
_YES = ("1", "true", "yes")
_NO = ("0", "false", "no")
_SPELLINGS = {"trn": "train", "trainval": "train", "tst": "test", "holdout": "test", "heldout": "test"}


def rows_of_split(
    header: list[str], rows: list[Row], splits: Sequence[str], options: DataOptions, path: Path
) -> tuple[list[str], list[Row]]:
    """Return a table's header and the rows of the most preferred of `splits`, both without the column that names each
    row's split. All rows are kept if there is no such column, or if `splits` is empty.
    """
    for column, name in enumerate(header):
        if _is_taken(name, options):
            continue
        places = places_of_split(name, [cells[column] for _, cells in rows], splits, path)
        if places is not None:
            chosen = (rows[place] for place in places)
            rest = [(number, cells[:column] + cells[column + 1 :]) for number, cells in chosen]
            return header[:column] + header[column + 1 :], rest
    return header, rows


def records_of_split(records: Sequence[Any], splits: Sequence[str], options: DataOptions, path: Path) -> list[int]:
    """Return the indices of the records in the most preferred of `splits`, or all indices if the records have no key
    that names their split.
    """
    for key in dict.fromkeys(key for record in records if isinstance(record, Mapping) for key in record):
        if _is_taken(str(key), options):
            continue
        values = [record.get(key) if isinstance(record, Mapping) else None for record in records]
        cells = [str(value).strip() if isinstance(value, str | int | float) else "" for value in values]
        places = places_of_split(str(key), cells, splits, path)
        if places is not None:
            return places
    return list(range(len(records)))


def is_split_name(name: object) -> bool:
    """Say whether a column, key or array of this name may hold splits."""
    return plain_name(str(name)) in (*_SURE_NAMES, *_LIKELY_NAMES, *_FLAGS)


def places_of_split(name: str, cells: Sequence[str], splits: Sequence[str], path: Path) -> list[int] | None:
    """Return the indices of the `cells` that mark their row as being in the most preferred of `splits`.

    Return None if the column, whose header is `name`, does not name splits. Raise InputError if its values are unclear,
    or if the wanted split is missing.
    """
    values = set(cells) - {""}
    named = _splits_named(plain_name(name), values)
    if not named and (plain_name(name) not in _SURE_NAMES):
        return None
    # Any row will do for calibration.
    if not splits or (not named and (len(values) < 2 or splits == FOR_CALIBRATING)):
        return list(range(len(cells)))
    chosen = choose_split(named.values(), splits)
    if chosen is None:
        raise InputError(
            f"The column '{name}' of {path} holds {first_few(sorted(values))}, which do not say which rows are for "
            "training. Write train, val or test there, or remove the column to use every row."
        )
    # Other parts, such as "extra", are just not the one wanted. A slip of the keyboard may be.
    for value in sorted(values - named.keys()):
        if difflib.get_close_matches(plain_name(value), FOR_CALIBRATING, 1, _LIKENESS):
            raise InputError(f"The column '{name}' of {path} has '{value}'. Write train, val or test there.")
    if chosen == "train" and splits == FOR_EVALUATION and (others := set(cells) - named.keys()):
        raise InputError(
            f"The column '{name}' of {path} marks training rows, and the others as "
            f"{first_few(map(repr, sorted(others)))}. Write val or test in those to score."
        )
    check_split(chosen, splits, path)
    places = [place for place, cell in enumerate(cells) if named.get(cell) == chosen]
    journal.note(f"Using the {len(places):,} of {len(cells):,} rows of {path} that '{name}' marks as {chosen}")
    return places


def _is_taken(name: str, options: DataOptions) -> bool:
    """Tell whether a column holds the inputs or the labels, and so cannot name splits."""
    listed = f"{options.get('input_column') or ''},{options.get('label_column') or ''}".split(",")
    return plain_name(name) in (*LABEL_COLUMNS, *map(plain_name, filter(None, listed)))


def _splits_named(column: str, values: Collection[str]) -> dict[str, str]:
    """Return the split that each of a column's values stands for; nothing if it is no column of splits."""
    if column in _FLAGS and all(value.lower() in (*_YES, *_NO) for value in values):
        yes, no = _FLAGS[column]
        named = {value: yes if value.lower() in _YES else no for value in values}
        # With one value alone, is_valid is more likely to be about the row's quality.
        return named if len(set(named.values())) > 1 else {}
    if column in (*_SURE_NAMES, *_LIKELY_NAMES):
        named = {value: split for value in values if (split := _split_in(value))}
        return named if column in _SURE_NAMES or 2 * len(named) >= len(values) else {}
    # Under any other name, the values must be just the names of a training split and another.
    if not all(plain_name(value) in FOR_CALIBRATING for value in values):
        return {}
    named = {value: split for value in values if (split := _split_in(value))}
    return named if "train" in named.values() and len(set(named.values())) > 1 else {}


def _split_in(value: str) -> str | None:
    """Return train, val, test or calibration for a value such as Training, valid, PublicTest or test_2."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", value)
    word = _SPELLINGS.get(plain_name(value)) or split_of(plain_name(value)) or split_of(words)
    return next((split for split, words in SPLITS.items() if word in words), None)
