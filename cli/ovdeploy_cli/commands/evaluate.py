from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.backend_options import Threads, backends, parsed_with_backend
from ovdeploy_cli.number_lists import shares
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, reading
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.evaluate import evaluated


@command(backends, reading, *EXPORTING)
def evaluate(
    model: Model = None,
    data: Data = None,
    metric: MetricName = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Score on this many samples, not on all.")] = None,
    exit_thresholds: Annotated[
        str | None, typer.Option(metavar="P,P", help="The top probability at which a sample leaves each early exit.")
    ] = None,
    confusion: Annotated[bool, typer.Option("--confusion", help="Show the confusion matrix.")] = False,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write the confusion matrix as CSV.")] = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the confusion matrix as PNG.")] = None,
    device: Device = "CPU",
    threads: Threads = None,
    **options: Any,
) -> Report:
    """Score a model on labelled data."""
    result = ovdeploy.evaluate(
        model,
        data,
        metric=metric,
        samples=samples,
        exit_thresholds=shares("exit-thresholds", exit_thresholds),
        confusion=confusion,
        csv=csv,
        plot=plot,
        device=device,
        threads=threads,
        **parsed_with_backend(options),
    )
    return evaluated(result)
