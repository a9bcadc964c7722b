from typing import Annotated

import typer

import ovdeploy
from ovdeploy_cli.options import Device
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.inspect import describe


@command()
def inspect(
    model: Annotated[
        str | None, typer.Argument(help="A bundle, an IR, an ONNX file or a checkpoint.", show_default=False)
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer or tensor.")] = False,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Which weights in a checkpoint to show.")] = None,
    device: Device = "CPU",
) -> Report:
    """Show what a model is, how it was made, and what its layers run in."""
    return describe(ovdeploy.inspect(model, device=device, key=key), layers=layers)
