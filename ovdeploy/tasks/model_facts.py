"""What a task needs to know of its model. A bundle's manifest supplies it."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Protocol

from ovdeploy.modalities.base import Modality
from ovdeploy.signature import Array, Signature
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.transcription_rules import TranscriptionRules


@dataclasses.dataclass(frozen=True)
class Matching:
    """How an image and text model turns the cosine of an image's and a text's vectors into a logit.

    Attributes:
        scale: What the cosine is multiplied by.
        bias: What is then added, in a model that scores each pair by a sigmoid, as SigLIP does. It is None in one
            whose candidates share a softmax, as in CLIP.
    """

    scale: float
    bias: float | None = None

    def logits(self, cosines: Array) -> Array:
        """Return the logit of each of these cosines."""
        logits: Array = cosines.astype("float64") * self.scale + (self.bias or 0.0)
        return logits


class ModelFacts(Protocol):
    """The part of a manifest that tasks read. It is a frozen dataclass, so a task can make a revised copy."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def signature(self) -> Signature:
        """The names, shapes and types of the model's inputs and outputs."""

    @property
    def task(self) -> str:
        """The name of the model's task."""

    @property
    def task_known(self) -> bool:
        """Whether more than the outputs' shapes speaks for the task: the user, the model's config, or labels."""

    @property
    def preprocessing(self) -> Modality | None:
        """How an item becomes the model's inputs; None for a model that takes only tensors."""

    @property
    def modality(self) -> Modality:
        """The preprocessing, or a modality with every default for a model that takes only tensors."""

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of the model's classes, where they are known."""

    @property
    def class_count(self) -> int | None:
        """The number of classes, from their names or else from the outputs' shapes."""

    @property
    def probabilities(self) -> bool:
        """Whether the first output has been through a softmax or a sigmoid."""

    @property
    def exits(self) -> tuple[Exit, ...]:
        """An early-exit classifier's exits, where thresholds were given."""

    @property
    def output_range(self) -> tuple[float, float] | str | None:
        """An output image's values for black and white; or "input" for those of the input, or "depth"."""

    @property
    def decoder(self) -> Decoder | None:
        """How a detector's outputs become boxes, where their names do not tell."""

    @property
    def similarity(self) -> str | None:
        """How an embedding model's vectors are compared, where that is not by the cosine."""

    @property
    def transcription(self) -> TranscriptionRules | None:
        """How a Whisper model hears a recording and chooses its tokens."""

    @property
    def matching(self) -> Matching | None:
        """How an image and text model scores an image against a text."""


def class_name(model: ModelFacts, index: int, unnamed: str = "{}") -> str:
    """Return the name of a class. One that has no name gets its index, in the pattern `unnamed`."""
    names = model.labels or ()
    return names[index] if 0 <= index < len(names) else unnamed.format(index)


def class_title(model: ModelFacts, index: int) -> str:
    """Return the name of a class for a report, such as "cat", or "class 3" if it has none."""
    return class_name(model, index, "class {}")
