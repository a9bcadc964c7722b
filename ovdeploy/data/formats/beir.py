"""Reads BEIR's layout: corpus.jsonl, queries.jsonl, and judgements of which documents answer which query."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ovdeploy import journal
from ovdeploy.data.cell_numbers import read_numbers
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.folders import children
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.formats.retrieval import Collection, Query, open_collection
from ovdeploy.data.formats.text_file import holds_texts
from ovdeploy.data.split_names import choose_file
from ovdeploy.data.table_text import header_and_rows, parse_delimited, plain_name, records_in
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Judgements, Similarity

# The limits on a corpus, all of which is embedded by every model that is scored.
_MOST_DOCUMENTS = 200_000
_MOST_CORPUS_BYTES = 1 << 30
# The share of the relevant documents that the corpus may lack.
_MOST_ABSENT_SHARE = 0.02


class _Text(NamedTuple):
    """A query or a document."""

    title: str
    body: str

    @property
    def whole(self) -> str:
        return f"{self.title} {self.body}".strip()

    def is_same_as(self, other: _Text) -> bool:
        """Return whether both have the same words, with or without their titles."""
        own, others = ({tuple(text.split()) for text in (one.body, one.whole)} for one in (self, other))
        return bool(own & others)


class BeirReader(Reader[Path]):
    """Reads a folder in BEIR's layout, or one file of judgements in its qrels/."""

    name = "BEIR's layout"
    evidence = Evidence.LAYOUT
    label_types = (Similarity, Judgements)

    def detect(self, source: Source) -> Path | None:
        return _beir_folder(source.path) if source.is_on_disk and holds_texts(source) else None

    def read(self, found: Path, source: Source) -> Dataset:
        return open_collection(read_beir(found, source.path, source.splits), source.path, source)


def _beir_folder(path: Path) -> Path | None:
    """Return the folder that holds corpus.jsonl, or None. It may be `path`, the first subfolder of `path`, or the
    folder above qrels/ if `path` is a file in there.
    """
    if path.is_dir():
        near = [path, *children(path)[0][:1]]
    else:
        near = [path.parent.parent] if path.parent.name == "qrels" else []
    return next((folder for folder in near if (folder / "corpus.jsonl").is_file()), None)


def read_beir(folder: Path, named: Path, splits: Sequence[str]) -> Collection:
    """Return the documents in a BEIR folder, and the queries that have a relevant document.

    `named` is the path that the user gave. If it is a file, the relevance judgements are read from it, and otherwise
    from the file of the most preferred split.
    """
    corpus = folder / "corpus.jsonl"
    too_many = (
        f"{corpus} is past the limit of {_MOST_DOCUMENTS:,} documents or 1 GB, as each model that is tried embeds "
        "all of it. Keep the judged documents, and a random part of the others."
    )
    if corpus.stat().st_size > _MOST_CORPUS_BYTES:
        raise InputError(too_many)
    documents = _texts_by_id(corpus)
    if len(documents) > _MOST_DOCUMENTS:
        raise InputError(too_many)
    queries = _texts_by_id(folder / "queries.jsonl")
    file = named if named.is_file() else choose_file(_judgement_files(folder), folder, splits)
    grades = _judgements(file)
    places = {key: place for place, key in enumerate(documents)}
    lacking = [key for key in grades if key not in queries]
    absent = sorted({key for own in grades.values() for key in own if key not in places})
    places |= {key: -number for number, key in enumerate(absent, 1)}
    found = []
    for key, own in grades.items():
        if key in queries and any(grade > 0 for grade in own.values()):
            # Queries and documents may be numbered apart, so the same id alone does not make a document a query's own.
            is_in_corpus = key in documents and documents[key].is_same_as(queries[key])
            skipped = places[key] if is_in_corpus and own.get(key, 0) <= 0 else None
            judged = Judgements({places[document]: grade for document, grade in own.items()}, skipped)
            found.append(Query(f"query {key} of {file}", queries[key].whole, judged))
    if not any(place >= 0 for query in found if query.judgements for place in query.judgements.grades):
        raise InputError(
            f"{file} pairs no query of queries.jsonl with a relevant document of corpus.jsonl; check the ids."
        )
    # Every model misses these, which shrinks the metric and any drop in it. BEIR's own sets lack a few.
    relevant = {key for own in grades.values() for key, grade in own.items() if grade > 0}
    missing = sorted(relevant & set(absent))
    if len(missing) > max(_MOST_ABSENT_SHARE * len(relevant), 1):
        raise InputError(
            f"{len(missing):,} of the {len(relevant):,} relevant documents in {file} are not in corpus.jsonl: "
            f"{first_few(missing, 3)}. Add them to the corpus, or remove their judgements."
        )
    if lacking:
        journal.warn(f"Left out {len(lacking):,} judged queries that queries.jsonl lacks: {first_few(lacking, 3)}.")
    if absent:
        journal.warn(
            f"{len(absent):,} judged document(s) are not in the corpus, so none is found: {first_few(absent, 3)}."
        )
    journal.note(f"Reading {file}: {len(found):,} queries and {len(documents):,} documents")
    return Collection(found, [document.whole for document in documents.values()])


def _texts_by_id(path: Path) -> dict[str, _Text]:
    """Return the texts of a JSON Lines file by their ids."""
    found: dict[str, _Text] = {}
    for number, record in records_in(path):
        key: Any = record.get("_id", record.get("id"))
        if not isinstance(key, str | int) or not isinstance(record.get("text"), str):
            raise InputError(f"Line {number} of {path} needs an '_id' and a 'text'.")
        text = _Text(str(record.get("title") or ""), record["text"])
        if found.setdefault(str(key).strip(), text).whole != text.whole:
            raise InputError(f"Line {number} of {path} has the id {key!r}, which an earlier line has for another text.")
    if not found:
        raise InputError(f"{path} is empty.")
    return found


def _judgement_files(folder: Path) -> list[Path]:
    inside = children(folder / "qrels")[1] if (folder / "qrels").is_dir() else []
    files = [f for f in inside or folder.glob("qrels*") if f.suffix.lower() in (".tsv", ".csv", ".txt")]
    if not files:
        raise InputError(
            f"{folder} has no judgements, such as qrels/test.tsv. To go without labels, name its corpus.jsonl."
        )
    return files


def _judgements(path: Path) -> dict[str, dict[str, float]]:
    """Return the grades by query and document, from BEIR's table of three columns or from TREC's of four."""
    text = read_text(path)
    text = text if any(mark in text for mark in "\t,;|") else re.sub(" +", "\t", text)
    table = parse_delimited(text, ("queryid", "corpusid", "qid"), str(path), may_have_gaps=True)
    has_header = table.has_header or (bool(table.rows) and not re.search(r"\d", "".join(table.rows[0][1])))
    header, rows = header_and_rows(table, path, has_header=has_header)
    used = [n for n, name in enumerate(header) if name and any(cells[n] for _, cells in rows)]
    if len(used) not in (3, 4):
        raise InputError(f"{path} has {len(used)} column(s), and needs three: query-id, corpus-id and score.")
    by_name = {plain_name(header[n]): n for n in used}
    query, document, score = (
        by_name.get(name, used[place]) for name, place in (("queryid", 0), ("corpusid", -2), ("score", -1))
    )
    grades: dict[str, dict[str, float]] = defaultdict(dict)
    for (_, cells), grade in zip(rows, read_numbers(header, rows, [score], path)[:, 0].tolist(), strict=True):
        grades[cells[query]][cells[document]] = grade
    return grades
