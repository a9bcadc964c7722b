"""Reads tables of numbers, for a model that takes one row at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.cell_numbers import holds_quantities, is_quantity, number_in, read_numbers
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.formats.base import Source, TableReader
from ovdeploy.data.labels import indices_by_name
from ovdeploy.data.options import DataOptions
from ovdeploy.data.parquet_classes import records_for
from ovdeploy.data.table_labels import label_columns, read_targets
from ovdeploy.data.table_rows import sample_rows
from ovdeploy.data.table_text import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    RECORD_SUFFIXES,
    Row,
    Table,
    are_numbered,
    column_named,
    group_column,
    parse_delimited,
    plain_name,
    table_of,
)
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, nearest
from ovdeploy.modalities.table import TablePreprocessing, feature_count, takes_rows
from ovdeploy.signature import Array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample, Values

_ID_NAME = re.compile(r"(?i:[ _.-]id)$|[a-z]I[dD]$")


class NumberTable:
    """A table of numbers, in which the columns that are the model's features have been found."""

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        options: DataOptions,
        table: Table | None = None,
        splits: Sequence[str] = (),
    ) -> None:
        """Read the table at `path`, or take `table` for rows from Python. Without `splits`, every split's rows are
        kept.
        """
        self.path = path
        self._manifest = manifest
        self._options = options
        self._count = feature_count(manifest.signature.inputs) or 0
        self._names: tuple[str, ...] = getattr(manifest.preprocessing, "names", ())
        self.header, self.rows, self._has_header = self._read(table, splits)
        self._group = group_column(self.header, options.get("group_by"))
        # The columns that only their place at the end of the row tells from the features.
        self.guessed_targets: list[int] = []
        self.features = self._feature_columns()

    @property
    def modality(self) -> TablePreprocessing:
        """Return the preprocessing that knows the features by their columns' names."""
        names = tuple(self.header[n] for n in self.features)
        return TablePreprocessing(self._names or (names if self._has_header else ()))

    def values(self) -> Array:
        """Return the features of all the rows as one array of the model's type."""
        numbers = read_numbers(self.header, self.rows, self.features, self.path)
        with np.errstate(over="ignore"):
            return numbers.astype(self._manifest.signature.inputs[0].dtype)

    def dataset(self, *, labelled: bool) -> Indexed:
        """Return a sample for each row, with its label if `labelled`."""
        header = self.header
        rows = self.rows
        path = self.path
        group = self._group
        taken = [*self.features, group]
        wanted = self._options.get("label_column")
        is_regressor = self._manifest.task_known and Task.of(self._manifest).label_type is Values
        if is_regressor and not wanted:
            taken += self._remarks()
        labels = label_columns(header, rows, taken, wanted, self._manifest, path) if labelled else []
        if is_regressor:
            read_numbers(header, rows, [n for n in labels if any(cells[n] for _, cells in rows)], path)
        told = f"labels in {first_few(repr(header[n]) for n in labels)}" if labels else "no labels"
        note = f"Reading {path}: {len(self.features)} features"
        journal.note(f"{note}, {told}" if labelled else note)
        values = self.values()
        name = self._manifest.signature.inputs[0].name
        targets, class_names = read_targets(header, rows, labels, self._manifest, path)
        places = [(number, None if group is None else cells[group] or None) for number, cells in rows]

        def load(index: int) -> Sample:
            number, own_group = places[index]
            return Sample({name: values[[index]]}, targets[index], None, f"line {number} of {path}", own_group)

        return Indexed(len(rows), load, class_names)

    def _read(self, table: Table | None, splits: Sequence[str]) -> tuple[list[str], list[Row], bool]:
        """Return the table's header, its rows of samples, and whether the header is the table's own."""
        if table is None and self.path.suffix.lower() in RECORD_SUFFIXES:
            table = table_of(records_for(self.path, self._manifest))
        elif table is None:
            named = [*self._listed("input_column"), *self._listed("label_column"), *self._names]
            known = {plain_name(name) for name in (*LABEL_COLUMNS, *named) if number_in(name) is None}
            table = parse_delimited(read_text(self.path), known, str(self.path), may_have_gaps=True)
        first = [cell for cell in table.rows[0][1] if cell] if table.rows else []
        has_header = table.has_header or are_numbered(first) or 2 * sum(not is_quantity(c) for c in first) > len(first)
        # A feature that the model is known to take is no column of splits, whatever its name.
        options: DataOptions = {**self._options, "input_column": ",".join(self._listed("input_column") or self._names)}
        return *sample_rows(table, self.path, options, splits, has_header=has_header), has_header

    def _remarks(self) -> list[int]:
        """Return the indices of the columns of text, such as notes, that are neither features nor a regressor's target.
        Return none if no other column could be the target.
        """
        names = {n: name for n, name in enumerate(self.header) if n not in (*self.features, self._group)}
        others = [n for n, name in names.items() if plain_name(name) not in ID_COLUMNS]
        outputs = indices_by_name(self.header, self._manifest)
        named = [n for n in others if plain_name(names[n]) in ("label", "target", "y") or names[n] in outputs]
        targets = [n for n in others if n in named or holds_quantities(self.rows, n)]
        return [n for n in others if n not in targets] if targets else []

    def _refuse_row_numbers(self, column: int) -> None:
        """Refuse a first column that only counts the rows: taken as a feature, it would shift all the others."""
        name = self.header[column]
        values = [number_in(cells[column]) for _, cells in self.rows]
        steps = np.diff(np.array(values, np.float64))
        if _ID_NAME.search(name) or (len(steps) > 2 and (steps == 1).all()):
            raise InputError(
                f"{self.path} has a column more than the model's {self._count} feature(s). Is '{name}' an id, or is "
                f"'{self.header[-1]}' the target? Name the target with --label-column, or the features with "
                "--input-column A,B,C."
            )

    def _listed(self, option: str) -> list[str]:
        return [name.strip() for name in str(self._options.get(option) or "").split(",") if name.strip()]

    def _feature_columns(self) -> list[int]:
        """Return the places of the features: those that are named, or else all but the ids and the labels."""
        if names := self._listed("input_column") or (self._names if self._has_header else ()):
            require_count(names, self._count)
            return [self._column(name) for name in names]
        found = self._without_labels()
        if len(found) != self._count:
            raise InputError(
                f"The model takes {self._count} number(s), and {self.path} has {len(found)} column(s) that could be "
                f"them: {first_few((self.header[n] for n in found), 12)}. Name the target with --label-column, or the "
                "features, in the model's order, with --input-column A,B,C."
            )
        told = first_few((self.header[n] for n in found), 4)
        journal.assume(f"the model's features are {told}, in that order (override with --input-column)")
        return found

    def _column(self, name: str) -> int:
        if self.header.count(name) == 1:
            return self.header.index(name)
        if plain_name(name) not in map(plain_name, self.header):
            raise InputError(
                f"{self.path} has no column '{name}', which the model needs; its columns are "
                f"{first_few(self.header, 12)}.{nearest(name, self.header)}"
            )
        return column_named(self.header, name, self.path)

    def _without_labels(self) -> list[int]:
        """Return the indices of the columns that hold no id, group or label.

        If no column is named as the label and there are more columns than features, the last ones are taken as the
        targets, and are recorded in `guessed_targets`.
        """
        header = self.header
        wanted = self._options.get("label_column")
        named = [wanted] if wanted in header else self._listed("label_column")
        taken = {self._group, *(column_named(header, name, self.path) for name in named)}
        found = [n for n, name in enumerate(header) if n not in taken and plain_name(name) not in ID_COLUMNS]
        if named:
            return found
        outputs = indices_by_name(header, self._manifest)
        # A feature may be called y or class too, so the plainer names are tried first.
        for labels in (("label", "target"), LABEL_COLUMNS):
            rest = [n for n in found if plain_name(header[n]) not in labels and header[n] not in outputs]
            if len(rest) == self._count:
                return rest
        has_label = any(plain_name(header[n]) in ("label", "target") for n in found)
        if not has_label and len(found) - self._count in (1, *self._manifest.signature.outputs[0].shape[1:2]):
            self._refuse_row_numbers(found[0])
            self.guessed_targets = found[self._count :]
            told = first_few(repr(header[n]) for n in found[self._count :])
            journal.assume(f"the target is in {told}, at the end of each row (override with --label-column)")
            return found[: self._count]
        return [n for n in found if plain_name(header[n]) not in ("label", "target")]


def require_count(names: Sequence[str], count: int) -> None:
    """Refuse a list of features that has repeats, or not as many names as the model takes numbers."""
    if len(names) != count or len(set(names)) < count:
        raise InputError(f"--input-column names {len(set(names))} column(s), and the model takes {count} number(s).")


class NumberTableReader(TableReader):
    """Reads a table of numbers for a model that takes one row at a time."""

    name = "a table of numbers"

    def detect(self, source: Source) -> Path | None:
        return super().detect(source) if takes_rows(source.manifest) else None

    def read(self, found: Path, source: Source) -> Dataset:
        given = table_of(source.rows) if source.rows else None
        table = NumberTable(found, source.manifest, source.options, given, source.splits)
        return table.dataset(labelled=source.labelled)
