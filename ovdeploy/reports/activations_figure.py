"""Draws a histogram of each layer's input and output."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ovdeploy.reports.figures import BLUE, RED, literal

if TYPE_CHECKING:
    from ovdeploy.analysis.activations import Activations
    from ovdeploy.analysis.tally import Statistics

_PANEL_INCHES = (3.6, 1.15)
_HEADING_INCHES = 0.65


def activations_figure(activations: Activations, model: str) -> Figure:
    """Return a figure with a panel for each layer, which has the histograms of its input and its output."""
    count = len(activations.layers)
    columns = min(math.ceil(math.sqrt(count / 3)), 5)
    rows = math.ceil(count / columns)
    width, height = max(_PANEL_INCHES[0] * columns, 7), _PANEL_INCHES[1] * rows + _HEADING_INCHES
    # Placed by hand: a layout engine takes minutes over hundreds of panels.
    figure = Figure((width, height))
    across = 1 / columns
    down = _PANEL_INCHES[1] / height
    for index, layer in enumerate(activations.layers):
        row, column = divmod(index, columns)
        left = column * across
        bottom = (rows - 1 - row) * down
        figure.text(left + 0.04 * across, bottom + 0.85 * down, literal(layer.name), fontsize=8, weight="bold")
        for offset, side, statistics in ((0.04, "input", layer.input), (0.52, "output", layer.output)):
            place = (left + offset * across, bottom + 0.24 * down, 0.42 * across, 0.56 * down)
            _histogram(figure.add_axes(place), side, statistics)
    heading = (
        f"{literal(model)}: activations on {activations.samples:,} samples\n"
        "counts on a log scale; red where some channels are outliers"
    )
    figure.text(0.5, 1 - 0.1 / height, heading, ha="center", va="top", fontsize=11)
    return figure


def _histogram(axes: Axes, side: str, statistics: Statistics) -> None:
    histogram = statistics.histogram
    outliers = statistics.outlier_channels
    if histogram.counts:
        heights = np.log10(np.array(histogram.counts) + 1.0)
        axes.stairs(heights, histogram.edges, fill=True, color=RED if outliers else BLUE)
        axes.set_ylim(0, 1.3 * heights.max())
    remark = f", channel {outliers[0].channel} is {outliers[0].ratio:.0f}×" if outliers else ""
    axes.text(0.02, 0.98, side + remark, transform=axes.transAxes, va="top", fontsize=7)
    axes.set_yticks([])
    axes.locator_params(axis="x", nbins=3)
    axes.tick_params(labelsize=7, length=2, pad=1)
    axes.spines[["top", "right", "left"]].set_visible(False)
