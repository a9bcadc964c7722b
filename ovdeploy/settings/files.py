"""The settings that name the models that a verb reads, and the files that it writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ovdeploy.settings.fields import Holds, StrPath, setting


@dataclass(frozen=True)
class Models:
    """The model to work on, and the one that its accuracy is compared with."""

    model: Any = setting(
        None,
        "A bundle, or any model that export accepts. Default: the only float bundle in this folder.",
        holds=Holds.PATH,
    )
    original: Any = setting(
        None,
        "The model that the budget counts from. Default: the one before any pruning.",
        metavar="MODEL",
        holds=Holds.PATH,
    )


@dataclass(frozen=True)
class Outputs:
    """Where a verb writes its results."""

    output: StrPath | None = setting(
        None, "Where to write the bundle.", metavar="DIR", holds=Holds.PATH, in_recipe=False, per_command=True
    )
    report: StrPath | None = setting(
        None,
        "Where to write the HTML report. Default: beside the bundle.",
        metavar="FILE",
        holds=Holds.PATH,
        in_recipe=False,
        per_command=True,
    )
    csv: StrPath | None = setting(None, "Write the table as CSV.", metavar="FILE", holds=Holds.PATH, per_command=True)
    plot: StrPath | None = setting(None, "Plot the table as PNG.", metavar="FILE", holds=Holds.PATH, per_command=True)
