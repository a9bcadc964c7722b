"""Texts with their entities: CoNLL files, and records of tagged words or of character spans."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.table_text import Record, Row
from ovdeploy.data.text_files import lines_of
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Entities
from ovdeploy.tasks.token_classification import chunks

WORD_KEYS = ("tokens", "words")
SPAN_KEYS = ("entities", "spans", "ner", "label", "labels")
_TAG_KEYS = ("ner_tags", "tags", "labels", "ner", "label")
_TYPE_KEYS = ("label", "type", "entity_group", "entity", "tag")
_TAG = re.compile(r"O|[BIESLU]([-_].+)?")


@dataclass(frozen=True)
class TaggedText:
    line: int
    text: str
    entities: Entities | None


def parse_conll(text: str, known: Sequence[str], path: Path, column: str | None = None) -> list[TaggedText] | None:
    """A word and its tags on each line, and an empty line after each sentence. None for a file that is not that.

    `known` are the model's tags.
    """
    lines = [(number, _fields(line)) for number, line in enumerate(lines_of(text), 1)]
    filled = [fields for _, fields in lines if fields]
    # A comment may look like a word's line, and the word # may look like a comment.
    filled = [fields for fields in filled if not fields[0].startswith("#")] or filled
    filled = [fields for fields in filled if fields[0] != "-DOCSTART-"]
    width = Counter(map(len, filled)).most_common(1)[0][0] if filled else 0
    at = _tag_column([fields for fields in filled if len(fields) == width], known, column, path)
    if at is None:
        return None
    # Some files number the words of each sentence.
    word_at = int(at > 1 and sum(fields[0].isdecimal() for fields in filled) > 0.8 * len(filled))
    sentences: list[list[Row]] = [[]]
    for number, fields in lines:
        is_word = len(fields) == width and _is_tag(fields[at], known)
        if not fields or fields[0] == "-DOCSTART-":
            sentences.append([])
        elif is_word:
            sentences[-1].append((number, fields))
        elif not fields[0].startswith("#") and (any(sentences) or len(fields) != width or number > 1):
            raise InputError(
                f"Line {number} of {path} is {' '.join(fields)[:60]!r}, and the others have {width} columns, with a "
                f"tag such as O or B-PER in column {at + 1}."
            )
    return [
        _of_words(rows[0][0], [fields[word_at] for _, fields in rows], [fields[at] for _, fields in rows])
        for rows in sentences
        if rows
    ]


def from_records(records: Sequence[Record], known: Sequence[str], path: Path) -> list[TaggedText]:
    found = []
    for number, record in records:
        words, where = _first_of(record, WORD_KEYS), f"Line {number} of {path}"
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            tags = _first_of(record, _TAG_KEYS)
            found.append(
                _of_words(number, words, None if tags is None else list(_named(tags, len(words), known, where)))
            )
        elif isinstance(text := record.get("text"), str):
            spans = _first_of(record, SPAN_KEYS)
            found.append(TaggedText(number, text, None if spans is None else _of_spans(spans, text, where)))
        else:
            raise InputError(f"{where} needs a list of words under 'tokens', or a text under 'text'.")
    return found


def with_model_types(texts: Sequence[TaggedText], types: Sequence[str], path: Path) -> list[Entities | None]:
    """Each text's entities, with their types spelled as the model spells them."""
    used = {kind for text in texts if text.entities for kind, _, _ in text.entities.spans}
    folded = {kind.casefold(): kind for kind in types}
    own = {kind: kind if kind in types else folded.get(kind.casefold(), kind) for kind in used}
    if unknown := sorted(set(own.values()) - set(types)):
        told = f"The types {first_few(unknown)} in {path} are not among the model's ({first_few(types)})"
        if len(unknown) == len(used):
            raise InputError(f"{told}. Rename them, or export the model with --labels.")
        journal.warn(f"{told}, so they count as missed.")
    return [
        text.entities
        and Entities(tuple((own[kind], *span) for kind, *span in text.entities.spans), text.entities.words)  # type: ignore[misc]
        for text in texts
    ]


def _fields(line: str) -> list[str]:
    """Only tabs and plain spaces part them: a word may be a no-break space."""
    return [field for part in line.split("\t" if "\t" in line.strip(" \t") else " ") if (field := part.strip(" \t"))]


def _is_tag(field: str, known: Sequence[str]) -> bool:
    return field in known or bool(_TAG.fullmatch(field))


def _tag_column(rows: list[list[str]], known: Sequence[str], wanted: str | None, path: Path) -> int | None:
    """Of several, such as chunks and entities, the one with the most of the model's tags; or else the last."""
    columns = list(zip(*rows[:5000], strict=True))
    tagged = [n for n, cells in enumerate(columns) if n and sum(_is_tag(c, known) for c in cells) > len(cells) / 2]
    if tagged and wanted:
        if (number := wanted.lower().removeprefix("column").strip()) not in [str(n + 1) for n in tagged]:
            told = " or ".join(str(n + 1) for n in tagged)
            raise InputError(f"The columns of {path} go by number, and its tags are in {told}; got '{wanted}'.")
        return int(number) - 1
    return max(reversed(tagged), key=lambda n: sum(c != "O" and c in known for c in columns[n]), default=None)


def _of_words(line: int, words: Sequence[str], tags: Sequence[str] | None) -> TaggedText:
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    places = tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    spans = tuple((kind, places[first][0], places[last - 1][1]) for kind, first, last in chunks(tags or ()))
    return TaggedText(line, " ".join(words), None if tags is None else Entities(spans, places))


def _named(tags: Any, count: int, known: Sequence[str], where: str) -> Iterator[str]:
    if not isinstance(tags, list) or len(tags) != count:
        raise InputError(f"{where} has {count} word(s), and needs a list with a tag for each.")
    for tag in tags:
        if isinstance(tag, int) and 0 <= tag < len(known):
            journal.assume(f"the numbered tags are the model's, in its order: {first_few(known, 4)}")
            yield known[tag]
        elif isinstance(tag, str) and tag.strip():
            yield tag.strip()
        else:
            raise InputError(f"{where} has the tag {tag!r}; give a name, or a number from 0 to {len(known) - 1}.")


def _of_spans(spans: Any, text: str, where: str) -> Entities:
    found = []
    for span in spans if isinstance(spans, list) else [spans]:
        match [span.get("start"), span.get("end"), _first_of(span, _TYPE_KEYS)] if isinstance(span, dict) else span:
            case [int(start), int(end), str(kind)] if 0 <= start < end <= len(text) and text[start:end].strip():
                part = text[start:end]
                found.append((kind, end - len(part.lstrip()), start + len(part.rstrip())))
            case _:
                raise InputError(
                    f"{where} has the entity {span!r:.80}. Each needs a start, an end and a label, within the text's "
                    f"{len(text)} characters."
                )
    return Entities(tuple(dict.fromkeys(found)))


def _first_of(record: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)
