"""The `evaluate` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType

import ovdeploy
from ovdeploy.settings.analysis import EvaluateSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option
from ovdeploy_cli.rendering import Rendered, plain, table
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.api.evaluate import EvaluateResult
    from ovdeploy.evaluation.confusion import Confusion

_CLASSES_SHOWN = 12
_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.METRIC, shared.SAMPLES, shared.DEVICE],
    "Detailed results": [
        option(EvaluateSettings, "confusion"),
        shared.CSV.with_help("Write the confusion matrix as CSV."),
        shared.PLOT.with_help("Plot the confusion matrix as PNG."),
    ],
    "Runtime": [shared.THREADS, shared.INFERENCE_PRECISION, *shared.BACKEND],
    **shared.READING,
    **shared.EXPORT,
}


@command(_OPTIONS)
def evaluate(model: shared.Model = None, **options: Any) -> Rendered:
    """Score a model on labelled data.

    ovdeploy evaluate model.int8.ov --data val/
    ovdeploy evaluate model.ov --data val/ --metric top5 --samples 1000
    ovdeploy evaluate model.ov --data val/ --confusion --plot confusion.png
    """
    return _render(ovdeploy.evaluate(model, **options))


def _render(result: EvaluateResult) -> Rendered:
    """Show the score, and the tables of early exits and of confused classes where there are any."""
    from ovdeploy.evaluation.formatting import format_metric, format_value

    def shown(value: float | None) -> str:
        return "-" if value is None else format_value(value, result.is_share)

    heading = f"{result.model}: {format_metric(result.metric)} {shown(result.value)} on {result.samples:,} samples"
    parts: list[RenderableType] = [plain(heading)]
    if result.stages:
        shares = [(name, f"{share:.1%}") for name, share in result.stages.items()]
        parts += [plain(""), table(("stage", "answered"), shares)]
    if result.exits:
        rows = [
            (
                score.output,
                "-" if score.threshold is None else f"{score.threshold:g}",
                f"{score.samples:,}",
                f"{score.share:.1%}",
                shown(score.value),
                shown(score.value_on_all),
            )
            for score in result.exits
        ]
        headers = ("exit", "threshold", "samples", "share", f"{result.metric} at this exit", "on all samples")
        parts += [plain(""), table(headers, rows)]
    if result.confusion:
        parts += [plain(""), *_confusion(result.confusion)]
    return Rendered(result.to_dict(), Group(*parts))


def _confusion(confusion: Confusion) -> list[RenderableType]:
    """Show the whole confusion matrix of a few classes, or the most frequent mistakes among many."""
    labels = confusion.labels
    counts = confusion.counts
    if len(labels) <= _CLASSES_SHOWN:
        # Columns go by number, so that long names do not push the matrix off the screen.
        rows = [(f"{index} {labels[index]}", *row) for index, row in enumerate(counts)]
        return [table(("true \\ predicted", *map(str, range(len(labels)))), rows)]
    mistakes = ((i, j) for i, row in enumerate(counts) for j, count in enumerate(row) if count and i != j)
    frequent = heapq.nlargest(_CLASSES_SHOWN, mistakes, key=lambda pair: counts[pair[0]][pair[1]])
    listed = [(labels[i], labels[j], f"{counts[i][j]:,}") for i, j in frequent]
    return [
        table(("true", "predicted", confusion.unit), listed, text_columns=2),
        plain(f"The most frequent errors among {len(labels):,} classes; --csv, --plot and --json give all.", "dim"),
    ]
