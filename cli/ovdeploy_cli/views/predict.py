"""How predictions are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from ovdeploy_cli.rendering import Report, plain

if TYPE_CHECKING:
    from ovdeploy.api.predict import PredictResult


def predicted(result: PredictResult, drawn_in: str | None = None) -> Report:
    rows = []
    for name, prediction in zip(result.inputs, result.predictions, strict=True):
        entries = [f"{label} {score:.1%}" for label, score in zip(prediction.labels, prediction.scores, strict=True)]
        if prediction.boxes is not None:
            places = (",".join(f"{edge:.0f}" for edge in box) for box in prediction.boxes)
            entries = [f"{entry} at {place}" for entry, place in zip(entries, places, strict=True)]
        rows.append(plain(f"{name}: ", "bold") + plain("; ".join(entries) or "nothing found", "not bold"))
    return Report(result.to_dict(), Group(*rows, *_drawings(result, drawn_in)))


def saved(result: PredictResult, file: str, drawn_in: str | None) -> Report:
    summary = plain(f"Wrote the predictions for {len(result.inputs):,} input(s) to {file}")
    return Report(result.to_dict(), Group(summary, *_drawings(result, drawn_in)))


def _drawings(result: PredictResult, folder: str | None) -> list[Text]:
    return [plain(f"Drew {len(result.drawings):,} image(s) in {folder}")] if result.drawings else []
