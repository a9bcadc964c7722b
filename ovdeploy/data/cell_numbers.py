"""Reads the numbers in a table's cells, as spreadsheets format them."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovdeploy.data.table_text import NUMBER, Row
from ovdeploy.errors import InputError
from ovdeploy.signature import Array

_PLAIN = re.compile(r"-?(?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)")
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}(?P<more>(?P=mark)\d{3})*(?P<decimals>(?!(?P=mark))[.,]\d*)?"
)
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d[\d.' ]*,\d+")
# Unicode keeps the later currency signs, such as those of the euro and the rupee, in one block.
_CURRENCY = re.compile(" ?([$£¥\u20a0-\u20c0]) ?")
# Where these stand before an amount, a comma before three digits parts thousands.
_THOUSANDS = re.compile(r"[+-]?[$£¥₹] ?[+-]?[1-9]\d{0,2},\d{3}")
_UNIT = re.compile(r"^[A-Z]{1,3}(?=[ $])|[^\d\W]{1,7}\d?$|[%‰°/()~<>]")


def number_in(cell: str) -> float | None:
    """Return the number in a cell, or None if it holds no finite number.

    The number may have a decimal comma, a currency sign and marks between thousands. True and false are 1 and 0.
    """
    if _PLAIN.fullmatch(cell):
        return float(cell)
    cell = {"true": "1", "false": "0"}.get(cell.lower(), _without_currency(cell))
    grouped = _GROUPED.fullmatch(cell)
    if grouped and (grouped["mark"] in "' " or grouped["more"] or grouped["decimals"]):
        cell = cell.replace(grouped["mark"], "")
    value = float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else math.nan
    return value if math.isfinite(value) else None


def _without_currency(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    amount, signs = _CURRENCY.subn("", cell, count=1)
    if not signs or re.search(r"\d" + _CURRENCY.pattern + r"\d", cell):
        return cell
    if _THOUSANDS.fullmatch(cell):
        return amount.replace(",", "")
    # Accountants put a loss in brackets.
    if amount.startswith("(") and amount.endswith(")"):
        return f"-{amount[1:-1]}"
    return amount


def currency_of(cell: str) -> str | None:
    """Return the currency sign in a cell, if it has one."""
    found = _CURRENCY.search(cell)
    return found[1] if found else None


def is_quantity(cell: str) -> bool:
    """Say whether a cell holds a number, even one with a unit that cannot be read, as 12% and 3 kg have."""
    if number_in(cell) is not None:
        return True
    return number_in(_UNIT.sub("", unicodedata.normalize("NFKC", cell)).strip()) is not None


def holds_quantities(rows: Sequence[Row], column: int) -> bool:
    """Say whether most of a column's filled cells are quantities."""
    filled = [cells[column] for _, cells in rows if cells[column]]
    return 2 * sum(map(is_quantity, filled)) > len(filled)


def read_numbers(header: list[str], rows: list[Row], columns: list[int], path: Path) -> Array:
    """Return an array of the numbers in these rows and columns of a table.

    Raise InputError, naming the cell, if one holds no number, mixes currencies or is ambiguous, as 1,250 may be.
    """
    values = np.array([[number_in(cells[n]) for n in columns] for _, cells in rows], np.float64)
    bad = np.argwhere(np.isnan(values))
    if len(bad):
        number, cells = rows[bad[0, 0]]
        column = columns[bad[0, 1]]
        cell = cells[column]
        message = f"{_place(number, path)} has {repr(cell[:40]) if cell else 'nothing'} in '{header[column]}'"
        message += ", where a number is needed."
        if len(bad) > 1:
            message += f" {len(bad) - 1:,} more cell(s) hold none."
        if is_quantity(cell):
            example = ": 12% may be 12 or 0.12" if "%" in cell else ""
            message += f" Write plain numbers, on the scale that the model was trained on{example}."
        raise InputError(message)
    for column in columns:
        _refuse_mixed_currencies(header[column], rows, column, path)
    _refuse_ambiguous(header, rows, columns, path)
    return values


def _place(number: int, path: Path) -> str:
    return f"{'Row' if path.suffix.lower() == '.parquet' else 'Line'} {number} of {path}"


def _refuse_mixed_currencies(name: str, rows: list[Row], column: int, path: Path) -> None:
    if not currency_of("".join(cells[column] for _, cells in rows)):
        return
    first = None
    for number, cells in rows:
        sign = currency_of(cells[column])
        first = first or sign
        if sign not in (None, first):
            raise InputError(
                f"{_place(number, path)} has '{cells[column]}' in '{name}', and earlier amounts are in {first}. "
                "Write them all in one currency."
            )


def _refuse_ambiguous(header: list[str], rows: list[Row], columns: list[int], path: Path) -> None:
    """Raise InputError for a number such as 1,250, whose separator could mark either thousands or decimals. It is
    accepted if another cell uses the same separator for decimals.
    """
    doubtful: list[tuple[int, int, str, str]] = []
    decimal_marks: set[str] = set()
    with_whole_numbers: set[int] = set()
    for number, cells in rows:
        for column in columns:
            cell = cells[column]
            digits = cell if cell.isdecimal() or _PLAIN.fullmatch(cell) else _without_currency(cell)
            if _DOUBTFUL.fullmatch(digits):
                doubtful.append((number, column, cell, digits))
            elif digits.lstrip("+-").isdecimal():
                with_whole_numbers.add(column)
            elif (found := re.search(r"([.,])\d*$", digits)) and digits.count(found[1]) == 1:
                decimal_marks.add(found[1])
    # Labels and features are read apart, and only the other columns may show that the table has decimal commas.
    has_commas = bool(doubtful) and any(_has_decimal_comma(cell) for _, cells in rows for cell in cells)
    for number, column, cell, digits in doubtful:
        mark = digits[-4]
        # Parquet stores true numbers, which are written with a point here.
        if mark in decimal_marks or (path.suffix.lower() == ".parquet" and _PLAIN.fullmatch(cell)):
            continue
        # A point is decimal as a rule, but hardly in money, or in a column that has both 1.250 and 3.
        is_padded = digits.endswith("0") and column in with_whole_numbers
        if mark == "," or decimal_marks or has_commas or is_padded or currency_of(cell):
            raise InputError(
                f"{_place(number, path)} has '{cell}' in '{header[column]}', whose separator could mark thousands or "
                "decimals. Write numbers with a decimal point, and with nothing between thousands."
            )


def _has_decimal_comma(cell: str) -> bool:
    digits = _without_currency(cell) if "," in cell else ""
    return bool(_DECIMAL_COMMA.fullmatch(digits)) and not _DOUBTFUL.fullmatch(digits)
