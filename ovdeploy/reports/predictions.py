"""Defines the result of `predict`, and writes it as JSON and as rows of a table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.results import Result
from ovdeploy.runtime import Prediction

_EDGES = ("left", "top", "right", "bottom")
_ENDS = ("start", "end")


@dataclass(frozen=True)
class PredictResult(Result):
    """The predictions for all the inputs of `predict`.

    Attributes:
        inputs: The name of each input.
        predictions: The prediction for each input.
        device: The device that ran the model.
        drawings: The file of each input with its prediction drawn on it, if those were asked for.
        images: The file of each image or mask that the model gave, if those were asked for.
        assumptions: What was guessed on the way, as sentences.
        warnings: The warnings that were given, such as of files that were skipped or texts that were cut.
    """

    inputs: tuple[str, ...]
    predictions: tuple[Prediction, ...]
    device: str = "CPU"
    drawings: tuple[Path, ...] = ()
    images: tuple[Path, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def has_only_images(self) -> bool:
        """Whether the model's answers are the saved images alone, with no classes."""
        return bool(self.images) and not any(one.labels for one in self.predictions)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, as in the JSON file."""
        rows = [{"input": name, **one.to_dict()} for name, one in zip(self.inputs, self.predictions, strict=True)]
        for key, paths in (("drawing", self.drawings), ("image", self.images)):
            for row, path in zip(rows, paths, strict=False):
                row[key] = str(path)
        return {
            "predictions": rows,
            "device": self.device,
            "assumptions": list(self.assumptions),
            "warnings": list(self.warnings),
        }

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one flat row for each class or object, as in the CSV file. An input with none gets an empty row."""
        if self.has_only_images:
            return [{"input": name, "image": str(path)} for name, path in zip(self.inputs, self.images, strict=True)]
        pairs = zip(self.inputs, self.predictions, strict=True)
        return [{"input": name, **row} for name, prediction in pairs for row in _rows_of(prediction)]


def _rows_of(one: Prediction) -> list[dict[str, Any]]:
    """Return the rows of one prediction: its vector or its text, or a row for each class, object or span."""
    is_vector = one.values is not None and not one.labels
    if one.spans is None and (one.text is not None or is_vector):
        vector = {} if one.values is None else {f"value_{n}": value for n, value in enumerate(one.values.tolist())}
        return [vector or {"text": one.text}]
    edges = _EDGES if one.spans is None else _ENDS
    places = one.boxes if one.spans is None else one.spans
    if not one.labels:
        return [dict.fromkeys(("rank", "label", "index", "score", *(() if places is None else edges)))]
    rows = []
    for at, (label, index, score) in enumerate(zip(one.labels, one.indices, one.scores, strict=True)):
        place = dict(zip(edges, places[at], strict=True)) if places else {}
        rows.append({"rank": at + 1, "label": label, "index": index, "score": score, **place})
    return rows
