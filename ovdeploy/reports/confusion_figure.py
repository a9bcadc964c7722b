"""Draws a confusion matrix."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ovdeploy.evaluation.confusion import Confusion
from ovdeploy.reports.figures import literal, write_in_cell

_COUNTS_UP_TO = 25
_LABELS_UP_TO = 100


def confusion_figure(confusion: Confusion, title: str) -> Figure:
    """Return a figure of the confusion matrix, with each cell coloured by its share of the true class."""
    size = len(confusion.labels)
    counts = np.array(confusion.counts).reshape(size, size)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    cell = max(0.45, 0.08 * len(str(counts.max(initial=0)))) if size <= _COUNTS_UP_TO else 0.14
    side = 3.5 + cell * min(size, _LABELS_UP_TO)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    # The square root keeps rare mistakes visible beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    if size <= _COUNTS_UP_TO:
        for row, column in zip(*np.nonzero(counts), strict=True):
            write_in_cell(axes, row, column, str(counts[row, column]), is_dark=shares[row, column] > 0.4)
    places = range(0, size, max(math.ceil(size / _LABELS_UP_TO), 1))
    labels = [literal(confusion.labels[place], 24) for place in places]
    axes.set_xticks(places, labels, rotation=90, fontsize=8)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xlabel="predicted", ylabel="true")
    figure.suptitle(literal(title, 60), fontsize=11)
    figure.colorbar(image, label=f"share of the true class's {confusion.unit}", shrink=0.7)
    return figure
