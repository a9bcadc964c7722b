"""Calls NNCF to place quantizers or to compress weights, and defines the settings of those calls."""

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

# A FakeQuantize node's inputs for its input low, input high, output low and output high.
LIMIT_PORTS = range(1, 5)


@dataclass(frozen=True)
class QuantizationConfig:
    """The settings of one calibration.

    Attributes:
        transformer: Whether quantizers are placed as suits a model with attention.
        asymmetric: Whether activations get a zero point, for values that are not centred on zero or clipped at it.
        half_range: Whether weights have seven bits, so that their sums cannot saturate.
        pointwise: Whether linear layers become 1×1 convolutions.
        target: The name of the device's rules in NNCF.
        ignored: The names of the nodes that get no quantizers.
        ranges: AUTO weighs clipping against rounding; MINMAX clips nothing; MEAN_QUANTILE clips the rarest values.
        full_bias_correction: Whether the quantized model is run to correct its biases.
        gptq: Whether the weights' rounding errors are made to cancel, even where they look too small to matter.
        smoothing: SmoothQuant's strength. None chooses it for each layer.
        rare_classes: Whether samples of the rare classes join the calibration samples.
    """

    transformer: bool = False
    asymmetric: bool = False
    half_range: bool = False
    pointwise: bool = False
    target: str = "ANY"
    ignored: frozenset[str] = frozenset()
    ranges: str = "AUTO"
    full_bias_correction: bool = False
    gptq: bool = False
    smoothing: float | None = None
    rare_classes: bool = False


def place_quantizers(model: ov.Model, signature: Signature, data: Indexed, config: QuantizationConfig) -> ov.Model:
    """Return a copy of the graph into which NNCF has inserted quantizers, with the weights still stored as floats.

    The ranges are set later, so NNCF is given only one sample of `data`. A graph with If nodes is the exception: NNCF
    gets all the samples, since only it can set the ranges inside their branches.
    """
    has_branches = any(node.get_type_name() == "If" for node in model.get_ops())
    feeds = list(itertools.islice(feeds_of(data, signature), None if has_branches else 1))
    with calling_nncf("Placing the quantizers") as nncf:
        return nncf.quantize(
            model.clone(),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            ignored_scope=nncf.IgnoredScope(names=sorted(config.ignored), validate=False),
            # Reductions inside the graph would find the weights' ranges many times more slowly than NumPy does.
            **placement_options(nncf, config, backend_params={"compress_weights": False}, inplace_statistics=False),
        )


def placement_options(nncf: Any, config: QuantizationConfig, **advanced: Any) -> dict[str, Any]:
    """Return the arguments that make `nncf.quantize` place quantizers without changing any weight or bias."""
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
    """Return a copy of the graph with INT8 or INT4 weights and float activations, except in the `ignored` nodes."""
    compressed = _compressed_by_nncf(model, precision, ignored)
    renumber_new_nodes(compressed, node_names(model))
    return compressed


def _compressed_by_nncf(model: ov.Model, precision: str, ignored: frozenset[str]) -> ov.Model:
    """Return NNCF's copy of the graph with compressed weights. Refuse INT4 if no layer can take it."""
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
    """Yield the NNCF module under a progress title, and turn a failure inside the block into an `InputError`."""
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
    """The number format that `quantize` is asked to produce.

    Attributes:
        type: One of int8, int4, fp16, bf16 and fp32.
        weights_only: Whether only the weights get that format, and the activations stay in float.
    """

    type: str
    weights_only: bool = False

    @classmethod
    def of(cls, name: str, *, weights_only: bool) -> Precision:
        """Return the precision that the user named, or refuse a combination that does not exist."""
        kind = choose("precision", name, ("int8", "int4", "fp16", "bf16"))
        if weights_only and not kind.startswith("int"):
            raise InputError("--weights-only makes INT8 or INT4. For FP16 weights, export with --weights-dtype fp16.")
        if kind == "int4" and not weights_only:
            raise InputError("INT4 is for weights only; add --weights-only.")
        return cls(kind, weights_only)

    @property
    def name(self) -> str:
        """The precision as a manifest records it, such as "int8" or "int4-weights"."""
        return f"{self.type}-weights" if self.weights_only else self.type

    @property
    def calibrates(self) -> bool:
        """Whether this precision needs calibration samples, which only full INT8 does."""
        return self.name == "int8"

    @property
    def arithmetic(self) -> str:
        """OpenVINO's name for the type that the float layers compute in, such as "f32"."""
        return {"fp16": "f16", "bf16": "bf16"}.get(self.type, "f32")

    def require_support(self, device: str) -> None:
        """Raise InputError if this is FP16 or BF16 and `device` lacks it, since it would silently run in FP32."""
        if self.arithmetic != "f32" and self.type.upper() not in capabilities(device):
            raise InputError(
                f"This {device} has no {self.type.upper()} arithmetic: the model would run in FP32, so the result "
                "cannot be evaluated. Use --precision int8 or another --device; for a smaller file, export with "
                "--weights-dtype fp16."
            )


INT8 = Precision("int8")


# The frameworks that NNCF is kept from importing.
_hidden: tuple[str, ...] = ()


def skip_other_frameworks() -> None:
    """Keep NNCF from importing torch and onnx in this process, which saves seconds.

    NNCF then cannot handle torch or ONNX models, so this is only for a process that ovdeploy owns.
    """
    global _hidden
    _hidden = ("torch", "onnx")


@contextlib.contextmanager
def using_nncf() -> Iterator[Any]:
    """Yield the NNCF module, with its logging silenced and any skipped frameworks hidden from it.

    It looks for each framework again on every call, so they stay hidden throughout the block.
    """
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
    """Give a FakeQuantize node new limits: input low, input high, output low and output high."""
    for port, limit in zip(LIMIT_PORTS, limits, strict=True):
        quantizer.input(port).replace_source_output(opset13.constant(limit).output(0))
