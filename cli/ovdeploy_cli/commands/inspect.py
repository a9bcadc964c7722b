from typing import Annotated

import typer

import ovdeploy
from ovdeploy_cli import reports
from ovdeploy_cli.options import Device
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command


@command()
def inspect(
    model: Annotated[str | None, typer.Argument(help="A bundle, an IR or an ONNX file.", show_default=False)] = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer.")] = False,
    device: Device = "CPU",
) -> Report:
    """Show what a model is, how it was made, and what its layers run in."""
    return reports.inspected(ovdeploy.inspect(model, device=device), layers=layers)
