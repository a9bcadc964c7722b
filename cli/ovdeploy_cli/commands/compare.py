from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.backend_options import Threads, backends
from ovdeploy_cli.options import EXPORTING, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.compare import compared


@command(backends, reading, *EXPORTING)
def compare(
    first: Annotated[str, typer.Argument(help="The reference: a checkpoint, ONNX, IR or bundle.", show_default=False)],
    second: Annotated[str, typer.Argument(help="The model to check against it.", show_default=False)],
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Real samples to compare on as well.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Name the first module where they diverge.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The error allowed, as a share of the largest output.")
    ] = None,
    threads: Threads = None,
    **options: Any,
) -> Report:
    """Check that two forms of a model give the same outputs."""
    result = ovdeploy.compare(
        first, second, data=data, layers=layers, tolerance=tolerance, threads=threads, **parsed(options)
    )
    return compared(result)
