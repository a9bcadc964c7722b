from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, Output, parsed, reading, share
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.quantize import quantized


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
    lower_is_better: Annotated[bool, typer.Option("--lower-is-better", help="For your own metric.")] = False,
    precision: Annotated[
        str, typer.Option(metavar="TYPE", help="int8, fp16 or bf16; int4 with --weights-only.")
    ] = "int8",
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Compress only the weights, which needs no data.")
    ] = False,
    target_device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Where it will run, if not here: any, cpu, avx2, vnni, gpu or npu."),
    ] = None,
    quantize_postprocessing: Annotated[
        bool, typer.Option("--quantize-postprocessing", help="Quantize box decoding and NMS too.")
    ] = False,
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
    from ovdeploy.calibration.nncf_loading import skip_other_frameworks

    skip_other_frameworks()
    result = ovdeploy.quantize(
        model,
        data,
        drop=share("drop", drop),
        relative=relative,
        confidence=None if confidence is None else share("confidence", confidence),
        calibration_data=calibration_data,
        metric=metric,
        lower_is_better=lower_is_better,
        precision=precision,
        weights_only=weights_only,
        target_device=target_device,
        quantize_postprocessing=quantize_postprocessing,
        ignore=ignore or (),
        timeout=timeout,
        max_trials=max_trials,
        device=device,
        output=output,
        **parsed(options),
    )
    return quantized(result)
