"""Finds the rows that sum up a table, as spreadsheets add them. They are no samples."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovdeploy import journal
from ovdeploy.data.cell_numbers import number_in
from ovdeploy.data.table_text import ID_COLUMNS, Row, plain_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array

_SUMS = "(grand |sub-? ?)?totals?|sums?|summe|gesamt(summe|ergebnis)?|somme|suma|totale|totaal|合计|合計|总计|итого"
# These may as well be a class or a name.
_STATISTICS = (
    r"means?|averages?|avg|median|min(imum)?|max(imum)?|std|st(an)?d(ard)?\.? ?dev(iation)?|count|all|overall|"
    "mittelwert|durchschnitt|moyenne|promedio|平均"
)
_SUM_TITLE = re.compile(rf"(?i)\W*(\w+ )?({_SUMS})\W*(\(.*\))?")
_TITLE = re.compile(rf"(?i)\W*(\w+ )?({_SUMS}|{_STATISTICS})\b(\W+\w+){{0,3}}\W*")
# A number, an id such as A-17, or a file's name.
_KEY = re.compile(r"\S*\d\S*|.*\.[A-Za-z]\w{2,3}")
# Untitled totals are sought in this many rows at the end.
_END_ROWS = 3
# With fewer rows than this, one may sum up the others by chance.
_LEAST_ROWS = 5
_ROWS_SEEN = 200
_ALL_STATISTICS = ("sum", "mean", "median", "min", "max", "std", "count")


def without_totals(header: list[str], rows: list[Row], path: Path) -> list[Row]:
    """Return a table's rows without those that sum it up, such as a last row of totals or means. Raise InputError for a
    row that could be either a sample or a summary.
    """
    columns = [n for n, name in enumerate(header) if plain_name(name) not in ID_COLUMNS]
    totals = _titled_totals(rows, columns, path)
    totals |= _untitled_totals([row for row in rows if row[0] not in totals], columns, path)
    if totals:
        journal.note(f"Leaving out the totals in {path}: line {first_few(sorted(totals))}")
    return [row for row in rows if row[0] not in totals]


def _titled_totals(rows: list[Row], columns: list[int], path: Path) -> set[int]:
    """Return the line numbers of the summary rows that begin with a word such as Total or Mean. Raise InputError if a
    row below the samples is called a total, but its numbers do not fit.
    """
    titles = {number: title for number, cells in rows if (title := _title_of(cells))}
    untitled = _Rows([row for row in rows if row[0] not in titles], columns)
    if not untitled.rows:
        return set()
    totals = {number for number, cells in rows if number in titles and untitled.holds_keys(cells.index(titles[number]))}
    # Among names, texts or classes, such a word needs its numbers to bear it out.
    first = untitled.rows[0][0]
    last = untitled.rows[-1][0]
    doubtful = {n for n, title in titles.items() if not first < n < last or _SUM_TITLE.fullmatch(title)} - totals
    samples = _Rows([row for row in rows if row[0] not in totals and row[0] not in doubtful], columns)
    section: list[Row] = []
    for number, cells in rows:
        if number not in doubtful:
            section.append((number, cells))
        elif samples.are_summed_up_by(cells, _ALL_STATISTICS) or _Rows(section, columns).are_summed_up_by(
            cells, ["sum"]
        ):
            totals.add(number)
            section = []
        elif number > last and _SUM_TITLE.fullmatch(titles[number]) and len(samples.numbers_in(cells)) > 1:
            raise InputError(
                f"Line {number} of {path} begins with '{titles[number]}', but its numbers do not sum up the other "
                "rows. Remove it, or rename it if it is a sample."
            )
    return totals


def _title_of(cells: list[str]) -> str | None:
    """Return a row's first filled cell, if that could be the title of a summary."""
    first = next(filter(None, cells), "")
    return first if _TITLE.fullmatch(first) and not _KEY.fullmatch(first) else None


def _untitled_totals(rows: list[Row], columns: list[int], path: Path) -> set[int]:
    """Return the line numbers of the first row, or of the last few, if they hold the sums or the means of the other
    rows. Raise InputError for a complete row of means, which could as well be a sample.
    """
    if len(rows) <= _LEAST_ROWS:
        return set()
    counts = range(min(_END_ROWS, len(rows) - _LEAST_ROWS), 0, -1)
    for end, rest in [*((rows[-count:], rows[:-count]) for count in counts), (rows[:1], rows[1:])]:
        others = _Rows(rest, columns)
        if not all(others.are_summed_up_by(cells, ("sum", "mean")) for _, cells in end):
            continue
        has_gaps = all(others.is_gap_in(cells) for _, cells in end)
        # One column alone may fit by chance.
        if not has_gaps and any(len(others.numbers_in(cells)) < 2 for _, cells in end):
            continue
        if not has_gaps and not any(others.are_summed_up_by(cells, ("sum",)) for _, cells in end):
            raise InputError(
                f"Line {end[0][0]} of {path} holds the means of the other rows. Remove it; or if it is a sample, "
                "move it among the others."
            )
        return {number for number, _ in end}
    return set()


class _Rows:
    """A table's rows, with the means to test whether another row holds their sums or other statistics."""

    def __init__(self, rows: Sequence[Row], columns: list[int]) -> None:
        self.rows = rows
        self._columns = columns
        self._values = functools.cache(self._read_column)

    def holds_keys(self, column: int) -> bool:
        """Say whether the column's filled cells are all numbers, ids or file names, so that a word such as Total in it
        cannot be a sample's.
        """
        seen = [cells[column] for _, cells in self.rows[:_ROWS_SEEN]]
        return all(_KEY.fullmatch(cell) or not cell for cell in seen)

    def is_gap_in(self, cells: list[str]) -> bool:
        """Say whether a row leaves a cell empty that all these rows fill."""
        return any(not cell and all(own[n] for _, own in self.rows) for n, cell in enumerate(cells))

    def numbers_in(self, cells: list[str]) -> dict[int, float]:
        numbers = {n: number_in(cells[n]) for n in self._columns}
        return {n: value for n, value in numbers.items() if value is not None}

    def are_summed_up_by(self, cells: list[str], statistics: Sequence[str]) -> bool:
        """Say whether the row `cells` is a summary of these rows: each of its numbers is one of the `statistics`, such
        as "sum", of its column, up to rounding. Rows that could match by chance do not count.
        """
        numbers = self.numbers_in(cells)
        for column, value in numbers.items():
            found = self._statistics(column)
            decimals = re.search(r"[.,](\d+)\D*$", cells[column])
            rounding = 0.501 * 10.0 ** -(len(decimals[1]) if decimals else 0)
            errors = [abs(found[name] - value) for name in statistics if name in found]
            if not any(error <= rounding + 1e-6 * abs(value) for error in errors):
                return False
        # A sample may be average by chance, but then its values are usual ones, as a class number is.
        is_new = any(value != 0 and value not in self._values(column) for column, value in numbers.items())
        # The minimum and the maximum never are new, so they need several columns instead.
        return is_new or ("max" in statistics and len(numbers) > 2 and len(self.rows) >= _LEAST_ROWS)

    def _statistics(self, column: int) -> dict[str, float]:
        values = self._values(column)
        found = {"count": float(len(self.rows))}
        if len(values) > 1:
            with np.errstate(all="ignore"):
                found.update(sum=values.sum(), mean=values.mean(), median=np.median(values), std=values.std(ddof=1))
            found.update(min=values.min(), max=values.max())
        return found

    def _read_column(self, column: int) -> Array:
        numbers = (number_in(cells[column]) for _, cells in self.rows)
        return np.array([number for number in numbers if number is not None])
