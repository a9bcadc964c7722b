from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.number_lists import shares
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, parsed, reading
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.sensitivity import ranked


@command(reading, *EXPORTING)
def sensitivity(
    model: Model = None,
    data: Data = None,
    by: Annotated[
        str, typer.Option(metavar="KIND", help="element, filter or channel sparsity; bits of fixed point; or int8.")
    ] = "element",
    levels: Annotated[
        str | None, typer.Option(metavar="N,N", help="The sparsities, such as 0.5,0.9, or the bit widths, such as 8,4.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Try only this module or glob; repeatable.")
    ] = None,
    samples: Annotated[int | None, typer.Option(metavar="N", help="Score on this many samples, not on all.")] = None,
    metric: MetricName = None,
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="For your own metric.")] = False,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write the table as CSV.")] = None,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the table as PNG.")] = None,
    device: Device = "CPU",
    **options: Any,
) -> Report:
    """Find the layers that suffer most from pruning, fixed point or INT8."""
    from ovdeploy.calibration.nncf_loading import skip_other_frameworks

    skip_other_frameworks()
    result = ovdeploy.sensitivity(
        model,
        data,
        by=by,
        levels=shares("levels", levels),
        only=only or (),
        samples=samples,
        metric=metric,
        lower_is_better=lower_is_better,
        device=device,
        csv=csv,
        plot=plot,
        **parsed(options),
    )
    return ranked(result)
