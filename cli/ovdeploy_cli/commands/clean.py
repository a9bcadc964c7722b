"""The `clean` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from typing import Annotated

import typer

import ovdeploy
from ovdeploy_cli.rendering import Rendered, plain
from ovdeploy_cli.running import command


@command({})
def clean(
    inputs: Annotated[list[str], typer.Argument(help="Bundles and checkpoints that ovdeploy wrote.")],
) -> Rendered:
    """Remove samples, paths and names from bundles and checkpoints of earlier versions.

    ovdeploy clean model.ov
    ovdeploy clean model.int8.ov model.int8.safetensors
    """
    cleaned = [str(ovdeploy.clean(path)) for path in inputs]
    return Rendered({"cleaned": cleaned}, plain("\n".join(f"Cleaned {path}" for path in cleaned)))
