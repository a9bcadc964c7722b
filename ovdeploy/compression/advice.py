"""Says why a result is slow or missed its budget, and what to try."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ovdeploy import journal
from ovdeploy.compression.results import QuantizeResult, Speed, TrainedResult
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.evaluation.formatting import format_drop, format_value
from ovdeploy.evaluation.limits import StopReason
from ovdeploy.runtime.devices import saturates
from ovdeploy.runtime.kernels import KernelTime, runs_int8

_NOTHING_QUANTIZED = (
    "No layer of the model runs in INT8, so there is no quantized model to publish. It needs a convolution, a linear "
    "or a recurrent layer that is not ignored."
)
# A smaller speed-up counts as none.
_WORTHWHILE_SPEEDUP = 1.05
# In a quicker call, the fixed costs hide any gain.
_TOO_SMALL_MS = 0.5
_CONVERSIONS = ("Reorder", "FakeQuantize", "Quantize", "Convert", "QuantizeLinear", "DequantizeLinear")


def explain_if_slow(
    speed: Speed, result: EvaluatedModel, verb: str, device: str, kernel_times: Callable[[], list[KernelTime]]
) -> str | None:
    """Warn if a compressed model is no faster than the float one, and return the reason and what would help.

    Return None if it is faster, or was only fine-tuned in float. `kernel_times` is called to profile a slow model.
    """
    precision = result.bundle.manifest.precision
    # Fine-tuning in float is for accuracy alone.
    if speed.speedup >= _WORTHWHILE_SPEEDUP or (verb, precision) == ("finetune", "fp32"):
        return None
    # optimize has tried the other precisions and itself.
    has_searched = verb == "optimize"
    remedies = []
    if has_searched:
        remedies += ["a larger --drop"]
    elif precision == "fp32":
        remedies += ["INT8"]
    if precision == "int8" and result.float_layers and verb == "quantize":
        remedies += ["a larger --drop, or --finetune --train-data PATH, to keep more layers in INT8"]
    if precision.endswith("-weights") and not has_searched:
        remedies += ["INT8 activations too, without --weights-only"]
    if precision == "int8" and device == "CPU" and saturates(device):
        remedies += ["a CPU with VNNI, where INT8 gains far more"]
    if speed.float_precision not in ("FP32", precision.upper()) and not has_searched:
        remedies += [f"quantize --precision {speed.float_precision.lower()}"]
    if speed.latency_ms < _TOO_SMALL_MS:
        remedies += ["larger batches"]
    elif not has_searched:
        remedies += ["'ovdeploy optimize', which can shrink it"]
    told = (
        f"{_why_slow(kernel_times(), speed.latency_ms)}. For speed, keep the float model, or try {'; '.join(remedies)}."
    )
    journal.warn(f"The result is not faster here ({speed.speedup:.2f}× {speed.float_precision}): {told}")
    return told[0].upper() + told[1:]


def _why_slow(times: list[KernelTime], latency_ms: float) -> str:
    """Say how a model's time divides between INT8 layers, float layers, conversions and other operators."""
    total = sum(time.seconds for time in times) or 1.0
    int8 = sum(time.seconds for time in times if time.kernel.computes and time.kernel.precision == "int8")
    in_float = sum(time.seconds for time in times if time.kernel.computes) - int8
    converting = sum(time.seconds for time in times if time.kernel.kind in _CONVERSIONS)
    other = max(total - int8 - in_float - converting, 0.0)
    shares = (
        f"of its kernels' time, {int8 / total:.0%} is in INT8 layers, {in_float / total:.0%} in float layers, "
        f"{converting / total:.0%} in conversions and {other / total:.0%} in other operators"
    )
    if latency_ms < _TOO_SMALL_MS:
        return f"a call takes only {latency_ms:.2f} ms, so the model is too small to gain; {shares}"
    return shares


def explain_nothing_quantized(result: QuantizeResult) -> str:
    """Return the message for a run in which no layer ended up in INT8."""
    if result.backend != "openvino" or result.precision != "int8" or runs_int8(result.device):
        return _NOTHING_QUANTIZED
    return (
        f"This {result.device} runs quantized layers in float, as older GPUs and some Arm CPUs do, so there is no INT8 "
        "model to publish. Try --precision fp16 or --weights-only, or quantize on a device that has INT8."
    )


def explain_miss(result: QuantizeResult, stopped: StopReason | None, remedies: Sequence[str] = ()) -> str:
    """Return the message for a missed budget: the best result, why the search stopped, and what to try."""
    drop, allowed, low, high = (
        format_drop(value, result.is_share) for value in (result.drop, result.allowed_drop, *result.drop_interval)
    )
    baseline, achieved = (format_value(value, result.is_share) for value in (result.baseline, result.achieved))
    missed = (
        f"No candidate met the budget of {allowed}" if math.isfinite(result.allowed_drop) else "No model was finished"
    )
    lines = [
        f"{missed}, so no bundle was written. The best, {result.method}, scores "
        f"{achieved} against {baseline}: a drop of {drop}, and up to {high} at 95%."
    ]
    if math.isnan(result.achieved):
        lines = [f"{missed}, so no bundle was written. The best is {result.method}."]
    if result.faults:
        lines.append(f"It is rejected because {'; '.join(result.faults)}.")
    advice = [] if math.isnan(result.achieved) else ["a larger --drop"]
    advice += remedies or _usual_remedies(result)
    if stopped:
        lines.append(f"It stopped because {stopped}.")
        if stopped.limit:
            advice.insert(0, f"a higher {stopped.limit.value}")
    if not result.certain and result.drop > result.allowed_drop:
        # Further tries on the same few samples would pass or fail by luck, so this comes before them.
        lines.append(f"On {result.samples:,} samples the miss may be chance: the true drop may be as low as {low}.")
        needed = result.samples_needed
        enough = f" (about {needed:,} held-out samples would settle it)" if needed else ""
        advice.insert(0, f"more --data{enough}")
    return "\n".join([*lines, f"Try {'; '.join(advice)}."])


def _usual_remedies(result: QuantizeResult) -> list[str]:
    """Return the options to suggest after a missed budget. They depend on how the result was made."""
    closer = "--calibration-data that is closer to real use"
    ignoring = "--ignore for the layers that matter most"
    if isinstance(result, TrainedResult):
        return ["more --train-data", "another --lr", ignoring]
    if result.backend == "onnxruntime":
        return [closer, "--format ir, whose search can also repair outliers and train"]
    if result.precision == "int8":
        return [closer, "training, with --finetune --train-data PATH", "--weights-only, for size rather than speed"]
    if result.precision == "int4-weights":
        return [ignoring, "--weights-only int8"]
    return [ignoring]
