"""Queries, a corpus and judgements of which documents answer which query: BEIR's layout, or SQuAD's paragraphs."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.data.cell_numbers import read_numbers
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.folders import children, choose_file
from ovdeploy.data.questions import Question
from ovdeploy.data.table_text import header_and_rows, parse_delimited, plain_name, records_in
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.samples import Corpus, Judgements, Sample

# Every model that is scored embeds the whole corpus.
_MOST_DOCUMENTS, _MOST_CORPUS_BYTES = 200_000, 1 << 30
# What a reranker gets for each query, where the data lists no passages for it.
_CANDIDATES = 10
_MOST_ABSENT_SHARE = 0.02


@dataclass(frozen=True)
class Query:
    name: str
    text: str
    judgements: Judgements | None
    # Its own passages, by their place among the documents; None where all are its passages.
    passages: Sequence[int] | None = None


@dataclass(frozen=True)
class Collection:
    queries: Sequence[Query]
    documents: Sequence[str]

    @classmethod
    def of_questions(cls, questions: Sequence[Question]) -> Collection:
        """Each question's own paragraph is the relevant one."""
        places = {context: place for place, context in enumerate(dict.fromkeys(one.context for one in questions))}
        queries = [Query(q.name, q.text, Judgements({places[q.context]: 1})) for q in questions if q.answers != ()]
        return cls(queries, list(places))


def beir_folder(path: Path) -> Path | None:
    """The folder that `path` is, or wraps, or is a file of."""
    near = [path, *children(path)[0][:1]] if path.is_dir() else [path.parent.parent] * (path.parent.name == "qrels")
    return next((folder for folder in near if (folder / "corpus.jsonl").is_file()), None)


def read_beir(folder: Path, named: Path, splits: Sequence[str]) -> Collection:
    corpus = folder / "corpus.jsonl"
    too_many = (
        f"{corpus} is past the limit of {_MOST_DOCUMENTS:,} documents or 1 GB, as each model that is tried embeds "
        "all of it. Keep the judged documents, and a random part of the others."
    )
    if corpus.stat().st_size > _MOST_CORPUS_BYTES or len(documents := _texts_by_id(corpus)) > _MOST_DOCUMENTS:
        raise InputError(too_many)
    queries = _texts_by_id(folder / "queries.jsonl")
    file = named if named.is_file() else choose_file(_judgement_files(folder), folder, splits)
    grades, places = _judgements(file), {key: place for place, key in enumerate(documents)}
    lacking = [key for key in grades if key not in queries]
    absent = sorted({key for own in grades.values() for key in own if key not in places})
    places |= {key: -number for number, key in enumerate(absent, 1)}
    found = []
    for key, own in grades.items():
        if key in queries and any(grade > 0 for grade in own.values()):
            skipped = places[key] if key not in own and documents.get(key) == queries[key] else None
            judged = Judgements({places[document]: grade for document, grade in own.items()}, skipped)
            found.append(Query(f"query {key} of {file}", queries[key], judged))
    if not any(place >= 0 for query in found if query.judgements for place in query.judgements.grades):
        raise InputError(
            f"{file} pairs no query of queries.jsonl with a relevant document of corpus.jsonl; check the ids."
        )
    # Every model misses these, which shrinks the metric and any drop in it. BEIR's own sets lack a few.
    relevant = {key for own in grades.values() for key, grade in own.items() if grade > 0}
    if len(missing := sorted(relevant & set(absent))) > max(_MOST_ABSENT_SHARE * len(relevant), 1):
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
    return Collection(found, list(documents.values()))


class _Queries(Indexed):
    def stored(self, scope: contextlib.ExitStack, limit: int | None = None) -> Indexed:
        """Not in a file, where each would take a copy of the corpus along."""
        return self if limit is None else self.subset(shuffled(len(self))[:limit])


def for_embedding(collection: Collection, encoder: Encoder, *, labelled: bool) -> Indexed:
    """Queries and documents get the model's prompts for them, where it has such."""
    prompts: Mapping[str, str] = getattr(encoder.modality, "prompts", None) or {}
    for_query = "query" if "query" in prompts else None
    names = [name for name in ("document", "passage", "corpus") if name in prompts]
    for_document = max(names, key=lambda name: bool(prompts[name]), default=None)
    texts = collection.documents
    keep = Embedding(encoder.manifest).compared_vector
    corpus = Corpus(len(texts), lambda n: encoder(texts[n], prompt=for_document), keep)

    def load(index: int) -> Sample:
        query = collection.queries[index]
        encoded = encoder(query.text, prompt=for_query)
        target = query.judgements if labelled else None
        return Sample(encoded.inputs, target, None, query.name, truncated=encoded.truncated, corpus=corpus)

    return _Queries(len(collection.queries), load)


def for_reranking(collection: Collection, encoder: Encoder, *, labelled: bool) -> Indexed:
    queries = collection.queries
    lists = _candidates(collection) if queries[0].passages is None else [query.passages or () for query in queries]

    def load(index: int) -> Sample:
        query, passages = queries[index], lists[index]
        pairs = [encoder((query.text, collection.documents[place])) for place in passages]
        if not (labelled and query.judgements):
            return Sample.of_several(pairs, None, query.name)
        grades = {number: query.judgements.grades.get(place, 0) for number, place in enumerate(passages)}
        return Sample.of_several(pairs, Judgements(grades), query.name)

    return Indexed(len(queries), load)


def _candidates(collection: Collection) -> list[Sequence[int]]:
    """For each query, up to half relevant documents, and the others that share the most words with it."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    journal.assume(f"each query has {_CANDIDATES} passages to order: its relevant ones, and the nearest by TF-IDF")
    vectorizer = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u3040-\u9fff]|\w+|$")
    documents, found = vectorizer.fit_transform(collection.documents).T.tocsr(), []
    for query, words in zip(collection.queries, vectorizer.transform(q.text for q in collection.queries), strict=True):
        judged = query.judgements or Judgements({})
        order = np.argsort(-(words @ documents).toarray()[0], kind="stable").tolist()
        relevant = [place for place in order if judged.grades.get(place, 0) > 0]
        others = [p for p in order[: _CANDIDATES + len(relevant) + 1] if p not in relevant and p != judged.skipped]
        found.append([*relevant[: _CANDIDATES // 2], *others][:_CANDIDATES])
    return list(found)


def _texts_by_id(path: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for number, record in records_in(path):
        key: Any = record.get("_id", record.get("id"))
        if not isinstance(key, str | int) or not isinstance(record.get("text"), str):
            raise InputError(f"Line {number} of {path} needs an '_id' and a 'text'.")
        text = f"{record.get('title') or ''} {record['text']}".strip()
        if found.setdefault(str(key).strip(), text) != text:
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
    """BEIR's three columns of query, document and grade, or TREC's four."""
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
