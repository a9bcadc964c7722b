"""Reads texts with their entities: CoNLL files, and records of tagged words or of character spans."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.formats.text_file import TextFile, TextReader
from ovdeploy.data.table_text import Record, Row, plain_name
from ovdeploy.data.text_files import lines_of
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Entities
from ovdeploy.tasks.tags import chunks
from ovdeploy.tasks.token_classification import TokenClassification

WORD_KEYS = ("tokens", "words")
SPAN_KEYS = ("entities", "spans", "ner", "label", "labels")
_TAG_KEYS = ("ner_tags", "tags", "labels", "ner", "label")
_TYPE_KEYS = ("label", "type", "entity_group", "entity", "tag")
_TAG = re.compile(r"[OoBIESLU]|[BIMESLUbimeslu][-_].+")
_MARK_LAST = re.compile(r".+[-_][BIMESLU]")
_NUMBERED = re.compile(r"-?[0-9]{1,4}")
_LINES_SEEN = 5000


@dataclass(frozen=True)
class TaggedText:
    """A text with the line where it starts, and with its entities if the data gives them."""

    line: int
    text: str
    entities: Entities | None


def parse_conll(text: str, known: Sequence[str], path: Path, column: str | None = None) -> list[TaggedText] | None:
    """Return the sentences of a CoNLL text with their entities, or None if the text is not in that form.

    The form is a word and its tags on each line, and an empty line after each sentence. `known` are the model's tags.
    """
    lines = [(number, _fields(line)) for number, line in enumerate(lines_of(text), 1)]
    filled = [fields for _, fields in lines if fields]
    # A comment may look like a word's line, and the word # may look like a comment.
    filled = [fields for fields in filled if not fields[0].startswith("#")] or filled
    filled = [fields for fields in filled if fields[0] != "-DOCSTART-"]
    width = Counter(map(len, filled)).most_common(1)[0][0] if filled else 0
    regular = [fields for fields in filled if len(fields) == width]
    has_sentences = any(before and not after for (_, before), (_, after) in itertools.pairwise(lines))
    # Lines of prose have many lengths, or spaces in a column.
    has_words = len(regular) > 0.8 * len(filled) and 2 * sum(" " in fields[0] for fields in regular) < len(regular)
    columns = list(zip(*regular[:_LINES_SEEN], strict=True))
    named = [n for n, cells in enumerate(columns) if n and _are_named_tags(cells, known)]
    numbered = []
    if has_words and (has_sentences or width == 2):
        numbered = [n for n, cells in enumerate(columns) if n and _is_mostly(cells, _NUMBERED.fullmatch)]
    if not named and not numbered:
        if has_words and width > 1 and has_sentences and 4 * len(set(columns[-1])) <= len(columns[-1]):
            raise InputError(
                f"{path} has a word on each line, but no column of the model's tags ({first_few(known)}). Its last "
                f"column has {first_few(dict.fromkeys(columns[-1]))}; rename those."
            )
        return None
    at = _tag_column(columns, named, numbered, known, column, path)
    # Some files number the words of each sentence.
    word_at = int(at > 1 and sum(fields[0].isdecimal() for fields in filled) > 0.8 * len(filled))
    sentences: list[list[Row]] = [[]]
    for number, fields in lines:
        if at in named and len(fields) == width and fields[at] == "0":
            # Among tags with names it is the outside tag, and not the model's first class.
            fields[at] = "O"
        tag = fields[at] if len(fields) == width else ""
        is_word = _is_tag(tag, known) if at in named else _NUMBERED.fullmatch(tag)
        if not fields or fields[0] == "-DOCSTART-":
            sentences.append([])
        elif is_word:
            sentences[-1].append((number, fields))
        elif not fields[0].startswith("#") and (any(sentences) or len(fields) != width or number > 1):
            raise InputError(
                f"Line {number} of {path} is {' '.join(fields)[:60]!r}, and the others have {width} columns, with a "
                f"tag such as O or B-PER in column {at + 1}."
            )
    found = []
    for rows in filter(None, sentences):
        tags = [_named(fields[at], known, f"Line {number} of {path}") for number, fields in rows]
        found.append(_of_words(rows[0][0], [fields[word_at] for _, fields in rows], tags))
    return found


def from_records(records: Sequence[Record], known: Sequence[str], path: Path, *, labelled: bool) -> list[TaggedText]:
    """Return a text with its entities for each record, which holds either words with tags or a text with spans. `known`
    are the model's tags. Raise InputError for a record in neither form.
    """
    lists = [tags for _, record in records if isinstance(tags := _first_of(record, _TAG_KEYS), list)]
    has_names = any(not _NUMBERED.fullmatch(str(tag).strip()) for tags in lists for tag in tags)
    found = []
    for number, record in records:
        words = _first_of(record, WORD_KEYS)
        where = f"Line {number} of {path}"
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            tags = _tags_in(record, len(words), known, where, has_names=has_names) if labelled else None
            found.append(_of_words(number, words, tags))
        elif isinstance(text := record.get("text"), str):
            spans = _first_of(record, SPAN_KEYS)
            found.append(TaggedText(number, text, None if spans is None else _of_spans(spans, text, where)))
        else:
            raise InputError(f"{where} needs a list of words under 'tokens', or a text under 'text'.")
    return found


def _with_model_types(texts: Sequence[TaggedText], types: Sequence[str], path: Path) -> list[Entities | None]:
    """Return each text's entities, with their types in the letter case of the model's `types`.

    A type that the model lacks brings a warning, or an InputError if it may be another name for one of the model's.
    """
    used = {kind for text in texts if text.entities for kind, _, _ in text.entities.spans}
    folded = {kind.casefold(): kind for kind in types}
    own = {kind: kind if kind in types else folded.get(kind.casefold(), kind) for kind in used}
    if unknown := sorted(set(own.values()) - set(types)):
        told = f"The types {first_few(unknown)} in {path} are not among the model's ({first_few(types)})"
        if len(unknown) == len(used):
            raise InputError(f"{told}. Rename them, or export the model with --labels.")
        # As with PERSON and PER: the type would count as missed by every model, and harm to it would not show.
        if unused := sorted(set(types) - set(own.values())):
            raise InputError(
                f"{told}, and the data never has {first_few(unused)}. Rename the types that are the same, and untag "
                "those that the model lacks."
            )
        journal.warn(f"{told}, so they count as missed.")
    return [
        text.entities
        and Entities(tuple((own[kind], *span) for kind, *span in text.entities.spans), text.entities.words)  # type: ignore[misc]
        for text in texts
    ]


def _fields(line: str) -> list[str]:
    """Split a CoNLL line at its tabs, or else at its plain spaces. A word may itself be a no-break space."""
    return [field for part in line.split("\t" if "\t" in line.strip(" \t") else " ") if (field := part.strip(" \t"))]


def _is_tag(field: str, known: Sequence[str]) -> bool:
    return bool(_TAG.fullmatch(field) or _MARK_LAST.fullmatch(field)) or _spelled_as(field, known) is not None


def _are_named_tags(cells: Sequence[str], known: Sequence[str]) -> bool:
    """Return whether a column mostly holds tags by name. Any zeros among them stand for the outside tag."""
    return _is_mostly([cell for cell in cells if cell != "0"], lambda cell: _is_tag(cell, known))


def _spelled_as(tag: str, known: Sequence[str]) -> str | None:
    """Return the tag in `known` that equals `tag` when letter case is ignored, or None if there is none."""
    return tag if tag in known else next((own for own in known if own.casefold() == tag.casefold()), None)


def _is_mostly(cells: Sequence[str], test: Callable[[str], object]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _tag_column(
    columns: list[tuple[str, ...]],
    named: list[int],
    numbered: list[int],
    known: Sequence[str],
    wanted: str | None,
    path: Path,
) -> int:
    """Return the index of the column of a CoNLL file that holds the entity tags.

    The choices are `named`, the columns of tags such as B-PER, and `numbered`, the columns of numbers. `wanted` is the
    user's choice, counted from 1. Otherwise the column with most of the model's tags, `known`, wins.
    """
    choices = [str(n + 1) for n in sorted({*named, *numbered})]
    if wanted:
        number = wanted.lower().removeprefix("column").strip()
        if number not in choices:
            raise InputError(
                f"The columns of {path} go by number, and its tags are in {' or '.join(choices)}; got '{wanted}'."
            )
        return int(number) - 1
    if named:
        own = {tag.casefold() for tag in known} - {"o"}
        return max(reversed(named), key=lambda n: sum(cell.casefold() in own for cell in columns[n]))
    if len(numbered) > 1:
        raise InputError(f"Which column of {path} holds the tags: {' or '.join(choices)}? Name it with --label-column.")
    return numbered[0]


def _refuse_unread_tags(header: list[str], rows: list[Row], known: Sequence[str], path: Path) -> None:
    """Refuse a table with a column of tags, which would otherwise be taken as texts without labels."""
    for column, name in enumerate(header):
        parts = [part for _, cells in rows[:_LINES_SEEN] for part in re.findall(r"[\w-]+", cells[column])]
        is_named = plain_name(name) in map(plain_name, ("tag", *_TAG_KEYS[:2], "ner", "ner_tag", "entities"))
        are_tags = _is_mostly(parts, lambda part: _is_tag(part, known)) and any(len(part) > 2 for part in parts)
        if parts and (is_named or are_tags):
            raise InputError(
                f"{path} has tags in '{name}', and they are not read from such a table. Save it as a CoNLL file, with "
                "a word and its tag on each line, or as JSON Lines with lists under 'tokens' and 'ner_tags'."
            )


def _of_words(line: int, words: Sequence[str], tags: Sequence[str] | None) -> TaggedText:
    """Join words into a text, and turn their tags into entities with character positions."""
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    places = tuple((start, start + len(word)) for start, word in zip(starts, words, strict=False))
    spans = tuple((kind, places[first][0], places[last - 1][1]) for kind, first, last in chunks(tags or ()))
    return TaggedText(line, " ".join(words), None if tags is None else Entities(spans, places))


def _tags_in(
    record: dict[str, Any], count: int, known: Sequence[str], where: str, *, has_names: bool
) -> list[str] | None:
    """Return the tags of a record's `count` words, or None where it has none.

    If the file `has_names` for its tags, a zero among them is the outside tag, and not the model's first class.
    """
    tags = _first_of(record, _TAG_KEYS)
    if tags is None:
        others = [key for key, value in record.items() if isinstance(value, list) and len(value) == count > 0]
        if others := [key for key in others if key not in WORD_KEYS and re.search("(?i)tag|label|ner|bio|iob", key)]:
            raise InputError(f"{where} has no 'ner_tags'. Name the tags, such as {others[0]}, with --label-column.")
        return None
    if not isinstance(tags, list) or len(tags) != count:
        raise InputError(f"{where} has {count} word(s), and needs a list with a tag for each.")
    return ["O" if has_names and tag == "0" else _named(tag, known, where) for tag in tags]


def _named(tag: Any, known: Sequence[str], where: str) -> str:
    """Return a tag as the model writes it, from its name in any letter case or from its number."""
    text = str(tag).strip() if isinstance(tag, str | int) else ""
    if isinstance(tag, str) and (own := _spelled_as(text, known)):
        return own
    if _NUMBERED.fullmatch(text) and 0 <= int(text) < len(known):
        journal.assume(f"the numbered tags are the model's, in its order: {first_few(known, 4)}")
        return known[int(text)]
    if not text or _NUMBERED.fullmatch(text):
        raise InputError(f"{where} has the tag {tag!r}; give a name, or a number from 0 to {len(known) - 1}.")
    return text[0].upper() + text[1:] if _TAG.fullmatch(text) else text


def _of_spans(spans: Any, text: str, where: str) -> Entities:
    """Return the entities that a record lists by start, end and label, without the spaces at their edges."""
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


class EntityReader(TextReader):
    """Reads texts with their entities, from CoNLL files or from records. Other texts have no labels."""

    name = "texts with entities"
    label_types = (Entities,)

    def samples_in(self, file: TextFile) -> Indexed:
        task = TokenClassification(file.encoder.manifest)
        texts = _tagged_texts(file, task.tags)
        if texts is None:
            if file.labelled and not file.is_lines:
                header, rows, _ = file.table
                _refuse_unread_tags(header, rows, task.tags, file.path)
            return file.plain()
        targets = _with_model_types(texts, task.types, file.path) if file.labelled else [None] * len(texts)
        journal.note(f"Reading {file.path}: {len(texts):,} texts")
        each = zip(texts, targets, file.groups(len(texts)), strict=True)
        return file.dataset([(text.text, target, file.line(text.line), group) for text, target, group in each])


def _tagged_texts(file: TextFile, known: Sequence[str]) -> list[TaggedText] | None:
    """Return the file's texts with their entities, or None if it holds neither CoNLL's lines nor such records."""
    label_column = file.options.get("label_column")
    has_words = bool(file.keys & set(WORD_KEYS))
    has_spans = "text" in file.keys and bool(file.keys & {*SPAN_KEYS, label_column})
    if has_words or has_spans:
        return from_records(file.with_labels_under("ner_tags", "entities"), known, file.path, labelled=file.labelled)
    if not file.keys and file.given is None:
        return parse_conll(file.text, known, file.path, label_column)
    return None
