from __future__ import annotations

from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.rendering import (
    Rendered,
    plain,
)
from ovdeploy_cli.running import command

_OUTPUT = shared.OUTPUT.with_help("The HTML file to write. Default: beside the bundle.", metavar="FILE")


@command({shared.COMMON: [_OUTPUT]})
def report(bundle: Annotated[str, typer.Argument(help="A bundle, such as model.int8.ov.")], **options: Any) -> Rendered:
    """Write a bundle's accuracy and speed results as one HTML page.

    ovdeploy report model.int8.ov
    ovdeploy report model.int8.ov -o results.html
    """
    path = ovdeploy.report(bundle, **options)
    return Rendered({"report": str(path)}, plain(f"Report: {path}"))
