from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli import reports
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, Output, parsed, reading, share
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command


@command(reading, *EXPORTING)
def quantize(
    model: Model = None,
    drop: Annotated[str, typer.Option(metavar="N", help="The most to lose: 0.01 or 1% is one point.")] = "0.01",
    relative: Annotated[bool, typer.Option("--relative", help="Take --drop as a share of the baseline.")] = False,
    confidence: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="Let the drop's upper bound decide, such as at 0.95.")
    ] = None,
    data: Data = None,
    calibration_data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Calibrate on these, and keep all of --data for judging.")
    ] = None,
    metric: MetricName = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Keep a module, glob or operator type in float.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Start no trial after this many seconds.")] = None,
    max_trials: Annotated[int | None, typer.Option(metavar="N", help="Try at most this many candidates.")] = None,
    device: Device = "CPU",
    output: Output = None,
    **options: Any,
) -> Report:
    """Quantize to INT8 within an accuracy budget, or refuse."""
    result = ovdeploy.quantize(
        model,
        data,
        drop=share("drop", drop),
        relative=relative,
        confidence=None if confidence is None else share("confidence", confidence),
        calibration_data=calibration_data,
        metric=metric,
        ignore=ignore or (),
        timeout=timeout,
        max_trials=max_trials,
        device=device,
        output=output,
        **parsed(options),
    )
    return reports.quantized(result)
