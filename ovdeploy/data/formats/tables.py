"""Reads tables of texts, or of the paths of images or sounds, with or without labels."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.cell_numbers import is_quantity
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.file_datasets import Groups, file_dataset
from ovdeploy.data.folders import is_item_file, starts_with_item
from ovdeploy.data.formats.base import Source, TableReader
from ovdeploy.data.items import TRANSCRIPT_NAMES
from ovdeploy.data.listed_files import locate_all
from ovdeploy.data.options import DataOptions
from ovdeploy.data.parquet_classes import records_for
from ovdeploy.data.table_labels import label_columns, read_targets, without_unlabelled
from ovdeploy.data.table_rows import sample_rows
from ovdeploy.data.table_text import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    NUMBER,
    Row,
    Table,
    are_numbered,
    column_named,
    group_column,
    json_records,
    parse_delimited,
    plain_name,
    table_of,
)
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Modality
from ovdeploy.modalities.table import takes_rows
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import manifest_for_masks, target_from
from ovdeploy.tasks.samples import Judgements, LabelSet, Mask, Sample, Similarity, TargetImage, Transcript

# What Label Studio's flat forms have, and its full JSON.
_STUDIO_KEYS = ({"annotation_id", "annotator"}, {"annotations", "data"})
# What else the column of a line's text is called.
_LINE_NAMES = ("label", "labels", "words", "word", "gt", "groundtruth", "target")
_PATH_AND_SPACE = re.compile(r"(?m)^([^\s,;|]+\.\w{3,4}) (?![^\r\n]*\t)")
_AS_ARRAYS = "Numbers go in an .npz file: numpy.savez('data.npz', x=inputs, y=labels)."


class ItemTableReader(TableReader):
    """Reads a table whose rows hold texts, or the paths of images or sounds."""

    name = "a table of items"

    def detect(self, source: Source) -> Path | None:
        return None if takes_rows(source.manifest) else super().detect(source)

    def read(self, found: Path, source: Source) -> Dataset:
        return _open_table(found, source)


def _open_table(path: Path, source: Source) -> Indexed:
    """Return the samples in a table's rows, with the labels from its label columns."""
    encoder = source.encoder
    options = source.options
    labelled = source.labelled
    if encoder.manifest.preprocessing is None:
        tensors = ", ".join(map(str, encoder.manifest.signature.inputs))
        raise InputError(
            f"A table such as {path} lists images, texts or rows of numbers, and this model takes other tensors "
            f"({tensors}). {_AS_ARRAYS} "
            "If it does take images, export it as a bundle with --mean, --std and --resize."
        )
    table = table_of(source.rows) if source.rows else None
    header, rows, inputs = read_items(path, options, encoder.manifest, source.splits, table)
    group = group_column(header, options.get("group_by"))
    wanted = options.get("label_column")
    has_transcripts = Task.of(encoder.manifest).label_type is Transcript
    if not labelled:
        labels = []
    elif has_transcripts:
        labels = _transcript_column(header, rows, [*inputs, group], wanted, path, encoder.modality)
    else:
        labels = label_columns(header, rows, [*inputs, group], wanted, encoder.manifest, path)
    told = f"labels in {first_few(repr(header[n]) for n in labels)}" if labels else "no labels"
    note = f"Reading {path}: {encoder.modality.plural} in {' and '.join(repr(header[n]) for n in inputs)}"
    journal.note(f"{note}, {told}" if labelled else note)
    has_target_files = len(labels) == 1 and all(is_item_file(cells[labels[0]]) for _, cells in rows)
    if has_target_files and Task.of(encoder.manifest).label_type in (TargetImage, Mask):
        files, others = (locate_all([cells[column] for _, cells in rows], path) for column in (inputs[0], labels[0]))
        pairs = list(zip(files, others, strict=True))
        return _open_listed_pairs(pairs, header[labels[0]], source, path, _groups_of(files, rows, group))
    if labelled:
        rows = without_unlabelled(header, rows, encoder.manifest, path)
    targets, names = read_targets(header, rows, [] if has_transcripts else labels, encoder.manifest, path)
    if has_transcripts and labels:
        targets = [Transcript(cells[labels[0]]) for _, cells in rows]
    if encoder.modality.suffixes:
        files = locate_all([cells[inputs[0]] for _, cells in rows], path, encoder.modality)
        dataset = file_dataset(list(zip(files, targets, strict=True)), encoder, options, _groups_of(files, rows, group))
        dataset.class_names = names
        return dataset

    def load(index: int) -> Sample:
        number, cells = rows[index]
        text = tuple(cells[column] for column in inputs) if len(inputs) == 2 else cells[inputs[0]]
        own_group = None if group is None else cells[group] or None
        return Sample.of(encoder(text), targets[index], f"line {number} of {path}", own_group)

    return Indexed(len(rows), load, names)


