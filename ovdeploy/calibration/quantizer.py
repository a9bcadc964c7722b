"""The calls to NNCF, for calibration or weight compression, with their settings and the fix for INT8 LSTMs."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import openvino as ov
from openvino import opset13

from ovdeploy import journal
from ovdeploy.calibration.statistics import feeds_of
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.precision import graph_precision
from ovdeploy.runtime.devices import capabilities
from ovdeploy.signature import Array, Signature

LIMIT_PORTS = range(1, 5)


@dataclass(frozen=True)
class QuantizationConfig:
    """The choices behind one calibration."""

    transformer: bool = False
    # Asymmetric activations, for values that are not centred on zero or clipped at it.
    asymmetric: bool = False
    # Seven-bit weights, whose sums cannot saturate.
    half_range: bool = False
    # Linear layers as 1×1 convolutions.
    pointwise: bool = False
    target: str = "ANY"
    ignored: frozenset[str] = frozenset()
    # AUTO weighs clipping against rounding; MINMAX clips nothing; MEAN_QUANTILE clips the rarest values.
    ranges: str = "AUTO"
    full_bias_correction: bool = False
    # Whether to make the weights' rounding errors cancel, even where they look too small to be worth the time.
    gptq: bool = False
    # SmoothQuant's strength; None chooses it for each layer.
    smoothing: float | None = None
    # Whether samples of the rare classes join the calibration samples.
    rare_classes: bool = False


def place_quantizers(model: ov.Model, signature: Signature, data: Indexed, config: QuantizationConfig) -> ov.Model:
    """A copy with quantizers where the target's kernels want them. Its weights are still floats.

    Their ranges are set later, so NNCF sees one sample; but all of them where it alone can look into a branch.
    """
    has_branches = any(node.get_type_name() == "If" for node in model.get_ops())
    feeds = list(itertools.islice(feeds_of(data, signature), None if has_branches else 1))
    with calling_nncf("Placing the quantizers") as nncf:
        return nncf.quantize(
            model.clone(),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            ignored_scope=nncf.IgnoredScope(names=sorted(config.ignored), validate=False),
            **placement_options(nncf, config, backend_params={"compress_weights": False}),
        )


def placement_options(nncf: Any, config: QuantizationConfig, **advanced: Any) -> dict[str, Any]:
    """With which `nncf.quantize` places the quantizers, and leaves the weights and biases as they are."""
    return {
        "preset": nncf.QuantizationPreset.MIXED if config.asymmetric else nncf.QuantizationPreset.PERFORMANCE,
        "target_device": nncf.TargetDevice[config.target],
        "model_type": nncf.ModelType.TRANSFORMER if config.transformer else None,
        "advanced_parameters": nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE if config.half_range else nncf.OverflowFix.DISABLE,
            batchwise_statistics=False,
            disable_bias_correction=True,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
            **advanced,
        ),
    }


def compress_weights(model: ov.Model, precision: str, ignored: frozenset[str]) -> ov.Model:
    """A copy with INT8 or INT4 weights and float activations."""
    compressed = _compressed_by_nncf(model, precision, ignored)
    renumber_new_nodes(compressed, node_names(model))
    return compressed


def _compressed_by_nncf(model: ov.Model, precision: str, ignored: frozenset[str]) -> ov.Model:
    with calling_nncf("Compressing the weights") as nncf:
        scope = nncf.IgnoredScope(names=sorted(ignored), validate=False)
        if precision == "int8":
            return nncf.compress_weights(model.clone(), mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=scope)
        odd_widths = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        compressed = nncf.compress_weights(
            model.clone(),
            mode=nncf.CompressWeightsMode.INT4_ASYM,
            group_size=64,
            ignored_scope=scope,
            advanced_parameters=odd_widths,
        )
    if graph_precision(compressed) != "int4-weights":
        raise InputError(
            "No layer of this model can take INT4 weights: that needs linear layers, other than the last, whose "
            "width is a multiple of 32. Use --precision int8."
        )
    return compressed


@contextlib.contextmanager
def calling_nncf(title: str) -> Iterator[Any]:
    with journal.progress(title), using_nncf() as nncf:
        try:
            yield nncf
        except (OvdeployError, OSError):
            raise
        except Exception as error:
            journal.log.info("NNCF failed", exc_info=True)
            raise InputError(
                f"NNCF cannot quantize this model: {gist(error)}. Leave the layer at fault out with --ignore."
            ) from error


@dataclass(frozen=True)
class Precision:
    """What `quantize` is to make."""

    type: str
    weights_only: bool = False

    @classmethod
    def of(cls, name: str, *, weights_only: bool) -> Precision:
        kind = choose("precision", name, ("int8", "int4", "fp16", "bf16"))
        if weights_only and not kind.startswith("int"):
            raise InputError("--weights-only makes INT8 or INT4. For FP16 weights, export with --weights-dtype fp16.")
        if kind == "int4" and not weights_only:
            raise InputError("INT4 is for weights only; add --weights-only.")
        return cls(kind, weights_only)

    @property
    def name(self) -> str:
        return f"{self.type}-weights" if self.weights_only else self.type

    @property
    def calibrates(self) -> bool:
        return self.name == "int8"

    @property
    def arithmetic(self) -> str:
        """OpenVINO's name for what the float layers compute in."""
        return {"fp16": "f16", "bf16": "bf16"}.get(self.type, "f32")

    def require_support(self, device: str) -> None:
        """A device that lacks a precision ignores the request, and runs in f32."""
        if self.arithmetic != "f32" and self.type.upper() not in capabilities(device):
            raise InputError(
                f"This {device} has no {self.type.upper()} arithmetic: the model would run in FP32, so the result "
                "cannot be evaluated. Use --precision int8 or another --device; for a smaller file, export with "
                "--weights-dtype fp16."
            )


INT8 = Precision("int8")


_hidden: tuple[str, ...] = ()


def skip_other_frameworks() -> None:
    """Saves seconds, but leaves NNCF unable to handle torch or ONNX models: only for a process of our own."""
    global _hidden
    _hidden = ("torch", "onnx")


@contextlib.contextmanager
def using_nncf() -> Iterator[Any]:
    """NNCF, quiet. It looks for each framework again on every call, so they stay hidden throughout."""
    absent = [] if "torch" in sys.modules else [name for name in _hidden if name not in sys.modules]
    # None in sys.modules is Python's way to make an import fail.
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        with journal.quiet():
            import nncf
        # Its logger exists only now.
        with journal.quiet():
            yield nncf
    finally:
        for name in absent:
            del sys.modules[name]


def set_limits(quantizer: ov.Node, limits: list[Array]) -> None:
    for port, limit in zip(LIMIT_PORTS, limits, strict=True):
        quantizer.input(port).replace_source_output(opset13.constant(limit).output(0))
