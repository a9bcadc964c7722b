"""The options by which `evaluate`, `benchmark` and `compare` run under ONNX Runtime."""

from __future__ import annotations

from typing import Annotated

from ovdeploy_cli.options import in_panel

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
