"""How a score is shown."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType

from ovdeploy_cli.rendering import Report, plain, table

if TYPE_CHECKING:
    from ovdeploy.api.evaluate import EvaluateResult
    from ovdeploy.evaluation.confusion import Confusion

_CLASSES_SHOWN = 12


def evaluated(result: EvaluateResult) -> Report:
    from ovdeploy.evaluation.budget import format_metric, format_value

    def shown(value: float | None) -> str:
        return "-" if value is None else format_value(value, result.is_share)

    heading = f"{result.model}: {format_metric(result.metric)} {shown(result.value)} on {result.samples:,} samples"
    parts: list[RenderableType] = [plain(heading)]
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
        headers = ("exit", "threshold", "samples", "share", f"{result.metric} on those", "on all")
        parts += [plain(""), table(headers, rows)]
    if result.confusion:
        parts += [plain(""), *_confusion(result.confusion)]
    return Report(result.to_dict(), Group(*parts))


def _confusion(confusion: Confusion) -> list[RenderableType]:
    labels, counts = confusion.labels, confusion.counts
    if len(labels) <= _CLASSES_SHOWN:
        # Columns go by number, so that long names do not push the matrix off the screen.
        rows = [(f"{index} {labels[index]}", *row) for index, row in enumerate(counts)]
        return [table(("true \\ predicted", *map(str, range(len(labels)))), rows)]
    mistakes = ((i, j) for i, row in enumerate(counts) for j, count in enumerate(row) if count and i != j)
    commonest = heapq.nlargest(_CLASSES_SHOWN, mistakes, key=lambda pair: counts[pair[0]][pair[1]])
    listed = [(labels[i], labels[j], f"{counts[i][j]:,}") for i, j in commonest]
    return [
        table(("true", "taken for", confusion.unit), listed, text_columns=2),
        plain(f"The commonest mistakes among {len(labels):,} classes; --csv, --plot and --json have them all.", "dim"),
    ]
