"""Dataclasses that describe how a candidate's answers differ from the float model's, for the report."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovdeploy.results import added_field
from ovdeploy.signature import Array


@dataclass(frozen=True, slots=True)
class Answer:
    """A small summary of a model's outputs on one sample, kept while it is scored.

    Attributes:
        sample: The sample's name.
        values: What the task keeps, such as the top class, the class at some pixels, or some of the outputs.
        confidence: How sure the model was, or how good its answer is.
        truth: The sample's true class, where it has one.
    """

    sample: str
    values: Array
    confidence: float = 1.0
    truth: int | None = None


# The float model's answer and the candidate's, for each sample.
AnswerPairs = Sequence[tuple[Answer, Answer]]


@dataclass(frozen=True)
class ClassChange:
    """How one class's count differs between the float model and the candidate.

    Attributes:
        label: The class's name.
        before: The float model's count.
        after: The candidate's count.
        total: What both counts are out of, where there is such a number.
    """

    label: str
    before: int
    after: int
    total: int | None


@dataclass(frozen=True)
class SampleChange:
    """How one sample's answer differs between the float model and the candidate.

    Attributes:
        name: The sample's name.
        before: The float model's answer, in words.
        after: The candidate's answer, in words.
        truth: The right answer, where the sample has a label.
        outcome: What the change amounts to, such as "lost", "gained" or "12% of pixels".
    """

    name: str
    before: str | None = None
    after: str | None = None
    truth: str | None = None
    outcome: str = "changed"


@dataclass(frozen=True)
class Changes:
    """How a candidate's answers differ from the float model's.

    Attributes:
        compared: The number of samples that both answered.
        changed: How many have another answer; None for plain numbers, which always differ a little.
        counted: What the counts in `classes` are of.
        classes: The classes whose counts changed most.
        samples: The samples whose answers changed most.
        figures: More that the task measures between the two models, such as `cosine_to_float`.
    """

    compared: int
    changed: int | None
    counted: str | None
    classes: tuple[ClassChange, ...]
    samples: tuple[SampleChange, ...]
    figures: Mapping[str, float] | None = added_field(None)


def short_name(name: str) -> str:
    """Return a sample's name without its folders: /data/cat.png, or line 3 of /data/texts.csv."""
    place, of, file = name.partition(" of ")
    # Unlike Path.is_file, this takes a text that is too long for a file's name.
    if of and not os.path.isfile(name):  # noqa: PTH113
        return place + of + Path(file).name
    return Path(name).name
