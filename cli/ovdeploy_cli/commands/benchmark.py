from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, MODEL_HELP, parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.benchmark import benchmarked


@command(*EXPORTING)
def benchmark(
    models: Annotated[list[str] | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None,
    device: Annotated[str, typer.Option(metavar="NAMES", help="OpenVINO devices, such as CPU,GPU.")] = "CPU",
    mode: Annotated[str, typer.Option(metavar="NAME", help="latency or throughput.")] = "latency",
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each model.")] = 3.0,
    **options: Any,
) -> Report:
    """Time models side by side, in alternating rounds."""
    result = ovdeploy.benchmark(*models or (), device=device, mode=mode, seconds=seconds, **parsed(options))
    return benchmarked(result)
