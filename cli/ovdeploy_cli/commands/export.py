"""The `export` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy.results import jsonable
from ovdeploy.settings.quantization import QuantizeSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option
from ovdeploy_cli.rendering import Rendered, facts, file_size, parity_line, tensor_rows
from ovdeploy_cli.running import command

_MODEL_HELP = "A checkpoint, TorchScript, .pt2, ONNX, IR, timm:NAME, hf:ORG/NAME or a Hugging Face folder."
_DATA = shared.DATA.with_help("Real samples for the check. The path is recorded for later commands.")
_OPTIONS: Groups = {
    shared.COMMON: [shared.ARCH, shared.INPUT_SHAPE, _DATA, shared.OUTPUT],
    **shared.EXPORT,
    **shared.READING,
    shared.OUTPUT_GROUP: [
        option(QuantizeSettings, "format").with_help("ir, or onnx for a bundle with only model.onnx.")
    ],
}


@command(_OPTIONS)
def export(model: Annotated[str, typer.Argument(help=_MODEL_HELP)], **options: Any) -> Rendered:
    """Convert a model to an OpenVINO bundle, and check it against the original.

    ovdeploy export model.pth
    ovdeploy export model.pth --arch net.py:build --input-shape 1,3,32,32
    ovdeploy export timm:resnet18 --data val/ -o resnet18.ov
    """
    return render_export(ovdeploy.export(model, **options))


def render_export(bundle: ovdeploy.Bundle) -> Rendered:
    """Show an exported bundle's inputs, outputs and size, and how closely it matches its source."""
    manifest = bundle.manifest
    step = dict(manifest.steps[-1])
    del step["name"]
    data = {
        "bundle": str(bundle),
        **step,
        "architecture": manifest.source.get("architecture"),
        "signature": manifest.signature,
        "preprocessing": manifest.preprocessing,
        "task": manifest.task,
        "decoder": manifest.decoder,
        "precision": manifest.precision,
        "size_bytes": bundle.size_bytes,
    }
    rows = [
        ("architecture", data["architecture"]),
        *tensor_rows(manifest.signature),
        ("preprocessing", manifest.preprocessing),
        *((f"{tower.name} tower", f"{tower.signature.inputs[0]}; {tower.preprocessing}") for tower in manifest.towers),
        ("decoder", manifest.decoder),
        ("parity", parity_line(step)),
        ("size", f"{file_size(bundle.size_bytes)}, {manifest.precision.upper()}"),
    ]
    return Rendered(jsonable(data), facts(f"Exported {bundle}", rows, "bold green"))
