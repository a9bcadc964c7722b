"""The options that `predict` and `benchmark` share."""

from typing import Annotated

import typer

InferencePrecision = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="f32, f16, bf16 or auto. By default, what the bundle was judged at."),
]
ResultFile = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results to a .json or .csv file.")
]
