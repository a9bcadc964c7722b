"""How a result that was judged against a budget is shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ovdeploy.errors import first_few
from ovdeploy_cli.rendering import Report, facts, file_size, milliseconds

if TYPE_CHECKING:
    from ovdeploy.compression.results import QuantizeResult
    from ovdeploy.runtime.kernels import Layer


def quantized(result: QuantizeResult, done: str = "Quantized", more: Sequence[tuple[str, object]] = ()) -> Report:
    timing = f"{milliseconds(result.latency_ms)} ms, from {milliseconds(result.float_latency_ms)} ms"
    where = f"on {result.device}" if result.backend == "openvino" else "under ONNX Runtime, against the float IR"
    stored = Counter(layer.weights for layer in result.layers).most_common()
    weights = ", ".join(f"{count} with {kind.upper()} weights" for kind, count in stored)
    rows = [
        *(_verdict_rows(result) if result.metric else []),
        *more,
        ("size", f"{file_size(result.size_bytes)}, from {file_size(result.float_size_bytes)}"),
        ("speed-up", f"{result.speedup:.2f}× ({timing}, {where})"),
        ("layers", weights if result.precision.endswith("-weights") else precision_counts(result.layers)),
        ("in float", None if result.precision == "fp32" else first_few(result.float_layers, 30) or "none"),
        ("checkpoint", getattr(result, "checkpoint", None)),
    ]
    title, style = {
        True: (f"{done} {result.bundle}: the budget is met", "bold green"),
        None: (
            f"{done} {result.bundle}: {'no budget was set' if result.metric else 'its accuracy is not measured'}",
            "bold yellow",
        ),
        False: ("The budget is missed; the best reached:", "bold red"),
    }[result.met]
    return Report(result.to_dict(), facts(title, rows, style))


def _verdict_rows(result: QuantizeResult) -> list[tuple[str, object]]:
    from ovdeploy.evaluation.budget import format_drop, format_metric, format_value

    share = result.is_share
    low, high = (format_drop(bound, share).removesuffix(" points") for bound in result.drop_interval)
    widened = f", widened for {result.looks} looks" if result.looks > 1 else ""
    metric = format_metric(result.metric or "")
    deciding = f", for the upper bound at {result.budget.confidence:.1%}" if result.budget.confidence else ""
    return [
        ("metric", f"{metric}, on {result.samples:,} samples that chose nothing"),
        ("baseline", format_value(result.baseline, share)),
        ("result", f"{format_value(result.achieved, share)} ({result.method})"),
        ("drop", f"{format_drop(result.drop, share)} (95% interval {low} to {high}{widened})"),
        ("budget", None if result.met is None else format_drop(result.allowed_drop, share) + deciding),
        ("certainty", None if result.certain else _doubt(result)),
    ]


def _doubt(result: QuantizeResult) -> str:
    enough = f"; about {result.samples_needed:,} would tell" if result.samples_needed else ""
    return f"too few samples to be sure, as the interval spans the budget{enough}"


def precision_counts(layers: Sequence[Layer]) -> str:
    counts = Counter(layer.precision for layer in layers).most_common()
    return ", ".join(f"{count} in {precision.upper()}" for precision, count in counts) or "none with weights"
