from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Group

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, key_values, literal, switch
from ovdeploy_cli.rendering import (
    Rendered,
    file_size,
    milliseconds,
    plain,
    render_verdict,
    table,
)
from ovdeploy_cli.running import command, run_with_report

if TYPE_CHECKING:
    from ovdeploy.search.study.records import OptimizeResult, StudyTrial

_HEADERS = ("", "candidate", "outcome", "validation drop", "ms", "speed-up", "size", "seconds")


def _search_range(text: str) -> Any:
    """A range is text from the command line, or JSON from a settings file."""
    return literal(text) if text.startswith(("{", "[", '"')) else text


_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.TRAIN_DATA, shared.DROP, shared.TIMEOUT, shared.OUTPUT],
    **shared.BUDGET,
    "Search": [
        Option("--objective", "NAME", "What to optimize within the budget: speed, size or accuracy."),
        shared.MODE,
        switch("--allow-resize", "Also try smaller inputs. The bundle's preprocessing follows."),
        shared.MAX_TRIALS.with_help("The number of trials to run after the fixed candidates."),
        Option("--sampler", "NAME", "The Optuna sampler: tpe, random, gp or qmc."),
        Option(
            "--search",
            "NAME=RANGE",
            "A search range, such as macs=0.2..0.5, lr=1e-4..1e-2:log or epochs=4,8; repeatable.",
            list[str],
            parse=partial(key_values, "macs=0.2..0.5", _search_range),
        ),
        Option("--study", "DIR", "Where to keep the study. Default: beside the output."),
        shared.RESUME.with_help("Continue the study without repeating finished trials."),
        Option("--parallel", "N", "Run this many trials at a time.", int),
        shared.LAUNCHER,
        shared.BASELINE.with_help("onnxruntime: also show ONNX Runtime's own INT8 result.", metavar="NAME"),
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
    chosen = result.tuning and result.tuning.chosen
    more: list[tuple[str, object]] = [
        ("input", result.input_size and "{}×{}, smaller than the float model's".format(*result.input_size)),
        ("throughput", f"{result.throughput:,.1f} samples per second" if result.mode == "throughput" else None),
        ("tuned", chosen and f"{chosen.streams} stream(s), {chosen.threads} thread(s), for this machine's Predictor"),
        ("study", result.study),
        ("recipe", result.recipe_file),
    ]
    verdict = render_verdict(result, "Optimized", more)
    rows = [_row(candidate, result) for candidate in result.candidates]
    return dataclasses.replace(verdict, view=Group(verdict.view, plain(""), table(_HEADERS, rows, text_columns=3)))


def _row(candidate: StudyTrial, result: OptimizeResult) -> tuple[object, ...]:
    from ovdeploy.evaluation.formatting import format_drop

    figures: tuple[object, ...] = ("",) * 4
    outcome = candidate.state
    if candidate.state == "complete":
        outcome = "in budget" if candidate.accepted else "borderline" if candidate.borderline else "over budget"
        outcome = "winner" if candidate.number == result.winner else outcome
        speed = (milliseconds(candidate.latency_ms), f"{candidate.speedup:.2f}×")
        figures = (format_drop(candidate.drop, result.is_share), *speed, file_size(candidate.size_bytes))
    return candidate.number, candidate.title, outcome, *figures, f"{candidate.seconds:.0f}"
