"""A model's answer for one item, in the user's terms."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ovdeploy.results import Result, jsonable
from ovdeploy.signature import Array
from ovdeploy.tasks.model_facts import ModelFacts, class_name


@dataclass(frozen=True)
class Prediction(Result):
    """What a model says of one input, best first.

    A classifier gives its top classes and their probabilities. A detector gives one entry for each
    object, with `boxes` as (left, top, right, bottom) in the original image's pixels, and with
    `masks` as booleans of shape [objects, height, width] where the model has instance masks. A segmentation
    model gives the classes that it found, their shares of the image, and a `mask` of class indices.
    A multi-label model gives the labels that reach the threshold. A regressor gives its targets in their own
    order, with its numbers as `scores` and as `values`. An image-to-image model gives only `values`: uint8 RGB or
    grey pixels, or float32 depths.

    An embedding model gives only `values`, and a reranker one score. A tagger gives each entity's type, in the
    order of the text, with its characters in `spans`. A question's answers are the `labels`, with their `spans` in
    the context. `text` is the best answer, or a transcript. `truncated` counts the tokens past the model's limit.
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

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def score(self) -> float | None:
        return self.scores[0] if self.scores else None

    @property
    def is_image(self) -> bool:
        """Whether `values` holds pixels."""
        return self.values is not None and self.values.ndim > 1

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data; a mask and pixels are left out, being as large as the image."""
        names = (
            "label",
            "score",
            "labels",
            "scores",
            "indices",
            *(name for name in ("boxes", "values", "spans", "text") if getattr(self, name) is not None),
            *["truncated"] * bool(self.truncated),
        )
        return {name: jsonable(getattr(self, name)) for name in names if not (name == "values" and self.is_image)}


def prediction_of(model: ModelFacts, indices: Array, scores: Array, **more: Any) -> Prediction:
    """Return a prediction of the classes at `indices`, with their names and scores. `more` sets its other fields."""
    labels = tuple(class_name(model, index) for index in indices)
    return Prediction(labels, tuple(scores.tolist()), tuple(indices.tolist()), **more)
