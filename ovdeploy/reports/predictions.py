"""The result of `predict`, as JSON and as rows of a table."""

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
    inputs: tuple[str, ...]
    predictions: tuple[Prediction, ...]
    device: str = "CPU"
    # One for each input, where they were asked for.
    drawings: tuple[Path, ...] = ()
    # The same for the model's own images, or its masks.
    images: tuple[Path, ...] = ()
    assumptions: tuple[str, ...] = ()
    # Such as of files that were skipped, or texts that were cut.
    warnings: tuple[str, ...] = ()

    @property
    def has_only_images(self) -> bool:
        return bool(self.images) and not any(one.labels for one in self.predictions)

    def to_dict(self) -> dict[str, Any]:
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
        """One flat row for each class or object, as in the CSV file; an empty one where nothing was found."""
        if self.has_only_images:
            return [{"input": name, "image": str(path)} for name, path in zip(self.inputs, self.images, strict=True)]
        rows: list[dict[str, Any]] = []
        for name, one in zip(self.inputs, self.predictions, strict=True):
            if one.spans is None and (one.text is not None or (one.values is not None and not one.labels)):
                vector = {} if one.values is None else {f"value_{n}": v for n, v in enumerate(one.values.tolist())}
                rows.append({"input": name, **(vector or {"text": one.text})})
                continue
            edges, places = (_EDGES, one.boxes) if one.spans is None else (_ENDS, one.spans)
            blank = dict.fromkeys(("rank", "label", "index", "score", *(() if places is None else edges)))
            for at, (label, index, score) in enumerate(zip(one.labels, one.indices, one.scores, strict=True)):
                box = dict(zip(edges, places[at], strict=True)) if places else {}
                rows.append({"input": name, "rank": at + 1, "label": label, "index": index, "score": score, **box})
            rows += [] if one.labels else [{"input": name, **blank}]
        return rows
