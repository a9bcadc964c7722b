from typing import Annotated

import typer

import ovdeploy
from ovdeploy_cli.rendering import Report, plain
from ovdeploy_cli.running import command


@command()
def report(
    bundle: Annotated[str, typer.Argument(help="A bundle, such as model.int8.ov.", show_default=False)],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="By default, an .html beside the bundle.")
    ] = None,
) -> Report:
    """Write a bundle's verdict and evidence as one HTML page."""
    path = ovdeploy.report(bundle, output=output)
    return Report({"report": str(path)}, plain(f"Report: {path}"))
