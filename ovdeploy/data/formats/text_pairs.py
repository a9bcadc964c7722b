"""Reads pairs of texts with a score each, and queries with their graded passages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    """Reads pairs of texts with scores, or queries with passages, for an embedding model or a reranker. A file of
    single texts is read as samples without labels.
    """

    name = "pairs of texts, or queries with passages"
    label_types = (Similarity, Judgements)

    def samples_in(self, file: TextFile) -> Indexed:
        if file.squad or {"question", "context", "answers"} <= file.keys:
            questions = file.squad or from_records(file.records, file.path)
            return open_collection(Collection.of_questions(questions), file.path, file.source)
        if file.keys & {"query", "question", "anchor"} and file.keys & {*GRADED, *_LISTS}:
            lists = [_passages(file, number, record) for number, record in file.with_labels_under("labels")]
            return _ranked(file, lists)
        if file.is_lines:
            return file.plain()
        _, _, text_columns = file.table
        return file.plain() if len(text_columns) == 1 else _table_of_pairs(file)


class _PassageList(NamedTuple):
    """A query with its line's number, and its passages, each with a grade if the data gives one."""

    line: int
    query: str
    passages: list[tuple[str, float | None]]


def _table_of_pairs(file: TextFile) -> Indexed:
    """Return a table's pairs of texts with their scores, or as ranked queries if the first texts recur."""
    header, rows, (first, second) = file.table
    column = _score_column(file, header, rows, [first, second])
    told = "no scores" if column is None else f"scores in '{header[column]}'"
    journal.note(f"Reading {file.path}: pairs of texts in '{header[first]}' and '{header[second]}', {told}")
    scores = [None] * len(rows) if column is None else read_numbers(header, rows, [column], file.path)[:, 0].tolist()
    by_query: dict[str, _PassageList] = {}
    for (number, cells), score in zip(rows, scores, strict=True):
        listed = by_query.setdefault(cells[first], _PassageList(number, cells[first], []))
        listed.passages.append((cells[second], score))
    takes_pairs = file.source.task.takes_pairs
    has_scored_queries = column is not None and plain_name(header[first]) == "query"
    if 2 * len(by_query) <= len(rows) and (takes_pairs or has_scored_queries):
        return _ranked(file, list(by_query.values()))
    if column is None and not takes_pairs:
        return file.plain()
    groups = file.groups(len(rows))

    def load(index: int) -> Sample:
        number, cells = rows[index]
        pair = (cells[first], cells[second])
        score = scores[index]
        target = None if score is None else Similarity(score)
        parts = [file.encoder(pair)] if takes_pairs else list(map(file.encoder, pair))
        return Sample.of_several(parts, target, file.line(number), groups[index])

    return Indexed(len(rows), load)


def _passages(file: TextFile, number: int, record: dict[str, Any]) -> _PassageList:
    """Return a record's query and passages, from lists of relevant and irrelevant ones, or from one list and its
    grades.
    """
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
    return _PassageList(number, str(query), found)


def _ranked(file: TextFile, lists: Sequence[_PassageList]) -> Indexed:
    """Return a sample for each query that has a relevant passage, or for every query if none is graded."""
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
    return open_collection(Collection(queries, list(places)), file.path, file.source)


def _score_column(file: TextFile, header: list[str], rows: list[Row], taken: list[int]) -> int | None:
    """Return the place of the column of scores, or None if there is none or no labels are wanted."""
    if not file.labelled:
        return None
    if wanted := file.options.get("label_column"):
        return column_named(header, wanted, file.path)
    plain = [plain_name(name) for name in header]
    group = group_column(header, file.options.get("group_by"))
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
