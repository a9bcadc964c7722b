"""The `report` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy.settings.data import ReadingSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, options_of
from ovdeploy_cli.rendering import Rendered, plain
from ovdeploy_cli.running import command

_OPTIONS: Groups = {
    shared.COMMON: [
        shared.DATA.with_help("Show the samples of this data that changed most. The page then holds them."),
        shared.ORIGINAL.with_help("The float bundle to compare with on --data. Default: the one it was made from."),
        shared.OUTPUT.with_help("The HTML file to write. Default: beside the bundle.", metavar="FILE"),
    ],
    "Reading data": options_of(ReadingSettings, "skip_bad", "input_column", "label_column", "split"),
}


@command(_OPTIONS)
def report(bundle: Annotated[str, typer.Argument(help="A bundle, such as model.int8.ov.")], **options: Any) -> Rendered:
    """Write a bundle's accuracy and speed results as one HTML page.

    ovdeploy report model.int8.ov
    ovdeploy report model.int8.ov --data val/ -o samples.html
    """
    path = ovdeploy.report(bundle, **options)
    remark = " (it holds samples of the data)" if options.get("data") else ""
    return Rendered({"report": str(path)}, plain(f"Report: {path}{remark}"))
