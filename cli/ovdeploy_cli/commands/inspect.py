from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Device, csv_of, plot_of, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.inspect import describe


@command(reading, *EXPORTING)
def inspect(
    model: Annotated[
        str | None, typer.Argument(help="A bundle, an IR, an ONNX file or a checkpoint.", show_default=False)
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="List every module, layer or tensor.")] = False,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Measure activations on these samples.")] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="How many of them to run.")] = 100,
    csv: Annotated[str | None, csv_of("the table by module")] = None,
    plot: Annotated[str | None, plot_of("the activations' histograms")] = None,
    device: Device = "CPU",
    **options: Any,
) -> Report:
    """Show what a model is, how it was made, and what its modules hold, cost and run in."""
    summary = ovdeploy.inspect(model, data, device=device, samples=samples, csv=csv, plot=plot, **parsed(options))
    return describe(summary, layers=layers)
