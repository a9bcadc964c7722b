"""How a search and its winner are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group

from ovdeploy_cli.rendering import Report, file_size, milliseconds, plain, table
from ovdeploy_cli.views.quantize import quantized

if TYPE_CHECKING:
    from ovdeploy.compression.study.records import OptimizeResult, StudyTrial

_HEADERS = ("", "candidate", "outcome", "search drop", "ms", "speed-up", "size", "seconds")


def optimized(result: OptimizeResult) -> Report:
    chosen = result.tuning and result.tuning.chosen
    more: list[tuple[str, object]] = [
        ("throughput", f"{result.throughput:,.1f} samples a second" if result.mode == "throughput" else None),
        ("tuned", chosen and f"{chosen.streams} stream(s), {chosen.threads} thread(s), for this machine's Predictor"),
        ("study", result.study),
        ("recipe", result.recipe_file),
    ]
    verdict = quantized(result, "Optimized", more)
    rows = [_row(candidate, result) for candidate in result.candidates]
    return Report(verdict.data, Group(table(_HEADERS, rows, text_columns=3), plain(""), verdict.view))


def _row(candidate: StudyTrial, result: OptimizeResult) -> tuple[object, ...]:
    from ovdeploy.evaluation.budget import format_drop

    figures: tuple[object, ...] = ("",) * 4
    outcome = candidate.state
    if candidate.state == "complete":
        outcome = "inside" if candidate.accepted else "borderline" if candidate.borderline else "too lossy"
        outcome = "winner" if candidate.number == result.winner else outcome
        speed = (milliseconds(candidate.latency_ms), f"{candidate.speedup:.2f}×")
        figures = (format_drop(candidate.drop, result.is_share), *speed, file_size(candidate.size_bytes))
    return candidate.number, candidate.title, outcome, *figures, f"{candidate.seconds:.0f}"
