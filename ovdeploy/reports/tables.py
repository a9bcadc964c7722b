"""Writes results as CSV that a spreadsheet opens safely."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.output_files import write_output

if TYPE_CHECKING:
    from ovdeploy.analysis.findings import ModuleRow
    from ovdeploy.analysis.sensitivity import SensitivityResult
    from ovdeploy.evaluation.confusion import Confusion

Rows = list[Sequence[object]]

_STARTS_A_FORMULA = ("=", "+", "-", "@")
_MODULE_COLUMNS = (
    "kind",
    "input_shape",
    "output_shape",
    "weight_shape",
    "parameters",
    "multiply_adds",
    "sparsity",
    "precision",
    "weights",
)


def write_csv(destination: StrPath, rows: Iterable[Sequence[object]], *, marks_encoding: bool = True) -> None:
    """Write rows as a CSV file. None and NaN become empty cells, and text is never taken for a formula.

    With `marks_encoding`, a file that is not plain ASCII begins with the byte order mark that Excel needs.
    """
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    content = text.getvalue()
    # Excel reads UTF-8 only after a byte order mark, which trips up scripts: so only where it is needed.
    encoding = "utf-8-sig" if marks_encoding and not content.isascii() else "utf-8"
    write_output(destination, content.encode(encoding, "backslashreplace"))


def _cell(value: object) -> object:
    """Return a value as it goes into a cell: with a quote before text that looks like a formula, and None for NaN."""
    if (
        isinstance(value, str)
        and not re.fullmatch(r"[+-]\d+(\.\d+)?", value)
        and (value.lstrip().startswith(_STARTS_A_FORMULA) or value.startswith(("\t", "\r", "\n")))
    ):
        return f"'{value}"
    return None if isinstance(value, float) and math.isnan(value) else value


def module_table(modules: Sequence[ModuleRow]) -> Rows:
    """Return the header and the rows of the table by module."""

    def cell(value: object) -> object:
        return "x".join("?" if size is None else str(size) for size in value) if isinstance(value, tuple) else value

    rows = [(row.name, *(cell(getattr(row, column)) for column in _MODULE_COLUMNS)) for row in modules]
    return [("module", *_MODULE_COLUMNS), *rows]


def confusion_table(confusion: Confusion) -> Rows:
    """Return a confusion matrix as a header of predicted classes and a row for each true class."""
    rows = [(label, *counts) for label, counts in zip(confusion.labels, confusion.counts, strict=True)]
    return [("true \\ predicted", *confusion.labels), *rows]


def sensitivity_table(result: SensitivityResult) -> Rows:
    """Return a header, and for each layer a row with its metric and output error at each level."""
    names = result.level_names
    header = (
        "layer",
        "kind",
        *(f"{result.metric} {name}" for name in names),
        *(f"output error {n}" for n in names[1:]),
    )
    return [header, *((layer.name, layer.kind, *layer.values, *layer.output_errors[1:]) for layer in result.layers)]
