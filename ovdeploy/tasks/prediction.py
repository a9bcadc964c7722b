"""A model's answer for one item, in the user's terms."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ovdeploy.results import Result, jsonable
from ovdeploy.signature import Array
from ovdeploy.tasks.model_facts import ModelFacts, class_name


@dataclass(frozen=True)
class Segment:
    """A part of a transcript, such as a sentence.

    Attributes:
        start: When it begins, in seconds from the start of the recording.
        end: When it ends.
        text: What is said.
        score: The geometric mean of its tokens' probabilities.
    """

    start: float
    end: float
    text: str
    score: float


@dataclass(frozen=True)
class Prediction(Result):
    """What a model says of one input, best first.

    Attributes:
        labels: A classifier's top classes, the labels that apply, each object's class, the classes in a mask, a
            regressor's targets, each entity's type in the order of the text, or a question's answers.
        scores: A number for each label: its probability, its share of a mask, or a regressor's value.
        indices: Each label's class index.
        boxes: Each object's left, top, right and bottom, in the original image's pixels.
        mask: A segmentation model's class index for each pixel.
        values: A regressor's numbers, an embedding, a reranker's score, an output image as uint8 RGB or grey pixels, or
            float32 depths.
        masks: Booleans of shape [objects, height, width], where a detector has instance masks.
        spans: The first and last-plus-one character of each entity or answer.
        text: The best answer to a question, or a transcript.
        truncated: The number of tokens that were cut, being past the model's limit.
        segments: The parts of a Whisper model's transcript, with their times.
        language: The code of that transcript's language, such as "en". For silence none is detected.
    """

    labels: tuple[str, ...]
    scores: tuple[float, ...]
    indices: tuple[int, ...]
    boxes: tuple[tuple[float, ...], ...] | None = None
    mask: Array | None = field(default=None, repr=False, compare=False)
    values: Array | None = field(default=None, compare=False)
    masks: Array | None = field(default=None, repr=False, compare=False)
    spans: tuple[tuple[int, int], ...] | None = None
    text: str | None = None
    truncated: int = 0
    segments: tuple[Segment, ...] | None = None
    language: str | None = None

    @property
    def label(self) -> str | None:
        """The best label, or None if there is none."""
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        """The best label's score, or None if there is none."""
        return self.scores[0] if self.scores else None

    @property
    def is_image(self) -> bool:
        """Whether `values` holds pixels."""
        return self.values is not None and self.values.ndim > 1

    def to_dict(self) -> dict[str, Any]:
        """Return the prediction as plain JSON data. A mask and pixels are left out, being as large as the image."""
        names = ["label", "score", "labels", "scores", "indices"]
        optional = ("boxes", "values", "spans", "text", "segments", "language")
        names += [name for name in optional if getattr(self, name) is not None]
        if self.is_image:
            names.remove("values")
        if self.truncated:
            names.append("truncated")
        return {name: jsonable(getattr(self, name)) for name in names}


def prediction_of(model: ModelFacts, indices: Array, scores: Array, **more: Any) -> Prediction:
    """Return a prediction of the classes at `indices`, with their names and scores. `more` sets its other fields."""
    labels = tuple(class_name(model, index) for index in indices)
    return Prediction(labels, tuple(scores.tolist()), tuple(indices.tolist()), **more)
