"""How `inspect` shows the table by module, and the activations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import RenderableType

from ovdeploy.errors import first_few
from ovdeploy_cli.rendering import plain, table

if TYPE_CHECKING:
    from ovdeploy.analysis.activations import Activations
    from ovdeploy.analysis.findings import Findings
    from ovdeploy.analysis.modules import ModuleRow, Totals
    from ovdeploy.analysis.tally import Statistics
    from ovdeploy.signature import Shape

_MODULES_SHOWN = 40
_COLUMNS = ("module", "kind", "output", "weights", "parameters", "mult-adds", "zeros", "precision")


def total_rows(totals: Totals) -> list[tuple[str, object]]:
    counts = ", ".join(f"{count.quantized} of {count.layers} {kind}" for kind, count in totals.kinds.items())
    zeros = "" if totals.sparsity is None else f"; {totals.sparsity:.1%} of the weights are zero"
    return [
        ("parameters", f"{totals.parameters:,}{zeros}"),
        ("multiply-adds", None if totals.multiply_adds is None else f"{totals.multiply_adds:,} a sample"),
        ("quantized", counts or None),
    ]


def inner_tables(found: Findings, *, everything: bool) -> list[RenderableType]:
    rows = [_cells(row) for row in found.modules[: None if everything else _MODULES_SHOWN]]
    parts: list[RenderableType] = []
    if rows:
        known = [index for index in range(len(_COLUMNS)) if any(row[index] for row in rows)]
        cells = [[row[index] for index in known] for row in rows]
        parts += [plain(""), table([_COLUMNS[index] for index in known], cells, text_columns=2)]
    if len(rows) < len(found.modules):
        parts.append(plain(f"And {len(found.modules) - len(rows)} more; --layers shows them all.", "dim"))
    return parts + (_activations(found.activations) if found.activations else [])


def _cells(row: ModuleRow) -> tuple[str, ...]:
    precision = (row.precision or row.weights or "").upper()
    differs = row.precision and row.weights and row.weights != row.precision
    return (
        row.name,
        row.kind,
        _shape(row.output_shape),
        _shape(row.weight_shape),
        f"{row.parameters:,}",
        f"{row.multiply_adds:,}" if row.multiply_adds else "",
        "" if row.sparsity is None else f"{row.sparsity:.1%}",
        f"{precision}, stored {str(row.weights).upper()}" if differs else precision,
    )


def _shape(shape: Shape | None) -> str:
    return "×".join("?" if size is None else str(size) for size in shape or ())


def _activations(activations: Activations) -> list[RenderableType]:
    rows = [
        row
        for layer in activations.layers
        for row in ((layer.name, "in", *_figures(layer.input)), ("", "out", *_figures(layer.output)))
    ]
    headers = ("layer", "", "min", "max", "mean", "std", "zeros", "outlier channels")
    heading = plain(f"Activations on {activations.samples:,} samples", "bold")
    return [plain(""), heading, table(headers, rows, text_columns=2)]


def _figures(statistics: Statistics) -> list[str]:
    outliers = first_few((f"{found.channel} ({found.ratio:.0f}×)" for found in statistics.outlier_channels), 2)
    broken = f"{statistics.not_finite:,} not finite" if statistics.not_finite else ""
    values = (statistics.min, statistics.max, statistics.mean, statistics.std)
    shown = (f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}" for value in values)
    return [*shown, f"{statistics.sparsity:.1%}", "; ".join(filter(None, (outliers, broken)))]
