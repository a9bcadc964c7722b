from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.backend_options import Threads, backends
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, Samples, csv_of, plot_of, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.evaluate import evaluated


def _scoring(
    metric: MetricName = None,
    samples: Samples = None,
    exit_thresholds: Annotated[
        str | None, typer.Option(metavar="P,P", help="The top probability at which a sample leaves each early exit.")
    ] = None,
    confusion: Annotated[bool, typer.Option("--confusion", help="Show the confusion matrix.")] = False,
    csv: Annotated[str | None, csv_of("the confusion matrix")] = None,
    plot: Annotated[str | None, plot_of("the confusion matrix")] = None,
    device: Device = "CPU",
    threads: Threads = None,
) -> None: ...


@command(_scoring, backends, reading, *EXPORTING)
def evaluate(model: Model = None, data: Data = None, **options: Any) -> Report:
    """Score a model on labelled data."""
    return evaluated(ovdeploy.evaluate(model, data, **parsed(options)))
