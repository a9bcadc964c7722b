"""How a comparison of two forms is shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group

from ovdeploy_cli.rendering import Report, plain, table
from ovdeploy_cli.views.export import parity_table

if TYPE_CHECKING:
    from ovdeploy.api.compare import CompareResult


def compared(result: CompareResult) -> Report:
    verb = "agree" if result.match else "differ"
    title = f"{result.first} and {result.second} {verb}, on {result.parity.inputs_checked} inputs"
    parts = [plain(title, "bold green" if result.match else "bold red"), parity_table(result.parity)]
    parts += [plain(output) for output in result.parity.outputs if output.problem]
    if result.layers:
        rows = [(layer.module, f"{layer.error:.1e}", "" if layer.match else "differs") for layer in result.layers]
        parts += [plain(""), table(("module", "relative error", ""), rows)]
        if not result.match:
            place = f"in {result.first_divergence}" if result.first_divergence else "after the last shared module"
            parts.append(plain(f"They first diverge {place}.", "bold"))
    return Report(result.to_dict(), Group(*parts), missed=not result.match)
