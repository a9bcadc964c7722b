from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Device, InferencePrecision, ResultFile, SkipBad
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.predict import predicted, saved


@command(*EXPORTING)
def predict(
    model: Annotated[str, typer.Argument(help="A bundle, or anything that export takes.", show_default=False)],
    inputs: Annotated[list[str], typer.Argument(help="Images, folders of images, or texts.", show_default=False)],
    top_k: Annotated[int, typer.Option(metavar="N", help="How many classes to give.")] = 5,
    threshold: Annotated[float, typer.Option(metavar="SCORE", help="The least score of a detected box.")] = 0.5,
    output: ResultFile = None,
    draw: Annotated[
        str | None, typer.Option(metavar="DIR", help="Save the images there, with boxes, masks or labels drawn in.")
    ] = None,
    skip_bad: SkipBad = False,
    device: Device = "CPU",
    fallback: Annotated[
        bool, typer.Option("--fallback", help="Use the CPU if the device is missing or fails.")
    ] = False,
    inference_precision: InferencePrecision = None,
    **options: Any,
) -> Report:
    """Give a model's labels, boxes or masks for images or texts."""
    result = ovdeploy.predict(
        model,
        inputs,
        top_k=top_k,
        threshold=threshold,
        device=device,
        fallback=fallback,
        inference_precision=inference_precision,
        output=output,
        draw=draw,
        keep_masks=False,
        skip_bad=skip_bad,
        **parsed(options),
    )
    return saved(result, output, draw) if output else predicted(result, draw)
