from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Device, parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.predict import predicted


@command(*EXPORTING)
def predict(
    model: Annotated[str, typer.Argument(help="A bundle, or anything that export takes.", show_default=False)],
    inputs: Annotated[list[str], typer.Argument(help="Images, folders of images, or texts.", show_default=False)],
    top_k: Annotated[int, typer.Option(metavar="N", help="How many classes to give.")] = 5,
    threshold: Annotated[float, typer.Option(metavar="SCORE", help="The least score of a detected box.")] = 0.5,
    device: Device = "CPU",
    **options: Any,
) -> Report:
    """Give a model's labels for images or texts."""
    result = ovdeploy.predict(model, inputs, top_k=top_k, threshold=threshold, device=device, **parsed(options))
    return predicted(result)
