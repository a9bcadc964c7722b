"""The `optimize` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from rich.console import Group

import ovdeploy
from ovdeploy.settings.search import SearchSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, options_of
from ovdeploy_cli.rendering import Rendered, file_size, milliseconds, plain, render_verdict, table
from ovdeploy_cli.running import command, run_with_report

if TYPE_CHECKING:
    from ovdeploy.search.study.records import OptimizeResult, StudyTrial

_HEADERS = ("", "candidate", "outcome", "validation drop", "expected", "ms", "speed-up", "size", "seconds")
_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.TRAIN_DATA, shared.DROP, shared.TIMEOUT, shared.OUTPUT],
    **shared.BUDGET,
    "Search": [
        *options_of(
            SearchSettings, "objective", "mode", "allow_resize", "specialize", "cascade", "max_trials", "sampler"
        ),
        *options_of(SearchSettings, "search", "study", "resume", "parallel", "launcher", "baseline"),
    ],
    "Quantization": shared.QUANTIZATION,
    **shared.COMPRESSION,
}


@command(_OPTIONS)
def optimize(model: shared.Model = None, **options: Any) -> Rendered:
    """Search precision, reductions, pruning and training for the fastest model within the budget.

    ovdeploy optimize model.ov --data val/ --drop 1%
    ovdeploy optimize model.ov --data val/ --drop 2% --allow-resize
    ovdeploy optimize model.pth --data val/ --train-data train/ --timeout 1800
    """
    return run_with_report(ovdeploy.optimize, model, options, _render)


def _render(result: OptimizeResult) -> Rendered:
    """Show the winner's verdict, and then a table of every candidate."""
    chosen = result.tuning and result.tuning.chosen
    lengths = ", ".join(map(str, result.lengths)) or None
    more: list[tuple[str, object]] = [
        ("input", result.input_size and "{}×{}, smaller than the float model's".format(*result.input_size)),
        *_pruning_rows(result),
        ("lengths", lengths and f"also compiled for single texts of up to {lengths} tokens"),
        ("throughput", f"{result.throughput:,.1f} samples per second" if result.mode == "throughput" else None),
        ("tuned", chosen and f"{chosen.streams} stream(s), {chosen.threads} thread(s), for this machine's Predictor"),
        ("study", result.study),
        ("recipe", result.recipe_file),
    ]
    verdict = render_verdict(result, "Optimized", more)
    rows = [_row(candidate, result) for candidate in result.candidates]
    return dataclasses.replace(verdict, view=Group(verdict.view, plain(""), table(_HEADERS, rows, text_columns=3)))


def _pruning_rows(result: OptimizeResult) -> list[tuple[str, object]]:
    """Return the rows that say what was pruned, what the rest was fitted to, and what a larger budget would buy."""
    from ovdeploy.evaluation.formatting import format_drop

    rows: list[tuple[str, object]] = []
    if removed := result.removed:
        counts = {"heads": removed.heads, "neurons": removed.neurons, "residual branches": removed.branches}
        gone = [f"{whole - left:,} of {whole:,} {name}" for name, (left, whole) in counts.items() if left < whole]
        sources = [f"{count:,} inputs of --{name.replace('_', '-')}" for name, count in removed.fitted_to.items()]
        rows.append(("removed", ", ".join(gone)))
        if sources:
            rows.append(("fitted to", f"{' and '.join(sources)}; expect a larger drop on data of another kind"))
    if outlook := result.outlook:
        budget = format_drop(outlook.drop, result.is_share)
        rows.append(("outlook", f"a budget of {budget} would give about {outlook.speedup:.1f}×"))
    return rows


def _row(candidate: StudyTrial, result: OptimizeResult) -> tuple[object, ...]:
    """Return the cells of one candidate's row in the table."""
    from ovdeploy.evaluation.formatting import format_drop

    figures: tuple[object, ...] = ("", "", "", "", "")
    if candidate.state == "complete":
        speed = (milliseconds(candidate.latency_ms), f"{candidate.speedup:.2f}×")
        expected = "" if math.isnan(candidate.expected_drop) else format_drop(candidate.expected_drop, result.is_share)
        figures = (format_drop(candidate.drop, result.is_share), expected, *speed, file_size(candidate.size_bytes))
    return candidate.number, candidate.title, _outcome(candidate, result), *figures, f"{candidate.seconds:.0f}"


def _outcome(candidate: StudyTrial, result: OptimizeResult) -> str:
    """Say in a word or two how a candidate fared, such as "in budget"."""
    if candidate.state != "complete":
        return candidate.state
    if candidate.number == result.winner:
        return "winner"
    if candidate.accepted:
        return "in budget"
    # Its drops may lie under the budget: by too little, or with a fault, or on the search samples alone.
    return "borderline" if candidate.borderline else "ruled out"
