"""Holds the colours and helpers that all figures share. Importing it loads matplotlib."""

from __future__ import annotations

import io
import re

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.output_files import write_output

BLUE = "#3b6ea8"
RED = "#c23b32"
_DOTS_PER_INCH = 110
# The renderer refuses a side of 65,536 pixels or more.
_MAX_PIXELS = 30_000


def literal(text: str, limit: int = 48) -> str:
    """Return a user's text on one line, shortened in the middle, and safe from being parsed as mathtext."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)
    if len(text) > limit:
        text = f"{text[: limit // 3]}…{text[limit // 3 + 1 - limit :]}"
    return text.replace("$", r"\$")


def write_in_cell(axes: Axes, row: int, column: int, text: str, *, is_dark: bool) -> None:
    """Write a text in the middle of a heat map's cell, in white if the cell is dark."""
    colour = "white" if is_dark else "black"
    axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour, in_layout=False)


def write_png(destination: StrPath, figure: Figure) -> None:
    """Save a figure as a PNG file, at a lower resolution if it is very large."""
    content = io.BytesIO()
    # A glyph that the font lacks is a warning.
    with journal.progress("Drawing"), journal.quiet():
        resolution = min(_DOTS_PER_INCH, _MAX_PIXELS / max(figure.get_size_inches()))
        figure.savefig(content, format="png", dpi=resolution)
    write_output(destination, content.getvalue())
