"""Building blocks for what commands print. Users' text goes through `plain`, so it is never markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Report:
    """One result in its two views."""

    data: dict[str, Any]
    view: RenderableType
    missed: bool = False


def plain(value: object, style: str = "") -> Text:
    """`value` as literal text, with control characters made visible."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value)), style)


def facts(title: object, rows: Iterable[tuple[str, object]], style: str = "bold") -> RenderableType:
    """A heading over named values; a value of None is left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        if value is not None:
            grid.add_row(plain(f"  {name}"), plain(value))
    return Group(plain(title, style), grid)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> Table:
    """The first `text_columns` are set left, and the figures after them right."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(headers):
        grid.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def file_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def milliseconds(value: float) -> str:
    return f"{value:.3f}" if value < 1 else f"{value:.2f}" if value < 100 else f"{value:,.0f}"