def _groups_of(files: Sequence[Path], rows: list[Row], column: int | None) -> Groups | None:
    """Return the group that each row gives its file, or None if the table has no column of groups."""
    if column is None:
        return None
    return {file: cells[column] or None for file, (_, cells) in zip(files, rows, strict=True)}


def _transcript_column(
    header: list[str],
    rows: list[Row],
    taken: Collection[int | None],
    wanted: str | None,
    path: Path,
    modality: Modality,
) -> list[int]:
    """Return the place of the column of transcripts as a list of one, or an empty list if there is none."""
    if wanted:
        return [column_named(header, wanted, path)]
    plain = [plain_name(name) if any(cells[n] for _, cells in rows) else "" for n, name in enumerate(header)]
    by_name = [plain.index(name) for name in TRANSCRIPT_NAMES if name in plain][:1]
    others = [n for n, name in enumerate(plain) if n not in taken and name not in ID_COLUMNS]
    words = [n for n in others if any(cells[n] and not NUMBER.fullmatch(cells[n]) for _, cells in rows)]
    prose = [n for n in words if any(_is_prose(cells[n]) for _, cells in rows)]
    if modality.image_steps:
        # The text of a line may be one word, or only digits.
        by_name = by_name or [n for n in others if plain[n] in _LINE_NAMES][:1]
        words = words or others
    found = by_name or prose or words
    if len(found) > 1:
        raise InputError(
            f"Which column of {path} holds the transcript: {first_few(header[n] for n in found)}? Name it with "
            "--label-column."
        )
    return found


def _open_listed_pairs(
    pairs: list[tuple[Path, Path]], column: str, source: Source, path: Path, groups: Groups | None
) -> Indexed:
    """Return a dataset of pairs of an image file and a target file, which the table at `path` lists.

    The targets are read as masks if the model is a segmenter, or if it could be one and `column`, the name of their
    column, contains "mask". Otherwise they are read as the task's own labels, such as target images.
    """
    from ovdeploy.data.formats.masks import open_pairs

    encoder = source.encoder
    task = Task.of(encoder.manifest)
    if (segmenter := manifest_for_masks(encoder.manifest)) and (
        segmenter.task == task.name or "mask" in column.lower()
    ):
        return open_pairs(pairs, path.parent, path.parent, Encoder(segmenter, encoder.files), source.options, groups)
    entries = [(image, functools.partial(target_from, task, file)) for image, file in pairs]
    return file_dataset(entries, encoder, source.options, groups)


def _table(path: Path, known: Collection[str], manifest: Manifest, splits: Sequence[str]) -> Table:
    """Read a file as a table, whether it is delimited text, JSON, Parquet or a labelling tool's export."""
    if path.suffix.lower() == ".xml":
        from ovdeploy.data.formats import cvat

        return cvat.table(path, splits, is_multi_label=Task.of(manifest).label_type is LabelSet)
    if path.suffix.lower() == ".parquet":
        return table_of(records_for(path, manifest))
    text = read_text(path)
    if manifest.modality.suffixes and path.suffix.lower() == ".txt":
        # ImageNet's lists put a space between the path and the class.
        text = re.sub(r"(?m)^([^\t,;\n]+\.\w{3,4}) +(\d+)[ \r]*$", "\\1\t\\2", text)
    has_transcripts = Task.of(manifest).label_type is Transcript
    if has_transcripts and path.suffix.lower() == ".txt" and starts_with_item(text, manifest.modality):
        text = _PATH_AND_SPACE.sub("\\1\t", text)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        records = json_records(text, str(path))
    else:
        table = parse_delimited(text, known, str(path), may_have_gaps=_scores_pairs(manifest))
        if has_transcripts and table.has_header and any(is_item_file(c, manifest.modality) for c in table.rows[0][1]):
            # That is no header, but a sample whose text is "Image" or "Label".
            table = parse_delimited(text, (), str(path))
        if not table.rows or not _STUDIO_KEYS[0] <= set(table.rows[0][1]):
            return table
        records = [(number, dict(zip(table.rows[0][1], cells, strict=False))) for number, cells in table.rows[1:]]
    if not any(keys <= record.keys() for _, record in records for keys in _STUDIO_KEYS):
        return table_of(records)
    from ovdeploy.data.formats import label_studio

    return label_studio.table(records, path)


