"""`export`: a model in, a verified bundle out."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Unpack

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.config.defaults import check_options, output_for
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.pipeline import export_bundle
from ovdeploy.settings.quantization import QuantizeSettings


def export(
    model: Any,
    example: Any = None,
    *,
    output: StrPath | None = None,
    data: Any = None,
    format: str = QuantizeSettings.format,
    **options: Unpack[ExportOptions],
) -> Bundle:
    """Convert a model to a bundle, and check that the bundle gives the original's outputs.

    Nothing is written unless that succeeds. See docs/export.md.

    Args:
        model: A torch module, a checkpoint, TorchScript, .pt2, ONNX, IR, "timm:NAME", "hf:ORG/NAME" or a Hugging Face
            folder.
        example: What `forward` takes: a tensor, a tuple of arguments or a dict of keywords.
        output: Where to write the bundle. By default it is named after the model.
        data: Real samples to add to the check. A path is also recorded for later verbs.
        format: "ir", or "onnx" for a bundle that holds only model.onnx.
        **options: The other flags of `ovdeploy export`, such as `arch`, `input_shape`, `mean` and `task`.

    Returns:
        The published bundle.

    Raises:
        ExportError: No route could convert the model.
        ParityError: The saved model's outputs differ from the original's.
    """
    check_options(options, ExportOptions.__annotations__)
    onnx_only = QuantizeSettings(format=format).format == "onnx"
    destination = output_for(model, ".ov") if output is None else Path(output)
    if destination.suffix.lower() in (".onnx", ".xml"):
        raise InputError(
            f"The output is a folder that holds model{destination.suffix}; choose a name other than {destination}."
        )
    return export_bundle(
        model, destination, options, example, data, onnx_only=onnx_only, is_default_name=output is None
    )
