"""Parses questions with their contexts and answers: SQuAD's JSON, and its flat form of one question a record."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.data.table_text import Record
from ovdeploy.errors import InputError


@dataclass(frozen=True)
class Question:
    """A question with the passage that it is about, and a name by which messages refer to it."""

    name: str
    text: str
    context: str
    # None where the data has no answers; empty where the context holds none.
    answers: tuple[str, ...] | None


def parse_squad(text: str, path: Path) -> list[Question] | None:
    """Return the questions in SQuAD's JSON, or None if the text is not in that form."""
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        if '"paragraphs"' in text and isinstance(error, json.JSONDecodeError):
            raise InputError(
                f"Line {error.lineno} of {path} is not JSON: {error.msg} (column {error.colno})."
            ) from error
        return None
    articles = stored.get("data") if isinstance(stored, dict) else stored if '"paragraphs"' in text else None
    if articles is None:
        return None
    try:
        if articles and "paragraphs" not in articles[0]:
            asked = list(articles)
        else:
            paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
            asked = [{**one, "context": paragraph["context"]} for paragraph in paragraphs for one in paragraph["qas"]]
    except (KeyError, TypeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else "it has other lists and objects"
        raise InputError(f"{path} is not in SQuAD's form of data, paragraphs and qas: {problem}.") from error
    return [_question(record, f"question {number} of {path}") for number, record in enumerate(asked, 1)]


def from_records(records: Sequence[Record], path: Path) -> list[Question]:
    """Return one question for each record, with its answers if it has any. Raise InputError if a record lacks a
    'question' or a 'context'.
    """
    return [_question(record, f"line {number} of {path}") for number, record in records]


def from_cells(records: Sequence[Record], path: Path) -> list[Question]:
    """Return the question in each of a table's rows. An answer's cell may hold a list or a dict, as
    pandas writes it.
    """
    for number, record in records:
        if re.match(r"\{['\"]|\[['\"{\]]", cell := record.get("answer", "")):
            try:
                record["answer"] = ast.literal_eval(
                    re.sub(r"array\((\[.*?\])(,\s*dtype=\w+)?\)", r"\1", cell, flags=re.S)
                )
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise InputError(f"Line {number} of {path} has a broken list of answers: {cell:.60}") from None
    return from_records(records, path)


def _question(record: Any, name: str) -> Question:
    with contextlib.suppress(TypeError, KeyError, AttributeError):
        question = record["question"]
        context = record["context"]
        answers = [] if record.get("is_impossible") else record.get("answers", record.get("answer"))
        answers = answers["text"] if isinstance(answers, dict) else answers
        listed = answers if isinstance(answers, list) else [answers] if answers else []
        texts = [answer["text"] if isinstance(answer, dict) else answer for answer in listed]
        if all(isinstance(text, str) for text in (question, context, *texts)):
            return Question(name, question, context, None if answers is None else tuple(texts))
    raise InputError(f"In {name}, 'question', 'context' and each answer's 'text' must all be texts.")
