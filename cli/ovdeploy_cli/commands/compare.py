"""The `compare` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group

import ovdeploy
from ovdeploy.settings.analysis import CompareSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, options_of
from ovdeploy_cli.rendering import Rendered, facts, figure_rows, parity_table, plain, table
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.analysis.comparison import CompareResult

_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA.with_help("Also compare on these samples."), *options_of(CompareSettings)],
    "Runtime": [shared.THREADS, *shared.BACKEND],
    **shared.READING,
    **shared.EXPORT,
}


@command(_OPTIONS)
def compare(
    first: Annotated[str, typer.Argument(help="The reference: a checkpoint, ONNX, IR or bundle.")],
    second: Annotated[str, typer.Argument(help="The model to check against it.")],
    **options: Any,
) -> Rendered:
    """Check that two versions of a model give the same outputs.

    ovdeploy compare model.onnx model.ov --data val/
    ovdeploy compare model.pth model.ov --arch net.py:build --layers
    """
    return _render(ovdeploy.compare(first, second, **options))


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
