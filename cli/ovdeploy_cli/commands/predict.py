"""The `predict` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.text import Text

import ovdeploy
from ovdeploy.settings.data import ReadingSettings
from ovdeploy.settings.deployment import PredictSettings
from ovdeploy.settings.export import DetectorSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of
from ovdeploy_cli.rendering import Rendered, plain
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.reports.predictions import PredictResult
    from ovdeploy.tasks.prediction import Prediction

_OPTIONS: Groups = {
    shared.COMMON: [
        *options_of(PredictSettings, "top_k", "threshold", "candidates"),
        shared.OUTPUT.with_help(
            "A .json, .csv, .npy, .srt or .vtt file, or a folder for masks or output images.", metavar="PATH"
        ),
        option(PredictSettings, "draw"),
    ],
    "Detectors": [option(DetectorSettings, "nms_threshold")],
    "Runtime": [shared.DEVICE, option(PredictSettings, "fallback"), shared.INFERENCE_PRECISION],
    "Reading data": [
        *options_of(ReadingSettings, "skip_bad", "input_column"),
        *options_of(PredictSettings, "prompt", "modality"),
    ],
    **shared.EXPORT,
}


@command(_OPTIONS)
def predict(
    model: Annotated[str, typer.Argument(help="A bundle, or any model that export accepts.")],
    inputs: Annotated[
        list[str], typer.Argument(help="Images, audio, folders of them, texts, or tables of texts or numbers.")
    ],
    **options: Any,
) -> Rendered:
    """Predict labels, boxes, masks, images, embeddings or text.

    ovdeploy predict model.int8.ov cat.jpg photos/ --top-k 3
    ovdeploy predict detector.ov photos/ --draw drawn/ -o boxes.csv
    ovdeploy predict encoder.ov "a great film" texts.txt -o vectors.npy
    """
    result = ovdeploy.predict(model, inputs, keep_masks=False, **options)
    return render_predictions(result, options.get("output"), options.get("draw"))


def render_predictions(result: PredictResult, file: str | None = None, drawn_in: str | None = None) -> Rendered:
    """Show the predictions, or the `file` that they were written to, and where any images were saved."""
    is_file = file is not None and not os.path.isdir(file)  # noqa: PTH112
    lines = (
        [plain(f"Wrote the predictions for {len(result.inputs):,} input(s) to {file}")] if is_file else _lines(result)
    )
    if result.images:
        folder = os.path.commonpath([path.parent for path in result.images]) or "."
        lines.append(plain(f"Wrote {len(result.images):,} image(s) to {folder}"))
    if result.drawings and result.drawings != result.images:
        lines.append(plain(f"Drew {len(result.drawings):,} image(s) in {drawn_in}"))
    return Rendered(result.to_dict(), Group(*lines))


def _lines(result: PredictResult) -> list[Text]:
    """Return one line for each input, with its labels, boxes, spans, text or the path of its output image."""
    if result.has_only_images:
        written = zip(result.inputs, result.images, strict=True)
        return [plain(f"{name}: ", "bold") + plain(path, "not bold") for name, path in written]
    rows = []
    for name, prediction in zip(result.inputs, result.predictions, strict=True):
        if prediction.spans is None and (told := _text_or_vector(prediction)):
            rows.append(plain(f"{name}: ", "bold") + plain(told, "not bold"))
            continue
        form = ".1%" if prediction.values is None else ".6g"
        between = " " if prediction.values is None else " = "
        entries = [
            f"{label}{between}{score:{form}}" for label, score in zip(prediction.labels, prediction.scores, strict=True)
        ]
        if prediction.spans is not None:
            # An answer is its own label.
            quoted = (f"{name[start:end]!r} " if prediction.text is None else "" for start, end in prediction.spans)
            each = zip(quoted, entries, prediction.spans, strict=True)
            entries = [f"{words}{entry} at {start}:{end}" for words, entry, (start, end) in each]
        if prediction.boxes is not None:
            places = (",".join(f"{edge:.0f}" for edge in box) for box in prediction.boxes)
            entries = [f"{entry} at {place}" for entry, place in zip(entries, places, strict=True)]
        rows.append(plain(f"{name}: ", "bold") + plain("; ".join(entries) or "nothing found", "not bold"))
    return rows


def _text_or_vector(prediction: Prediction) -> str | None:
    """Return a prediction's text or the start of its vector, or None if it has neither."""
    if prediction.values is None or prediction.labels:
        return prediction.text
    return f"{len(prediction.values)} numbers: {', '.join(f'{value:.4f}' for value in prediction.values[:4])}, ..."
