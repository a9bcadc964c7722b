"""Turns queries, documents and judgements of their relevance into samples for an embedding model or a reranker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.formats.base import Source
from ovdeploy.data.formats.squad import Question
from ovdeploy.errors import InputError
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.samples import Corpus, Judgements, Sample

# What a reranker gets for each query, where the data lists no passages for it.
_CANDIDATES = 10


@dataclass(frozen=True)
class Query:
    """A query's text, with the grades of its documents if the data gives them."""

    name: str
    text: str
    judgements: Judgements | None
    # Its own passages, by their place among the documents; None where all are its passages.
    passages: Sequence[int] | None = None


@dataclass(frozen=True)
class Collection:
    """Queries, and the documents among which their answers are sought."""

    queries: Sequence[Query]
    documents: Sequence[str]

    @classmethod
    def of_questions(cls, questions: Sequence[Question]) -> Collection:
        """Return questions as a collection in which each one's own paragraph is its relevant document."""
        places = {context: place for place, context in enumerate(dict.fromkeys(one.context for one in questions))}
        queries = [Query(q.name, q.text, Judgements({places[q.context]: 1})) for q in questions if q.answers != ()]
        return cls(queries, list(places))


def open_collection(collection: Collection, path: Path, source: Source) -> Indexed:
    """Return the queries as samples: with their passages for a reranker, or with the corpus for an embedding model."""
    if not collection.queries:
        raise InputError(f"{path} has no query with a relevant passage.")
    make = _for_reranking if source.task.takes_pairs else _for_embedding
    return make(collection, source.encoder, labelled=source.labelled)


def _for_embedding(collection: Collection, encoder: Encoder, *, labelled: bool) -> Indexed:
    """Return a sample for each query, all of which refer to one corpus of the documents. If the model has prompts for
    queries and for documents, each text is encoded with its prompt.
    """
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

    return Indexed(len(collection.queries), load)


def _for_reranking(collection: Collection, encoder: Encoder, *, labelled: bool) -> Indexed:
    """Return a sample for each query, with a call for each pair of it and one of its passages."""
    queries = collection.queries
    lists = _candidates(collection) if queries[0].passages is None else [query.passages or () for query in queries]

    def load(index: int) -> Sample:
        query = queries[index]
        passages = lists[index]
        pairs = [encoder((query.text, collection.documents[place])) for place in passages]
        if not (labelled and query.judgements):
            return Sample.of_several(pairs, None, query.name)
        grades = {number: query.judgements.grades.get(place, 0) for number, place in enumerate(passages)}
        return Sample.of_several(pairs, Judgements(grades), query.name)

    return Indexed(len(queries), load)


def _candidates(collection: Collection) -> list[Sequence[int]]:
    """Return for each query the indices of up to ten documents to rerank: up to five relevant ones, and then the
    irrelevant ones that are most like the query by TF-IDF.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    journal.assume(f"each query has {_CANDIDATES} passages to order: its relevant ones, and the nearest by TF-IDF")
    vectorizer = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u3040-\u9fff]|\w+|$")
    documents = vectorizer.fit_transform(collection.documents).T.tocsr()
    found = []
    for query, words in zip(collection.queries, vectorizer.transform(q.text for q in collection.queries), strict=True):
        judged = query.judgements or Judgements({})
        order = np.argsort(-(words @ documents).toarray()[0], kind="stable").tolist()
        relevant = [place for place in order if judged.grades.get(place, 0) > 0]
        others = [p for p in order[: _CANDIDATES + len(relevant) + 1] if p not in relevant and p != judged.skipped]
        found.append([*relevant[: _CANDIDATES // 2], *others][:_CANDIDATES])
    return list(found)
