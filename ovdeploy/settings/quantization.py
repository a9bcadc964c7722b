"""The settings that say what a model is quantized to, and which of its layers are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy.settings.checks import one_of
from ovdeploy.settings.fields import Checked, Holds, setting


@dataclass(frozen=True)
class QuantizeSettings(Checked):
    """The kind of model that `quantize` makes."""

    precision: str = setting(
        "int8", "int8, fp16 or bf16; int4 with --weights-only.", metavar="TYPE", holds=Holds.PUBLIC
    )
    weights_only: bool = setting(False, "Compress only the weights, which needs no data.")
    format: str = setting(
        "ir",
        "ir, or onnx for a QDQ ONNX model validated in ONNX Runtime.",
        check=one_of("format", ("ir", "onnx")),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    finetune: bool = setting(False, "Train if calibration misses the budget or leaves slow layers in float.")


@dataclass(frozen=True)
class ScopeSettings(Checked):
    """Which layers get quantizers, and the hardware that those must suit."""

    ignore: str | Sequence[str] = setting(
        (),
        "Keep a module, glob or operator type in float; repeatable.",
        type=list[str],
        metavar="PATTERN",
        holds=Holds.PUBLIC,
    )
    quantize_postprocessing: bool = setting(False, "Also quantize box decoding and NMS.")
    target_device: str | None = setting(
        None,
        "Where it will run. any (default), cpu, avx2: 7-bit weights, safe on all x86. vnni, gpu, npu: 8-bit.",
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
