from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Output, reading
from ovdeploy_cli.parsing import parsed
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.export import exported


@command(*EXPORTING, reading)
def export(
    model: Annotated[
        str,
        typer.Argument(
            help="A checkpoint, TorchScript, .pt2, ONNX, IR, timm:NAME, hf:ORG/NAME or a Hugging Face folder.",
            show_default=False,
        ),
    ],
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Real samples to check on; recorded for later commands.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="NAME", help="ir, or onnx for a bundle with only model.onnx.")] = "ir",
    output: Output = None,
    **options: Any,
) -> Report:
    """Convert a model to an OpenVINO bundle, and check it against the original."""
    return exported(ovdeploy.export(model, data=data, format=format, output=output, **parsed(options)))
