"""Opens the data of the text tasks whose labels are no classes: similarities, rankings, entities and answers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data import entities, questions, retrieval
from ovdeploy.data.cell_numbers import holds_quantities, read_numbers
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.folders import children, choose_file, descend
from ovdeploy.data.options import DataOptions
from ovdeploy.data.retrieval import Collection, Query
from ovdeploy.data.split_column import records_of_split
from ovdeploy.data.table_text import (
    ID_COLUMNS,
    LABEL_COLUMNS,
    RECORD_SUFFIXES,
    Record,
    Row,
    column_named,
    group_column,
    header_and_rows,
    parse_delimited,
    plain_name,
    records_in,
    table_of,
)
from ovdeploy.data.tables import TABLE_SUFFIXES, read_items
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Answers, Entities, Judgements, Sample, Similarity
from ovdeploy.tasks.token_classification import TokenClassification

_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".conll", ".iob", ".iob2", ".bio")
_SCORES = ("score", "similarity", "similarityscore", "relatednessscore", "relevance", "relevant")
_GRADED = {"positive": 1.0, "positives": 1.0, "pos": 1.0, "negative": 0.0, "negatives": 0.0, "neg": 0.0}
_TRIPLETS = re.compile(r"(?im)(^|[,;\t])\W*positive\W*[,;\t]\W*negative\W*($|[,;\t])")
_LISTS = ("passages", "documents", "docs")


def open_texts(
    path: Path,
    encoder: Encoder,
    options: DataOptions,
    splits: Sequence[str],
    rows: list[Record] | None,
    *,
    labelled: bool,
) -> Indexed:
    """`rows` are given for data from Python."""
    kind = Task.of(encoder.manifest).label_type
    if not rows and kind in (Similarity, Judgements) and (folder := retrieval.beir_folder(path)):
        return _Reader(path, encoder, options, splits, labelled).ranked(retrieval.read_beir(folder, path, splits))
    file = _file_in(path, encoder, splits) if not rows and path.is_dir() else path
    reader = _Reader(file, encoder, options, splits, labelled, rows)
    dataset = {Entities: reader.entities, Answers: reader.answers}.get(kind, reader.pairs)()
    if not len(dataset):
        raise InputError(f"{reader.path} has no rows of data.")
    return dataset


def _file_in(folder: Path, encoder: Encoder, splits: Sequence[str]) -> Path:
    folder = descend(folder, encoder.manifest, splits)
    files = [file for file in children(folder)[1] if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no file of texts. {Task.of(encoder.manifest).data_advice}")
    journal.note(f"Using {(file := choose_file(files, folder, splits))}")
    return file


@dataclass
class _Reader:
    path: Path
    encoder: Encoder
    options: DataOptions
    splits: Sequence[str]
    labelled: bool
    given: list[Record] | None = None

    def entities(self) -> Indexed:
        task, keys = TokenClassification(self.encoder.manifest), self._keys
        texts = None
        if keys & set(entities.WORD_KEYS) or (
            "text" in keys and keys & {*entities.SPAN_KEYS, self.options.get("label_column")}
        ):
            texts = entities.from_records(
                self._with_labels_under("ner_tags", "entities"), task.tags, self.path, labelled=self.labelled
            )
        elif not keys and self.given is None:
            texts = entities.parse_conll(self._text, task.tags, self.path, self.options.get("label_column"))
        if texts is None:
            if self.labelled and not self._is_lines:
                header, rows, _ = self._table
                entities.refuse_unread_tags(header, rows, task.tags, self.path)
            return self._plain()
        targets = entities.with_model_types(texts, task.types, self.path) if self.labelled else [None] * len(texts)
        journal.note(f"Reading {self.path}: {len(texts):,} texts")
        each = zip(texts, targets, self._groups(len(texts)), strict=True)
        return self._dataset([(text.text, target, self._line(text.line), group) for text, target, group in each])

    def answers(self) -> Indexed:
        asked = self._squad
        if {"question", "context"} <= self._keys and not self.options.get("input_column"):
            asked = questions.from_records(self._with_labels_under("answers"), self.path)
        if asked is None:
            header, rows, inputs = self._table
            wanted = self.options.get("label_column") or next(
                (n for n in header if plain_name(n)[:6] == "answer" and "start" not in n), None
            )
            wanted = wanted or (header[2] if header[2:] == ["column 3"] and inputs == [0, 1] else None)
            columns = [*inputs, *([column_named(header, wanted, self.path)] if wanted and self.labelled else [])]
            keys = ("question", "context", "answer")
            records = [(number, dict(zip(keys, (cells[n] for n in columns), strict=False))) for number, cells in rows]
            asked = questions.from_cells(records, self.path)
        # A file made for a leaderboard has an empty list everywhere.
        has_answers = self.labelled and any(one.answers for one in asked)
        journal.note(f"Reading {self.path}: {len(asked):,} questions")
        targets = [Answers(q.answers) if has_answers and q.answers is not None else None for q in asked]
        each = zip(asked, targets, self._groups(len(asked)), strict=True)
        return self._dataset([((one.text, one.context), target, one.name, group) for one, target, group in each])

    def pairs(self) -> Indexed:
        if self._squad or {"question", "context", "answers"} <= self._keys:
            return self.ranked(Collection.of_questions(self._squad or questions.from_records(self._records, self.path)))
        if self._keys & {"query", "question", "anchor"} and self._keys & {*_GRADED, *_LISTS}:
            return self.ranked(self._listed([self._passages(*record) for record in self._with_labels_under("labels")]))
        if self._is_lines or len(self._table[2]) == 1:
            return self._plain()
        header, rows, (first, second) = self._table
        column = self._score_column(header, rows, [first, second])
        told = "no scores" if column is None else f"scores in '{header[column]}'"
        journal.note(f"Reading {self.path}: pairs of texts in '{header[first]}' and '{header[second]}', {told}")
        scores = (
            [None] * len(rows) if column is None else read_numbers(header, rows, [column], self.path)[:, 0].tolist()
        )
        by_query: dict[str, tuple[int, str, list[tuple[str, float | None]]]] = {}
        for (number, cells), score in zip(rows, scores, strict=True):
            by_query.setdefault(cells[first], (number, cells[first], []))[2].append((cells[second], score))
        takes_pairs = Task.of(self.encoder.manifest).takes_pairs
        if 2 * len(by_query) <= len(rows) and (
            takes_pairs or (column is not None and plain_name(header[first]) == "query")
        ):
            return self.ranked(self._listed(list(by_query.values())))
        if column is None and not takes_pairs:
            return self._plain()

        def load(index: int) -> Sample:
            (number, cells), score = rows[index], scores[index]
            pair, target = (cells[first], cells[second]), None if score is None else Similarity(score)
            parts = [self.encoder(pair)] if takes_pairs else list(map(self.encoder, pair))
            return Sample.of_several(parts, target, self._line(number), groups[index])

        groups = self._groups(len(rows))
        return Indexed(len(rows), load)

    def ranked(self, collection: Collection) -> Indexed:
        if not collection.queries:
            raise InputError(f"{self.path} has no query with a relevant passage.")
        make = retrieval.for_reranking if Task.of(self.encoder.manifest).takes_pairs else retrieval.for_embedding
        return make(collection, self.encoder, labelled=self.labelled)

    def _plain(self) -> Indexed:
        """Texts without labels: each line of a text file, or each cell of a table's columns of texts."""
        if self._is_lines:
            if Task.of(self.encoder.manifest).takes_pairs:
                raise InputError(f"{self.path} has one text on each line. {Task.of(self.encoder.manifest).data_advice}")
            texts = [
                (number, line.strip(), None) for number, line in enumerate(lines_of(self._text), 1) if line.strip()
            ]
        else:
            _, rows, inputs = self._table
            each = zip(rows, self._groups(len(rows)), strict=True)
            texts = [(number, cells[n], group) for (number, cells), group in each for n in inputs]  # type: ignore[misc]
        journal.note(f"Reading {self.path}: {len(texts):,} texts, no labels")
        return self._dataset([(text, None, self._line(number), group) for number, text, group in texts])

    def _dataset(self, rows: Sequence[tuple[Any, Any, str, str | None]]) -> Indexed:
        """From each sample's item, target, name and group."""
        encoder = self.encoder

        def load(index: int) -> Sample:
            item, target, name, group = rows[index]
            try:
                return Sample.of(encoder(item), target, name, group)
            except InputError as error:
                raise InputError(f"In {name}: {error}") from error

        return Indexed(len(rows), load)

    def _passages(self, number: int, record: dict[str, Any]) -> tuple[int, str, list[tuple[str, float | None]]]:
        """From lists of relevant and irrelevant passages, or from one list with grades beside it or without."""
        query = next((record[key] for key in ("query", "question", "anchor") if key in record), None)
        lists = {key: value if isinstance(value, list) else [value] for key, value in record.items() if value}
        found: list[tuple[Any, Any]] = [(text, _GRADED[key]) for key in _GRADED for text in lists.get(key, ())]
        texts = next((lists[key] for key in _LISTS if key in lists), [])
        grades = next((lists[key] for key in ("labels", "scores", "relevance") if key in lists), None)
        are_graded = grades is None or (len(grades) == len(texts) and all(isinstance(g, int | float) for g in grades))
        found += zip(texts, grades or [None] * len(texts), strict=False)
        if not (found and are_graded and all(isinstance(text, str) for text in (query, *(text for text, _ in found)))):
            raise InputError(
                f"Line {number} of {self.path} needs a 'query', and texts under 'positive' and 'negative', or under "
                "'passages' with a number for each under 'labels'."
            )
        return number, str(query), found

    def _listed(self, lists: Sequence[tuple[int, str, list[tuple[str, float | None]]]]) -> Collection:
        places: dict[str, int] = {}
        queries = []
        is_judged = any(grade is not None for _, _, passages in lists for _, grade in passages)
        for number, text, passages in lists:
            grades = {places.setdefault(passage, len(places)): grade or 0.0 for passage, grade in passages}
            if not is_judged or max(grades.values()) > 0:
                queries.append(Query(self._line(number), text, Judgements(grades) if is_judged else None, list(grades)))
        if 0 < len(queries) < len(lists):
            journal.warn(
                f"Left out {len(lists) - len(queries):,} of {len(lists):,} queries, which have no relevant passage."
            )
        return Collection(queries, list(places))

    def _score_column(self, header: list[str], rows: list[Row], taken: list[int]) -> int | None:
        if not self.labelled:
            return None
        if wanted := self.options.get("label_column"):
            return column_named(header, wanted, self.path)
        plain, group = [plain_name(name) for name in header], group_column(header, self.options.get("group_by"))
        others = [n for n, name in enumerate(plain) if n not in (*taken, group) and name not in ID_COLUMNS]
        filled = [n for n in others if any(cells[n] for _, cells in rows)]
        found = [n for n in filled if plain[n] in _SCORES or holds_quantities(rows, n)]
        by_name = [n for name in (*_SCORES, *LABEL_COLUMNS) for n in found if plain[n] == name]
        found = by_name[:1] or [n for n in found if not plain[n].endswith("id")]
        if len(found) > 1:
            raise InputError(
                f"Which column of {self.path} holds the score: {first_few(header[n] for n in found)}? Name it with "
                "--label-column."
            )
        return found[0] if found else None

    def _groups(self, count: int) -> list[str | None]:
        """For as many rows, from the column or the key that --group-by names."""
        wanted = self.options.get("group_by")
        if "_table" in vars(self) and (column := group_column(self._table[0], wanted)) is not None:
            return [cells[column] or None for _, cells in self._table[1]]
        if wanted and wanted in self._keys and "_table" not in vars(self):
            return [None if record.get(wanted) is None else str(record[wanted]) for _, record in self._records]
        return [None] * count

    def _with_labels_under(self, *keys: str) -> list[Record]:
        """The records, with what --label-column names in the place of their usual labels."""
        if not (self.labelled and (wanted := self.options.get("label_column"))):
            return self._records
        own = (names := sorted(self._keys))[column_named(names, wanted, self.path)]
        for number in (number for number, record in self._records if record.get(own) is None):
            raise InputError(f"Line {number} of {self.path} has nothing under '{own}'.")
        return [(number, record | dict.fromkeys(keys, record[own])) for number, record in self._records]

    def _line(self, number: int) -> str:
        return f"line {number} of {self.path}"

    @functools.cached_property
    def _text(self) -> str:
        return read_text(self.path)

    @property
    def _is_lines(self) -> bool:
        lines = lines_of(self._text) if self.path.suffix.lower() == ".txt" else []
        return 2 * sum("\t" in line for line in lines) < sum(map(bool, lines))

    @functools.cached_property
    def _squad(self) -> list[questions.Question] | None:
        return questions.parse_squad(self._text, self.path) if self.path.suffix.lower() == ".json" else None

    @functools.cached_property
    def _records(self) -> list[Record]:
        """Return the records of the preferred split."""
        stored = self._all_records
        places = records_of_split([record for _, record in stored], self.splits, self.options, self.path)
        return [stored[place] for place in places]

    @functools.cached_property
    def _all_records(self) -> list[Record]:
        if self.given is not None:
            return self.given
        if self.path.suffix.lower() in (".csv", ".tsv") and _TRIPLETS.search(self._text[:2000]):
            table = parse_delimited(self._text, _GRADED, str(self.path))
            header, rows = header_and_rows(table, self.path, has_header=True)
            return [(number, dict(zip(map(plain_name, header), cells, strict=False))) for number, cells in rows]
        return records_in(self.path) if self.path.suffix.lower() in RECORD_SUFFIXES and self._squad is None else []

    @functools.cached_property
    def _keys(self) -> set[str]:
        return {key for _, record in self._all_records for key in record}

    @functools.cached_property
    def _table(self) -> tuple[list[str], list[Row], list[int]]:
        table = table_of(self._all_records) if self._all_records else None
        if self.given is None and self.path.suffix.lower() not in _SUFFIXES:
            raise InputError(
                f"{self.path} is not a kind of data that this model reads. {Task.of(self.encoder.manifest).data_advice}"
            )
        return read_items(self.path, self.options, self.encoder.manifest, self.splits, table)
