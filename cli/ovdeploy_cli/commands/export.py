from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli import reports
from ovdeploy_cli.options import EXPORTING, Output, parsed, reading
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command


@command(*EXPORTING, reading)
def export(
    model: Annotated[str, typer.Argument(help="A checkpoint, or timm:NAME.", show_default=False)],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Real samples to check on; recorded for later commands.")
    ] = None,
    output: Output = None,
    **options: Any,
) -> Report:
    """Convert a model to an OpenVINO bundle, and check it against the original."""
    return reports.exported(ovdeploy.export(model, data=data, output=output, **parsed(options)))
