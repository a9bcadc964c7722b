from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.text import Text

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, switch
from ovdeploy_cli.rendering import (
    Rendered,
    plain,
)
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.api.predict import PredictResult

_OPTIONS: Groups = {
    shared.COMMON: [
        Option("--top-k", "N", "The number of classes to show.", int, 5),
        Option("--threshold", "SCORE", "The minimum score of a detected box.", float, 0.5),
        shared.RESULT_FILE,
        Option("--draw", "DIR", "Save the images here, with boxes, masks or labels drawn on them."),
    ],
    "Runtime": [
        shared.DEVICE,
        switch("--fallback", "Use the CPU if the device is missing or fails."),
        shared.INFERENCE_PRECISION,
    ],
    "Reading data": [shared.SKIP_BAD],
    **shared.EXPORT,
}


@command(_OPTIONS)
def predict(
    model: Annotated[str, typer.Argument(help="A bundle, or any model that export accepts.")],
    inputs: Annotated[list[str], typer.Argument(help="Images, folders of images, or texts.")],
    **options: Any,
) -> Rendered:
    """Predict labels, boxes or masks for images or texts.

    ovdeploy predict model.int8.ov cat.jpg photos/ --top-k 3
    ovdeploy predict detector.ov photos/ --draw drawn/ -o boxes.csv
    ovdeploy predict sentiment.ov "a great film"
    """
    result = ovdeploy.predict(model, inputs, keep_masks=False, **options)
    return render_predictions(result, options.get("output"), options.get("draw"))


def render_predictions(result: PredictResult, file: str | None = None, drawn_in: str | None = None) -> Rendered:
    lines = [plain(f"Wrote the predictions for {len(result.inputs):,} input(s) to {file}")] if file else _lines(result)
    if result.drawings:
        lines.append(plain(f"Drew {len(result.drawings):,} image(s) in {drawn_in}"))
    return Rendered(result.to_dict(), Group(*lines))


def _lines(result: PredictResult) -> list[Text]:
    rows = []
    for name, prediction in zip(result.inputs, result.predictions, strict=True):
        form = ".1%" if prediction.values is None else ".6g"
        between = " " if prediction.values is None else " = "
        entries = [
            f"{label}{between}{score:{form}}" for label, score in zip(prediction.labels, prediction.scores, strict=True)
        ]
        if prediction.boxes is not None:
            places = (",".join(f"{edge:.0f}" for edge in box) for box in prediction.boxes)
            entries = [f"{entry} at {place}" for entry, place in zip(entries, places, strict=True)]
        rows.append(plain(f"{name}: ", "bold") + plain("; ".join(entries) or "nothing found", "not bold"))
    return rows
