"""The records of how a candidate's answers differ from the float model's, which the report shows."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovdeploy.results import added_field
from ovdeploy.signature import Array


@dataclass(frozen=True, slots=True)
class Answer:
    """A small summary of a model's outputs on one sample, kept while it is scored."""

    sample: str
    # By task: the top class; the class at some pixels; each confident object's class; some of the outputs.
    values: Array
    confidence: float = 1.0
    truth: int | None = None


# The float model's answer and the candidate's, for each sample.
AnswerPairs = Sequence[tuple[Answer, Answer]]


@dataclass(frozen=True)
class ClassChange:
    """`before` and `after` are counts, out of `total` where there is one."""

    label: str
    before: int
    after: int
    total: int | None


@dataclass(frozen=True)
class SampleChange:
    name: str
    before: str | None = None
    after: str | None = None
    truth: str | None = None
    # Such as "lost", "gained" or "12% of pixels".
    outcome: str = "changed"


@dataclass(frozen=True)
class Changes:
    compared: int
    # Samples with another answer; None for outputs that are plain numbers, which always differ a little.
    changed: int | None
    # What the classes' counts are of.
    counted: str | None
    classes: tuple[ClassChange, ...]
    samples: tuple[SampleChange, ...]
    # More that the task measures between the two models, such as `cosine_to_float`.
    figures: Mapping[str, float] | None = added_field(None)


def short_name(name: str) -> str:
    """Return a sample's name without its folders: /data/cat.png, or line 3 of /data/texts.csv."""
    place, of, file = name.partition(" of ")
    # Unlike Path.is_file, this takes a text that is too long for a file's name.
    if of and not os.path.isfile(name):  # noqa: PTH113
        return place + of + Path(file).name
    return Path(name).name
