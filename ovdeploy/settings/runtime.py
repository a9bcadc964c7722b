"""The settings that say where and how a model runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ovdeploy.settings.checks import one_of
from ovdeploy.settings.fields import Checked, Holds, setting
from ovdeploy.settings.parsing import (
    key_values,
)

MODES = ("latency", "throughput")


@dataclass(frozen=True)
class RuntimeSettings:
    """The device that a model runs on, with its threads and its arithmetic."""

    device: str = setting("CPU", "The OpenVINO device to run on.", metavar="NAME", holds=Holds.PUBLIC)
    threads: int | None = setting(None, "The number of CPU threads.", type=int, metavar="N")
    inference_precision: str | None = setting(
        None, "f32, f16, bf16 or auto. Default: as the bundle was validated.", metavar="TYPE"
    )


@dataclass(frozen=True)
class ModeSettings(Checked):
    """Whether speed means the time of one call, or the calls that finish in a second."""

    mode: str = setting(
        "latency",
        "Measure speed as latency or throughput.",
        check=one_of("mode", MODES),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )


@dataclass(frozen=True)
class BackendSettings:
    """Whether OpenVINO or ONNX Runtime runs a model, and how ONNX Runtime is set up."""

    backend: str = setting("openvino", "openvino or onnxruntime.", metavar="NAME")
    providers: str | Sequence[str] | None = setting(
        None, "ONNX Runtime's execution providers in order, such as CUDA,CPU.", metavar="NAMES"
    )
    graph_optimization: str | None = setting(
        None, "ONNX Runtime's optimization level: none, basic, extended or all.", metavar="LEVEL"
    )
    backend_options: Mapping[str, Any] | None = setting(
        None,
        "An ONNX Runtime session or provider option; repeatable.",
        type=list[str],
        metavar="KEY=VALUE",
        parse=partial(key_values, "device_id=0", str),
        flag="backend-option",
    )
