from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import (
    EXPORTING,
    Data,
    Device,
    LowerIsBetter,
    MetricName,
    Model,
    Samples,
    csv_of,
    plot_of,
    reading,
)
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.sensitivity import ranked


def _sweeping(
    by: Annotated[
        str, typer.Option(metavar="KIND", help="element, filter or channel sparsity; bits of fixed point; or int8.")
    ] = "element",
    levels: Annotated[
        str | None, typer.Option(metavar="N,N", help="The sparsities, such as 0.5,0.9, or the bit widths, such as 8,4.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Try only this module or glob; repeatable.")
    ] = None,
    samples: Samples = None,
    metric: MetricName = None,
    lower_is_better: LowerIsBetter = False,
    csv: Annotated[str | None, csv_of("the table")] = None,
    plot: Annotated[str | None, plot_of("the table")] = None,
    device: Device = "CPU",
) -> None: ...


@command(_sweeping, reading, *EXPORTING)
def sensitivity(model: Model = None, data: Data = None, **options: Any) -> Report:
    """Find the layers that suffer most from pruning, fixed point or INT8."""
    from ovdeploy.calibration.quantizer import skip_other_frameworks

    skip_other_frameworks()
    return ranked(ovdeploy.sensitivity(model, data, **parsed(options)))
