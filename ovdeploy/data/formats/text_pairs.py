"""Reads pairs of texts with a score each, and queries with their graded passages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ovdeploy import journal
from ovdeploy.data.cell_numbers import holds_quantities, read_numbers
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.formats.retrieval import Collection, Query, open_collection
from ovdeploy.data.formats.squad import from_records
from ovdeploy.data.formats.text_file import GRADED, TextFile, TextReader
from ovdeploy.data.table_text import ID_COLUMNS, LABEL_COLUMNS, Row, column_named, group_column, plain_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Judgements, Sample, Similarity

_SCORES = ("score", "similarity", "similarityscore", "relatednessscore", "relevance", "relevant")
# The keys under which a record lists a query's passages.
_LISTS = ("passages", "documents", "docs")


class TextPairReader(TextReader):
    """Reads the samples of an embedding model or a reranker. Single texts have no labels."""

    name = "pairs of texts, or queries with passages"
    label_types = (Similarity, Judgements)

    def samples_in(self, file: TextFile) -> Indexed:
        return _pairs(file)


def _ranked(file: TextFile, collection: Collection) -> Indexed:
    return open_collection(collection, file.path, file.source)


def _pairs(file: TextFile) -> Indexed:
    if file.squad or {"question", "context", "answers"} <= file.keys:
        return _ranked(file, Collection.of_questions(file.squad or from_records(file.records, file.path)))
    if file.keys & {"query", "question", "anchor"} and file.keys & {*GRADED, *_LISTS}:
        return _ranked(file, _listed(file, [_passages(file, *record) for record in file.with_labels_under("labels")]))
    if file.is_lines or len(file.table[2]) == 1:
        return file.plain()
    header, rows, (first, second) = file.table
    column = _score_column(file, header, rows, [first, second])
    told = "no scores" if column is None else f"scores in '{header[column]}'"
    journal.note(f"Reading {file.path}: pairs of texts in '{header[first]}' and '{header[second]}', {told}")
    scores = [None] * len(rows) if column is None else read_numbers(header, rows, [column], file.path)[:, 0].tolist()
    by_query: dict[str, tuple[int, str, list[tuple[str, float | None]]]] = {}
    for (number, cells), score in zip(rows, scores, strict=True):
        by_query.setdefault(cells[first], (number, cells[first], []))[2].append((cells[second], score))
    takes_pairs = file.source.task.takes_pairs
    if 2 * len(by_query) <= len(rows) and (
        takes_pairs or (column is not None and plain_name(header[first]) == "query")
    ):
        return _ranked(file, _listed(file, list(by_query.values())))
    if column is None and not takes_pairs:
        return file.plain()

    def load(index: int) -> Sample:
        (number, cells), score = rows[index], scores[index]
        pair, target = (cells[first], cells[second]), None if score is None else Similarity(score)
        parts = [file.encoder(pair)] if takes_pairs else list(map(file.encoder, pair))
        return Sample.of_several(parts, target, file.line(number), groups[index])

    groups = file.groups(len(rows))
    return Indexed(len(rows), load)


def _passages(file: TextFile, number: int, record: dict[str, Any]) -> tuple[int, str, list[tuple[str, float | None]]]:
    """From lists of relevant and irrelevant passages, or from one list with grades beside it or without."""
    query = next((record[key] for key in ("query", "question", "anchor") if key in record), None)
    lists = {key: value if isinstance(value, list) else [value] for key, value in record.items() if value}
    found: list[tuple[Any, Any]] = [(text, GRADED[key]) for key in GRADED for text in lists.get(key, ())]
    texts = next((lists[key] for key in _LISTS if key in lists), [])
    grades = next((lists[key] for key in ("labels", "scores", "relevance") if key in lists), None)
    are_graded = grades is None or (len(grades) == len(texts) and all(isinstance(g, int | float) for g in grades))
    found += zip(texts, grades or [None] * len(texts), strict=False)
    if not (found and are_graded and all(isinstance(text, str) for text in (query, *(text for text, _ in found)))):
        raise InputError(
            f"Line {number} of {file.path} needs a 'query', and texts under 'positive' and 'negative', or under "
            "'passages' with a number for each under 'labels'."
        )
    return number, str(query), found


def _listed(file: TextFile, lists: Sequence[tuple[int, str, list[tuple[str, float | None]]]]) -> Collection:
    places: dict[str, int] = {}
    queries = []
    is_judged = any(grade is not None for _, _, passages in lists for _, grade in passages)
    for number, text, passages in lists:
        grades = {places.setdefault(passage, len(places)): grade or 0.0 for passage, grade in passages}
        if not is_judged or max(grades.values()) > 0:
            queries.append(Query(file.line(number), text, Judgements(grades) if is_judged else None, list(grades)))
    if 0 < len(queries) < len(lists):
        journal.warn(
            f"Left out {len(lists) - len(queries):,} of {len(lists):,} queries, which have no relevant passage."
        )
    return Collection(queries, list(places))


def _score_column(file: TextFile, header: list[str], rows: list[Row], taken: list[int]) -> int | None:
    if not file.labelled:
        return None
    if wanted := file.options.get("label_column"):
        return column_named(header, wanted, file.path)
    plain, group = [plain_name(name) for name in header], group_column(header, file.options.get("group_by"))
    others = [n for n, name in enumerate(plain) if n not in (*taken, group) and name not in ID_COLUMNS]
    filled = [n for n in others if any(cells[n] for _, cells in rows)]
    found = [n for n in filled if plain[n] in _SCORES or holds_quantities(rows, n)]
    by_name = [n for name in (*_SCORES, *LABEL_COLUMNS) for n in found if plain[n] == name]
    found = by_name[:1] or [n for n in found if not plain[n].endswith("id")]
    if len(found) > 1:
        raise InputError(
            f"Which column of {file.path} holds the score: {first_few(header[n] for n in found)}? Name it with "
            "--label-column."
        )
    return found[0] if found else None
