"""`export`: a model in, a verified bundle out."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Unpack

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.config.defaults import check_options, output_for
from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.pipeline import export_bundle


def export(
    model: Any,
    example: Any = None,
    *,
    output: StrPath | None = None,
    data: Any = None,
    format: str = "ir",
    **options: Unpack[ExportOptions],
) -> Bundle:
    """Convert a module, a checkpoint or a hub model to a bundle, and check it against the original.

    `example` is what `forward` takes: a tensor, a tuple of arguments or a dict of keywords. `data` adds
    real samples to the check; a path is also recorded for later verbs. The options are the flags of
    `ovdeploy export`, described in docs/export.md.

    Raises ParityError if the saved model's outputs differ. Nothing is written unless it succeeds.
    """
    check_options(options, ExportOptions.__annotations__)
    onnx_only = choose("format", format, ("ir", "onnx")) == "onnx"
    destination = output_for(model, ".ov") if output is None else Path(output)
    if destination.suffix.lower() in (".onnx", ".xml"):
        raise InputError(
            f"The output is a folder that holds model{destination.suffix}; choose a name other than {destination}."
        )
    return export_bundle(
        model, destination, options, example, data, onnx_only=onnx_only, is_default_name=output is None
    )
