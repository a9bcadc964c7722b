"""Opens a file of texts for the tasks whose labels are no classes: similarities, rankings, entities and answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.folders import children
from ovdeploy.data.formats.arrays import ARRAY_SUFFIXES
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.formats.squad import Question, parse_squad
from ovdeploy.data.formats.tables import read_items
from ovdeploy.data.parquet_classes import records_for
from ovdeploy.data.split_column import records_of_split
from ovdeploy.data.split_names import choose_file
from ovdeploy.data.table_text import (
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    Record,
    Row,
    column_named,
    group_column,
    header_and_rows,
    parse_delimited,
    plain_name,
    table_of,
)
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.tasks.samples import Sample

_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".conll", ".iob", ".iob2", ".bio")
# The names of the columns of relevant and of irrelevant passages, each with its grade.
GRADED = {"positive": 1.0, "positives": 1.0, "pos": 1.0, "negative": 0.0, "negatives": 0.0, "neg": 0.0}
_TRIPLETS = re.compile(r"(?im)(^|[,;\t])\W*positive\W*[,;\t]\W*negative\W*($|[,;\t])")


def holds_texts(source: Source) -> bool:
    """Tell whether the data is rows or files for a model of texts, and not arrays of ready tokens."""
    if not isinstance(source.manifest.preprocessing, Tokenizing):
        return False
    has_arrays = any(file.suffix.lower() in ARRAY_SUFFIXES for file in source.files)
    return bool(source.rows) or (source.is_on_disk and not has_arrays)


class TextReader(Reader[Path]):
    """The base of the readers for the text tasks whose labels are no classes. Each takes any file of texts."""

    evidence = Evidence.FILE_TYPE

    def detect(self, source: Source) -> Path | None:
        return source.path if holds_texts(source) else None

    def read(self, found: Path, source: Source) -> Dataset:
        file = TextFile(_file_in_folder(source) if source.is_folder else found, source)
        dataset = self.samples_in(file)
        if not len(dataset):
            raise InputError(f"{file.path} has no rows of data.")
        return dataset

    def samples_in(self, file: TextFile) -> Indexed:
        """Return the file's samples, with this reader's type of label."""
        raise NotImplementedError


def _file_in_folder(source: Source) -> Path:
    """Return a folder's only file of texts, or that of the preferred split."""
    folder = source.sample_folder
    files = [file for file in children(folder)[1] if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no file of texts. {source.task.label_type.advice}")
    file = choose_file(files, folder, source.splits)
    journal.note(f"Using {file}")
    return file


class TextFile:
    """A file of texts, or rows from Python, seen as lines, as records or as a table. Each view is parsed once."""

    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.source = source
        self.encoder = source.encoder
        self.options = source.options
        self.splits = source.splits
        self.labelled = source.labelled
        self.given = source.rows

    def plain(self) -> Indexed:
        """Return a dataset of texts without labels: each line of a text file, or each cell of a table's columns of
        texts.
        """
        if self.is_lines:
            if self.source.task.takes_pairs:
                raise InputError(f"{self.path} has one text on each line. {self.source.task.label_type.advice}")
            texts = [(number, line.strip(), None) for number, line in enumerate(lines_of(self.text), 1) if line.strip()]
        else:
            _, rows, inputs = self.table
            each = zip(rows, self.groups(len(rows)), strict=True)
            texts = [(number, cells[n], group) for (number, cells), group in each for n in inputs]  # type: ignore[misc]
        journal.note(f"Reading {self.path}: {len(texts):,} texts, no labels")
        return self.dataset([(text, None, self.line(number), group) for number, text, group in texts])

    def dataset(self, rows: Sequence[tuple[Any, Any, str, str | None]]) -> Indexed:
        """Return a dataset of rows that each hold a sample's item, label, name and group."""
        encoder = self.encoder

        def load(index: int) -> Sample:
            item, target, name, group = rows[index]
            try:
                return Sample.of(encoder(item), target, name, group)
            except InputError as error:
                raise InputError(f"In {name}: {error}") from error

        return Indexed(len(rows), load)

    def groups(self, count: int) -> list[str | None]:
        """Return the group of each of the file's `count` rows, from the column or the key that --group-by names."""
        wanted = self.options.get("group_by")
        was_read_as_table = "table" in vars(self)
        if was_read_as_table and (column := group_column(self.table[0], wanted)) is not None:
            return [cells[column] or None for _, cells in self.table[1]]
        if wanted and wanted in self.keys and not was_read_as_table:
            return [None if record.get(wanted) is None else str(record[wanted]) for _, record in self.records]
        return [None] * count

    def with_labels_under(self, *keys: str) -> list[Record]:
        """Return the records, each with its value of the key that --label-column names copied to all of `keys`.

        Without that option, or if no labels are wanted, they are unchanged. Raise InputError if a record lacks the
        value.
        """
        wanted = self.options.get("label_column")
        if not (self.labelled and wanted):
            return self.records
        names = sorted(self.keys)
        own = names[column_named(names, wanted, self.path)]
        for number, record in self.records:
            if record.get(own) is None:
                raise InputError(f"Line {number} of {self.path} has nothing under '{own}'.")
        return [(number, record | dict.fromkeys(keys, record[own])) for number, record in self.records]

    def line(self, number: int) -> str:
        """Return the name of the sample on this line."""
        return f"line {number} of {self.path}"

    @functools.cached_property
    def text(self) -> str:
        return read_text(self.path)

    @property
    def is_lines(self) -> bool:
        """Tell whether the file is plain text with one text on each line, and not a table."""
        lines = lines_of(self.text) if self.path.suffix.lower() == ".txt" else []
        return 2 * sum("\t" in line for line in lines) < sum(map(bool, lines))

    @functools.cached_property
    def squad(self) -> list[Question] | None:
        """Return the file's questions if it is SQuAD's JSON, or else None."""
        return parse_squad(self.text, self.path) if self.path.suffix.lower() == ".json" else None

    @functools.cached_property
    def records(self) -> list[Record]:
        """Return the records of the preferred split."""
        stored = self._all_records
        places = records_of_split([record for _, record in stored], self.splits, self.options, self.path)
        return [stored[place] for place in places]

    @functools.cached_property
    def _all_records(self) -> list[Record]:
        """Return the records of every split, or none if the file is not made of records."""
        if self.given is not None:
            return self.given
        if self.path.suffix.lower() in (".csv", ".tsv") and _TRIPLETS.search(self.text[:2000]):
            table = parse_delimited(self.text, GRADED, str(self.path))
            header, rows = header_and_rows(table, self.path, has_header=True)
            return [(number, dict(zip(map(plain_name, header), cells, strict=False))) for number, cells in rows]
        has_records = self.path.suffix.lower() in RECORD_SUFFIXES and self.squad is None
        return records_for(self.path, self.encoder.manifest) if has_records else []

    @functools.cached_property
    def keys(self) -> set[str]:
        """Return the keys that any of the records has."""
        return {key for _, record in self._all_records for key in record}

    @functools.cached_property
    def table(self) -> tuple[list[str], list[Row], list[int]]:
        """Return the file as a table: its header, its rows, and the places of its columns of texts."""
        table = table_of(self._all_records) if self._all_records else None
        if self.given is None and self.path.suffix.lower() not in _SUFFIXES:
            raise InputError(
                f"{self.path} is not a kind of data that this model reads. {self.source.task.label_type.advice}"
            )
        return read_items(self.path, self.options, self.encoder.manifest, self.splits, table)
