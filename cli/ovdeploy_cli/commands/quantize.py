from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.html_report import Page, reporting
from ovdeploy_cli.options import EXPORTING, Data, Model, Output, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.training_options import judging, placing, training
from ovdeploy_cli.views.quantize import quantized


@command(judging, placing, training, reading, *EXPORTING, reporting)
def quantize(
    model: Model = None,
    data: Data = None,
    precision: Annotated[
        str, typer.Option(metavar="TYPE", help="int8, fp16 or bf16; int4 with --weights-only.")
    ] = "int8",
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Compress only the weights, which needs no data.")
    ] = False,
    format: Annotated[
        str, typer.Option(metavar="NAME", help="ir, or onnx for QDQ ONNX judged under ONNX Runtime.")
    ] = "ir",
    max_trials: Annotated[int | None, typer.Option(metavar="N", help="Try at most this many candidates.")] = None,
    finetune: Annotated[
        bool, typer.Option("--finetune", help="Train where calibration misses, or leaves costly layers in float.")
    ] = False,
    output: Output = None,
    **options: Any,
) -> Report:
    """Quantize to INT8 within an accuracy budget, or refuse."""
    from ovdeploy.calibration.quantizer import skip_other_frameworks

    if not finetune:
        skip_other_frameworks()
    own = {"precision": precision, "weights_only": weights_only, "max_trials": max_trials, "finetune": finetune}
    page = Page.take_from(options, output)
    return page.around(
        lambda: ovdeploy.quantize(model, data, format=format, output=output, **own | parsed(options)), quantized
    )
