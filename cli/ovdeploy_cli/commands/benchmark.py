from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.backend_options import backends
from ovdeploy_cli.html_report import Page
from ovdeploy_cli.options import EXPORTING, MODEL_HELP, InferencePrecision, MetricName, Mode, ResultFile, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.benchmark import benchmarked


def _sweep(what: str) -> Any:
    return typer.Option(metavar="N,N", help=f"{what}; several make a sweep.")


def _timing(
    device: Annotated[str, typer.Option(metavar="NAMES", help="OpenVINO devices, such as CPU,iGPU.")] = "CPU",
    mode: Mode = "latency",
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each row.")] = 3.0,
    batch: Annotated[str | None, _sweep("Samples in a call")] = None,
    streams: Annotated[str | None, _sweep("Calls that the device runs at once")] = None,
    threads: Annotated[str | None, _sweep("CPU threads")] = None,
    inference_precision: InferencePrecision = None,
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Time on real samples, and add accuracy.")] = None,
    metric: MetricName = None,
    baseline: Annotated[str | None, typer.Option(metavar="NAMES", help="Add peers: torch, onnxruntime.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Give the time of each torch module.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Find the best settings here, for Predictor to use.")] = False,
    max_latency: Annotated[float | None, typer.Option(metavar="MS", help="Exit 3 if a p50 is above this.")] = None,
    min_throughput: Annotated[
        float | None, typer.Option(metavar="N", help="Exit 3 if a row does fewer samples a second.")
    ] = None,
    output: ResultFile = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Write an HTML report.")] = None,
) -> None: ...


@command(_timing, backends, reading, *EXPORTING)
def benchmark(
    models: Annotated[list[str] | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None, **options: Any
) -> Report:
    """Time models side by side, in alternating rounds."""
    page = Page.take_from(options, by_default=False)
    result = ovdeploy.benchmark(*models or (), **parsed(options))
    return page.added_to(benchmarked(result), result)
