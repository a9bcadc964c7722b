"""The options by which `evaluate`, `benchmark` and `compare` run under ONNX Runtime."""

from __future__ import annotations

from typing import Annotated, Any

from ovdeploy.errors import InputError
from ovdeploy_cli.options import in_panel, parsed

_PANEL = "Runtime"
Threads = Annotated[int | None, in_panel(_PANEL, "CPU threads.", metavar="N")]


def backends(
    backend: Annotated[str | None, in_panel(_PANEL, "openvino, the default, or onnxruntime.", metavar="NAME")] = None,
    providers: Annotated[
        str | None, in_panel(_PANEL, "ONNX Runtime's providers in order, such as CUDA,CPU.", metavar="NAMES")
    ] = None,
    graph_optimization: Annotated[
        str | None, in_panel(_PANEL, "ONNX Runtime's level: none, basic, extended or all.", metavar="LEVEL")
    ] = None,
    backend_options: Annotated[
        list[str] | None,
        in_panel(_PANEL, "A session entry or provider option; repeatable.", "--backend-option", metavar="KEY=VALUE"),
    ] = None,
) -> None: ...


def parsed_with_backend(options: dict[str, Any]) -> Any:
    pairs = [pair.partition("=") for pair in options.get("backend_options", ())]
    for key, equals, value in pairs:
        if not equals or not key.strip():
            raise InputError(f"--backend-option takes KEY=VALUE, such as device_id=0; got '{key}{equals}{value}'.")
    return parsed(options) | {"backend_options": {key.strip(): value.strip() for key, _, value in pairs} or None}
