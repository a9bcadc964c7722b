"""A sample with its label, and the kinds of label that are more than an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ovdeploy.modalities.base import Encoded
from ovdeploy.signature import Array, Tensors

# In a mask: pixels that count for nothing, as in Pascal VOC.
UNLABELLED = 255


@dataclass(frozen=True)
class InstanceMask:
    """One object's pixels, kept only for a rectangle around them."""

    top: int
    left: int
    pixels: Array

    @classmethod
    def of(cls, whole: Array) -> InstanceMask:
        rows, columns = np.flatnonzero(whole.any(1)), np.flatnonzero(whole.any(0))
        if not rows.size:
            return cls(0, 0, np.zeros((0, 0), bool))
        return cls(int(rows[0]), int(columns[0]), whole[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] > 0)

    def within(self, top: int, left: int, height: int, width: int) -> Array:
        """The pixels of a rectangle of the image."""
        canvas, (down, right) = np.zeros((height, width), bool), (self.top - top, self.left - left)
        part = self.pixels[max(-down, 0) : max(height - down, 0), max(-right, 0) : max(width - right, 0)]
        canvas[max(down, 0) :, max(right, 0) :][: part.shape[0], : part.shape[1]] = part
        return canvas

    def overlap(self, other: InstanceMask, *, is_crowd: bool = False) -> float:
        shared = np.count_nonzero(self.pixels & other.within(self.top, self.left, *self.pixels.shape))
        union = np.count_nonzero(self.pixels) + (0 if is_crowd else np.count_nonzero(other.pixels) - shared)
        return int(shared) / (int(union) or 1)


class Label:
    """The base of the label types. A task names the one that it takes, and a reader names those that it reads.

    Attributes:
        advice: Where such labels are read from, for a user whose data has none.
        padding: What fills up a label where those of a training batch differ in size.
    """

    advice: ClassVar[str] = (
        "Put images in a subfolder for each class, add a 'labels' array or column, or put masks or target images in a "
        "folder beside the inputs'. A detector's boxes are read from YOLO's labels/ folder, COCO's JSON or Pascal "
        "VOC's XML."
    )
    padding: ClassVar[float] = UNLABELLED


class ClassIndex(Label):
    """The type of a label that is one class. A sample holds it as a plain number."""


class LabelSet(Label):
    """The type of a label that is any number of classes. A sample holds it as an array with a 0 or 1 for each."""


class Mask(Label):
    """The type of a label that gives each pixel a class. A sample holds it as an array."""


class TargetImage(Label):
    """The type of a label that is the image that the model should make. A sample holds it as an array."""

    padding = math.nan


class Values(Label):
    """The type of a label that is one or more plain numbers. A sample holds it as a number or an array."""


class Annotation(Label):
    """The base of the label types that are no arrays. A sample holds an instance of such a type."""


@dataclass(frozen=True)
class Objects(Annotation):
    """An image's annotated objects; boxes are (left, top, right, bottom) in its own pixels."""

    boxes: Array
    classes: Array
    crowd: Array | None = None
    masks: Sequence[InstanceMask] | None = None
    # Pascal VOC's objects that count neither when they are found nor when they are missed.
    difficult: Array | None = None

    @property
    def is_ignored(self) -> Array:
        flags = [side.astype(bool) for side in (self.crowd, self.difficult) if side is not None]
        return np.asarray(np.any([np.zeros(len(self.classes), bool), *flags], 0))


@dataclass(frozen=True)
class Similarity(Annotation):
    """How alike a sample's two texts are."""

    score: float

    advice = "Give a table of two texts and a score in each row, or a folder in BEIR's layout."


@dataclass(frozen=True)
class Judgements(Annotation):
    """How relevant passages are to a query, by their place among the sample's calls or in its corpus. 0 is not."""

    grades: Mapping[int, float]
    # The query's own text, where the corpus holds it.
    skipped: int | None = None

    advice = (
        "Give a table of query, passage and relevance; JSON Lines with 'query', 'positive' and 'negative'; a folder in "
        "BEIR's layout; or SQuAD's JSON."
    )


@dataclass(frozen=True)
class Entities(Annotation):
    """Each entity's type, with its first and last-plus-one character."""

    spans: tuple[tuple[str, int, int], ...]
    # The characters of each word, where the data came as words.
    words: tuple[tuple[int, int], ...] | None = None

    advice = "Give a CoNLL file, or JSON Lines with 'tokens' and 'ner_tags', or with 'text' and 'entities'."


@dataclass(frozen=True)
class Answers(Annotation):
    """The right answers to a question; none if its context holds no answer."""

    texts: tuple[str, ...]

    advice = "Give SQuAD's JSON, or JSON Lines or a table with 'question', 'context' and 'answers'."


@dataclass(frozen=True)
class Transcript(Annotation):
    text: str

    advice = "Put a table beside the audio files, with each one's path and its text."


@dataclass(frozen=True, eq=False)
class Corpus:
    """The documents that the queries of a dataset are answered from."""

    count: int
    encode: Callable[[int], Encoded]
    # What is kept of a document's outputs.
    keep: Callable[[Tensors], Array]


@dataclass(frozen=True)
class Sample:
    """One item as the model takes it, with a batch axis of one where the model has a batch."""

    inputs: Tensors
    target: Any = None
    # From `Encoded`; None for ready tensors.
    context: Any = None
    name: str = ""
    # What the user grouped it by, such as a patient or a video.
    group: str | None = None
    # As in `Encoded`. The outputs of all its calls are stacked, so the task gets a row for each.
    more: tuple[Tensors, ...] = ()
    truncated: int = 0
    # For a query. It is scored with a `context` that has a row for each of these documents.
    corpus: Corpus | None = None

    @classmethod
    def of(cls, encoded: Encoded, target: Any, name: str, group: str | None = None) -> Sample:
        return cls(encoded.inputs, target, encoded.context, name, group, encoded.more, encoded.truncated)

    @classmethod
    def of_several(cls, parts: Sequence[Encoded], target: Any, name: str, group: str | None = None) -> Sample:
        """For items that are scored together, such as a query's passages."""
        first, *more = (part.inputs for part in parts)
        return cls(first, target, None, name, group, tuple(more), sum(part.truncated for part in parts))


def are_binary(targets: Sequence[Any]) -> bool:
    """Return whether these labels hold nothing but zeros and ones."""
    return all(array.dtype.kind in "iubf" and np.isin(array, (0, 1)).all() for array in map(np.asarray, targets))
