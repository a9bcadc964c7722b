"""Draws the scoreboard as the README's chart."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from board.summary import Figures


def draw(rows: Mapping[str, Figures], file: Path) -> None:
    """Save a bar for each timed row's speed against Intel's INT8, the fastest on top."""
    timed = sorted((one["speedups"]["single"], one["title"]) for one in rows.values() if one["speedups"])
    speedups, titles = zip(*timed, strict=True)
    figure = Figure(figsize=(7, 0.8 + 0.3 * len(timed)), dpi=120, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(titles, speedups, color="#2b6cb0")
    axes.bar_label(bars, fmt="{:.1f}×", padding=4)
    axes.axvline(1, color="#1a202c", linestyle="--", linewidth=1)
    axes.set_xlabel("Speed against Intel's INT8 (dashed)")
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)
