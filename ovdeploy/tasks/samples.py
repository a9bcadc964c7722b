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
        """Return the mask of an image-sized array's nonzero pixels, cropped to the rectangle around them."""
        rows, columns = np.flatnonzero(whole.any(1)), np.flatnonzero(whole.any(0))
        if not rows.size:
            return cls(0, 0, np.zeros((0, 0), bool))
        return cls(int(rows[0]), int(columns[0]), whole[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] > 0)

    def within(self, top: int, left: int, height: int, width: int) -> Array:
        """Return the object's pixels within a rectangle of the image, as booleans."""
        canvas = np.zeros((height, width), bool)
        down = self.top - top
        right = self.left - left
        part = self.pixels[max(-down, 0) : max(height - down, 0), max(-right, 0) : max(width - right, 0)]
        canvas[max(down, 0) :, max(right, 0) :][: part.shape[0], : part.shape[1]] = part
        return canvas

    def overlap(self, other: InstanceMask, *, is_crowd: bool = False) -> float:
        """Return the intersection over union with `other`; or with `is_crowd`, the share of this mask inside it."""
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
    """An image's annotated objects.

    Attributes:
        boxes: Each one's left, top, right and bottom, in the image's own pixels.
        classes: Each one's class index.
        crowd: Which of them are COCO's crowds, which any number of detections may match.
        masks: Each one's pixels, where those were read.
        difficult: Which of them count neither when they are found nor when they are missed, as in Pascal VOC.
    """

    boxes: Array
    classes: Array
    crowd: Array | None = None
    masks: Sequence[InstanceMask] | None = None
    difficult: Array | None = None

    @property
    def is_ignored(self) -> Array:
        """Which objects are crowds or difficult, and so need not be found."""
        flags = [side.astype(bool) for side in (self.crowd, self.difficult) if side is not None]
        return np.asarray(np.any([np.zeros(len(self.classes), bool), *flags], 0))


@dataclass(frozen=True)
class Similarity(Annotation):
    """A label that says how alike a sample's two texts are."""

    score: float

    advice = "Give a table of two texts and a score in each row, or a folder in BEIR's layout."


@dataclass(frozen=True)
class Judgements(Annotation):
    """A label that grades each passage's relevance to a query; 0 is irrelevant.

    Passages are numbered by their place among the sample's calls, or in its corpus.
    """

    grades: Mapping[int, float]
    # The query's own text, where the corpus holds it.
    skipped: int | None = None

    advice = (
        "Give a table of query, passage and relevance; JSON Lines with 'query', 'positive' and 'negative'; a folder in "
        "BEIR's layout; or SQuAD's JSON."
    )


class MatchingTexts(Annotation):
    """The type of a label that says which texts describe an image. A sample holds `Judgements` or a `NamedClass`."""

    advice = "Put the images in a subfolder named after each class, or give a table of images' paths and captions."


@dataclass(frozen=True)
class NamedClass(Annotation):
    """A label that is one class, for a model that has no classes of its own and knows these only by their names."""

    index: int
    # The names of all the classes, in the order of their prompts in the sample's corpus.
    names: tuple[str, ...]


@dataclass(frozen=True)
class Entities(Annotation):
    """A label that lists a text's entities, each as its type with its first and last-plus-one character."""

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
    """A label that holds the words spoken in a recording, or written in an image of a line."""

    text: str

    advice = "Put a table beside the audio files or images, with each one's path and its text."


@dataclass(frozen=True, eq=False)
class Corpus:
    """The documents that the queries of a dataset are answered from.

    Attributes:
        count: The number of documents.
        encode: Gives the tensors of the document with an index.
        keep: Gives what is kept of a document's outputs.
        tower: The name of the further tower that reads the documents, or None if the model itself does.
    """

    count: int
    encode: Callable[[int], Encoded]
    keep: Callable[[Tensors], Array]
    tower: str | None = None


@dataclass(frozen=True)
class Sample:
    """One item as the model takes it, with its label.

    Attributes:
        inputs: The tensors of its first call, with a batch axis of one where the model has a batch.
        target: Its label, or None.
        context: What the modality kept of the item, such as where the input lies in the image. None for ready tensors.
        name: What messages call it, such as its file.
        group: What the user grouped it by, such as a patient or a video.
        more: The tensors of its further calls. The outputs of all calls are stacked, with a row for each.
        truncated: The number of tokens that were cut.
        corpus: For a query, the documents to search. It is scored with a `context` that has a row for each.
        documents: The places in the corpus of the documents that came with the sample, such as an image's captions.
    """

    inputs: Tensors
    target: Any = None
    context: Any = None
    name: str = ""
    group: str | None = None
    more: tuple[Tensors, ...] = ()
    truncated: int = 0
    corpus: Corpus | None = None
    documents: tuple[int, ...] = ()

    @classmethod
    def of(cls, encoded: Encoded, target: Any, name: str, group: str | None = None) -> Sample:
        """Return the sample of one encoded item."""
        return cls(
            encoded.inputs,
            target,
            context=encoded.context,
            name=name,
            group=group,
            more=encoded.more,
            truncated=encoded.truncated,
        )

    @classmethod
    def of_several(cls, parts: Sequence[Encoded], target: Any, name: str, group: str | None = None) -> Sample:
        """Return one sample of several items that are scored together, such as a query's passages."""
        first, *more = (part.inputs for part in parts)
        return cls(
            first, target, name=name, group=group, more=tuple(more), truncated=sum(part.truncated for part in parts)
        )


def are_binary(targets: Sequence[Any]) -> bool:
    """Return whether these labels hold nothing but zeros and ones."""
    return all(array.dtype.kind in "iubf" and np.isin(array, (0, 1)).all() for array in map(np.asarray, targets))
