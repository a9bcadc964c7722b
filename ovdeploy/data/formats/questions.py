"""Reads questions with their contexts and answers, from SQuAD's JSON, from records or from a table."""

from __future__ import annotations

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.formats.squad import Question, from_cells, from_records
from ovdeploy.data.formats.text_file import TextFile, TextReader
from ovdeploy.data.table_text import column_named, plain_name
from ovdeploy.tasks.samples import Answers


class QuestionReader(TextReader):
    """Reads the samples of a model that finds a question's answer in a context."""

    name = "questions with answers"
    label_types = (Answers,)

    def samples_in(self, file: TextFile) -> Indexed:
        asked = file.squad
        if {"question", "context"} <= file.keys and not file.options.get("input_column"):
            asked = from_records(file.with_labels_under("answers"), file.path)
        if asked is None:
            asked = _questions_in_table(file)
        # A file made for a leaderboard has an empty list everywhere.
        has_answers = file.labelled and any(one.answers for one in asked)
        journal.note(f"Reading {file.path}: {len(asked):,} questions")
        targets = [Answers(one.answers) if has_answers and one.answers is not None else None for one in asked]
        each = zip(asked, targets, file.groups(len(asked)), strict=True)
        return file.dataset([((one.text, one.context), target, one.name, group) for one, target, group in each])


def _questions_in_table(file: TextFile) -> list[Question]:
    """Return the questions in a table's columns of a question, a context and, if it has one, an answer."""
    header, rows, inputs = file.table
    columns = list(inputs)
    answers = file.options.get("label_column") or _answer_column(header, inputs)
    if answers and file.labelled:
        columns.append(column_named(header, answers, file.path))
    keys = ("question", "context", "answer")
    records = [(number, dict(zip(keys, (cells[n] for n in columns), strict=False))) for number, cells in rows]
    return from_cells(records, file.path)


def _answer_column(header: list[str], inputs: list[int]) -> str | None:
    """Return the name of the column that is called an answer, or of the third of three columns without names."""
    for name in header:
        if plain_name(name).startswith("answer") and "start" not in name:
            return name
    return header[2] if header[2:] == ["column 3"] and inputs == [0, 1] else None
