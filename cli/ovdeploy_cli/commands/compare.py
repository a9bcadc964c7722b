"""The `compare` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group

import ovdeploy
from ovdeploy.settings.analysis import CompareSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option
from ovdeploy_cli.rendering import (
    Rendered,
    facts,
    figure_rows,
    file_size,
    milliseconds,
    parity_table,
    plain,
    table,
    verdict_rows,
    why_not_met,
)
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.analysis.comparison import CompareResult
    from ovdeploy.compression.gate import GateResult

_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA.with_help("The samples to compare on."), option(CompareSettings, "drop")],
    **shared.FOR_A_VERDICT,
    **shared.FOR_OUTPUTS,
    **shared.READING,
    **shared.EXPORT,
}


@command(_OPTIONS)
def compare(
    first: Annotated[str, typer.Argument(help="The reference: a checkpoint, hub name, ONNX, IR or bundle.")],
    second: Annotated[str, typer.Argument(help="The model to check against it.")],
    **options: Any,
) -> Rendered:
    """Check that two models give the same outputs, or that the second keeps the first's accuracy.

    ovdeploy compare last-week.ov model.int8.ov --data val/ --drop 1%
    ovdeploy compare model.onnx model.ov --data val/
    ovdeploy compare model.pth model.ov --arch net.py:build --layers
    """
    result: Any = ovdeploy.compare(first, second, **options)
    return _render_verdict(result) if "drop" in options else _render(result)


def _render_verdict(result: GateResult) -> Rendered:
    """Show whether the second model keeps the first's accuracy, and how their sizes and speeds compare."""
    timing = f"{milliseconds(result.latency_ms)} ms, from {milliseconds(result.first_latency_ms)} ms"
    changes = result.changes
    rows = [
        *verdict_rows(result, result.second, original=result.first),
        ("changed", f"{changes.changed:,} answer(s)" if changes and changes.changed is not None else None),
        ("size", f"{file_size(result.size_bytes)}, from {file_size(result.first_size_bytes)}"),
        ("speed", f"{result.speedup:.2f}× as fast ({timing}, on {result.device})"),
    ]
    outcome, style = {
        True: ("the budget is met", "bold green"),
        None: (why_not_met(result), "bold yellow"),
        False: ("the budget is missed", "bold red"),
    }[result.met]
    view = facts(f"{result.second} against {result.first}: {outcome}", rows, style)
    return Rendered(result.to_dict(), view, missed=result.met is False, unconfirmed=result.is_unconfirmed)


def _render(result: CompareResult) -> Rendered:
    """Show whether the two models agree, and where their outputs, answers or preprocessing differ."""
    verb = "agree" if result.match else "differ"
    title = f"{result.first} and {result.second} {verb}, on {result.parity.inputs_checked} inputs"
    parts = [plain(title, "bold green" if result.match else "bold red"), parity_table(result.parity)]
    parts += [plain(output) for output in result.parity.outputs if output.problem]
    if result.preprocessing:
        sides = list(zip((result.first, result.second), result.preprocessing, strict=True))
        parts += [plain(""), facts("They prepare their inputs differently", sides)]
    if changes := result.changes:
        rows = [("agreement", f"{result.agreement:.2%}"), ("changed", changes.changed), *figure_rows(changes)]
        rows += [(one.name, f"{one.before} → {one.after}") for one in changes.samples[:3] if one.before]
        parts += [plain(""), facts(f"Their answers, on {changes.compared:,} samples", rows)]
    if result.layers:
        layers = [(layer.module, f"{layer.error:.1e}", "" if layer.match else "differs") for layer in result.layers]
        parts += [plain(""), table(("module", "relative error", ""), layers)]
        if not result.parity.passed:
            place = f"in {result.first_divergence}" if result.first_divergence else "after the last shared module"
            parts.append(plain(f"They first diverge {place}.", "bold"))
    return Rendered(result.to_dict(), Group(*parts), missed=not result.match)