def read_items(
    path: Path, options: DataOptions, manifest: Manifest, splits: Sequence[str] = (), table: Table | None = None
) -> tuple[list[str], list[Row], list[int]]:
    """Return a table's header, its rows of samples, and the places of the columns that hold the input.

    `table` is given where the file has been read already.
    """
    modality = manifest.modality
    named = [*(options.get("input_column") or "").split(","), *(options.get("label_column") or "").split(",")]
    usual = (*modality.columns, *itertools.chain(*modality.column_pairs))
    known = {*usual, *LABEL_COLUMNS, *map(plain_name, filter(None, named))}
    table = table or _table(path, known, manifest, splits)
    has_header = table.has_header or (bool(table.rows) and _starts_with_header(table, modality))
    header, rows = sample_rows(table, path, options, splits, has_header=has_header)
    inputs = _input_columns(header, rows, options.get("input_column"), path, manifest)
    for (number, cells), column in itertools.product(rows, inputs if _scores_pairs(manifest) else inputs[:1]):
        if not cells[column]:
            raise InputError(f"Line {number} of {path} has nothing in '{header[column]}'. Fill it in or remove it.")
    return header, rows, inputs


def _scores_pairs(manifest: Manifest) -> bool:
    return Task.of(manifest).label_type in (Similarity, Judgements)


def _starts_with_header(table: Table, modality: Modality) -> bool:
    """Guess whether a table's first row is a header, where no familiar column name shows it."""
    first, *rest = (cells for _, cells in table.rows)
    if modality.suffixes:
        return not any(is_item_file(cell, modality) for cell in first)
    if are_numbered(first):
        return True
    recurs = any(cell == other[n] for other in rest for n, cell in enumerate(first[: len(other)]) if cell)
    texts = [
        cell for n, cell in enumerate(first) if 2 * sum(_is_prose("".join(row[n : n + 1])) for row in rest) > len(rest)
    ]
    are_sentences = sum(cell.count(" ") > 1 or (_is_prose(cell) and " " not in cell) for cell in texts) > 1
    return len(first) > 1 and not recurs and not are_sentences and not any(map(is_quantity, first))


def _is_prose(cell: str) -> bool:
    """Tell whether a cell looks like running text: it has a space, or several letters of a script that may use none."""
    return " " in cell or sum(character.isalpha() and not character.isascii() for character in cell) > 5


def _length(cells: list[str]) -> int:
    return sum(map(len, cells))


def _input_columns(header: list[str], rows: list[Row], wanted: str | None, path: Path, manifest: Manifest) -> list[int]:
    """Return the place of the column of items, or the two places of a pair of texts, by their names or contents."""
    modality = manifest.modality
    needs_pair = Task.of(manifest).takes_pairs
    is_text = not modality.suffixes
    what = modality.kind if is_text else f"{modality.kind} path"
    if wanted:
        names = wanted.split(",", 1) if is_text and wanted not in header else [wanted]
        if len(names) > 1 or not needs_pair:
            return [column_named(header, name, path) for name in names]
    plain = [plain_name(column) for column in header]
    columns = [[cells[index] for _, cells in rows[:200]] for index in range(len(header))]
    if is_text:
        if pair := next((pair for pair in modality.column_pairs if set(pair) <= set(plain)), None):
            return [plain.index(name) for name in pair]
        by_content = [n for n, cells in enumerate(columns) if sum(map(_is_prose, cells)) > len(cells) / 2]
    else:
        by_content = [n for n, cells in enumerate(columns) if any(is_item_file(cell, modality) for cell in cells)]
    by_name = [n for n, name in enumerate(plain) if name in modality.columns]
    others = [n for n in by_content if plain[n] not in LABEL_COLUMNS]
    if not needs_pair:
        for found in ([n for n in by_name if n in by_content], by_name or others):
            if len(found) == 1:
                return found
    queries = [n for n, name in enumerate(plain) if name in ("query", "question")] if needs_pair else []
    # Class names may have spaces too, but they repeat.
    texts = list(
        dict.fromkeys([*queries, *(n for n in others if needs_pair or 4 * len(set(columns[n])) > len(columns[n]))])
    )
    # For a classifier, a header may show that one of them is no input, such as a note.
    may_pair = needs_pair or _scores_pairs(manifest) or header[0] in ("column 1", "0")
    if is_text and len(texts) == 2 and may_pair:
        if needs_pair and not queries and _length(columns[texts[0]]) > 2 * _length(columns[texts[1]]):
            raise InputError(
                f"This model takes a query or a question first, and in {path} '{header[texts[0]]}' has much longer "
                f"texts than '{header[texts[1]]}'. Name both in the model's order, with --input-column A,B."
            )
        journal.assume(
            f"'{header[texts[0]]}' and '{header[texts[1]]}' are a pair of texts (override with --input-column)"
        )
        return texts
    if all(NUMBER.fullmatch(cell) for cells in columns for cell in cells if cell):
        raise InputError(f"{path} holds only numbers, and no {what}s. {_AS_ARRAYS}")
    if needs_pair:
        raise InputError(
            f"This model takes two texts. Which columns of {path} hold them? Its columns are "
            f"{first_few(header, 12)}; name both with --input-column A,B."
        )
    raise InputError(
        f"Which column of {path} holds the {what}? Its columns are "
        f"{first_few(header, 12)}; name one with --input-column{', or a pair as A,B' if is_text else ''}."
    )
