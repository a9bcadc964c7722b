"""Draws the sensitivity of a model's layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ovdeploy.evaluation.formatting import format_value
from ovdeploy.reports.figures import BLUE, RED, literal, write_in_cell

if TYPE_CHECKING:
    from ovdeploy.analysis.sensitivity import LayerSensitivity, SensitivityResult

_ROW_INCHES = 0.21
_TITLES = {"bits": "fixed-point weights", "int8": "INT8"}


def sensitivity_figure(result: SensitivityResult) -> Figure:
    """Return a figure with one row for each layer, which shows what compressing that layer alone loses."""
    layers = sorted(result.layers, key=lambda layer: layer.position)
    names = [literal(layer.name) for layer in layers]
    drops = np.array([layer.drops for layer in layers]) * (100 if result.is_share else 1)
    width = max(0.07 * max(map(len, names)) + 2.5 + 0.7 * len(result.levels), 8.5)
    figure = Figure((width, 2 + _ROW_INCHES * len(layers)), layout="constrained")
    metric = literal(result.metric)
    lost = f"{metric} lost, in points" if result.is_share else f"{metric} lost"
    axes = _bars(figure, layers, drops[:, 1], lost) if result.by == "int8" else _grid(figure, result, drops, lost)
    axes.set_yticks(range(len(layers)), names, fontsize=8)
    axes.set_ylim(len(layers) - 0.5, -0.5)
    baseline = format_value(result.baseline, result.is_share)
    figure.suptitle(
        f"{literal(result.model)}: {_TITLES.get(result.by, f'{result.by} sparsity')}, one layer at a time\n"
        f"untouched: {metric} {baseline} on {result.samples:,} samples",
        fontsize=11,
    )
    return figure


def _grid(figure: Figure, result: SensitivityResult, drops: np.ndarray, lost: str) -> Axes:
    """Draw the drops as a heat map of layers by levels, and return its axes."""
    axes = figure.subplots()
    # The square root keeps small losses visible beside a layer that loses everything.
    norm = PowerNorm(0.5, 0, max(drops[np.isfinite(drops)].max(), 1 if result.is_share else 1e-12), clip=True)
    image = axes.imshow(drops, cmap="OrRd", norm=norm, aspect="auto", interpolation="nearest")
    for (row, column), drop in np.ndenumerate(drops):
        text = f"{round(drop, 1) + 0:.1f}" if result.is_share else f"{drop:.2g}"
        write_in_cell(axes, row, column, text, is_dark=bool(np.isfinite(drop) and norm(drop) > 0.65))
    axes.set_xticks(range(len(result.levels)), result.level_names)
    axes.tick_params(top=True, labeltop=True)
    figure.colorbar(image, label=lost, shrink=min(1, 20 / len(drops)), anchor=(0, 1))
    return axes


def _bars(figure: Figure, layers: Sequence[LayerSensitivity], drops: np.ndarray, lost: str) -> Axes:
    """Draw each layer's drop and output error as two bar charts, and return the axes of the first."""
    errors = 100 * np.array([layer.output_errors[1] for layer in layers])
    sides: list[Axes] = list(figure.subplots(1, 2, sharey=True))
    titles = (lost, "output error, % of variance")
    for axes, values, title, colour in zip(sides, (drops, errors), titles, (RED, BLUE), strict=True):
        axes.barh(range(len(layers)), np.where(np.isfinite(values), values, np.nan), color=colour)
        axes.axvline(0, color="black", linewidth=0.6)
        axes.set_title(title, fontsize=10)
        axes.tick_params(top=True, labeltop=True, labelsize=8)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return sides[0]
