"""How each result is shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType

from ovdeploy.errors import ParityError, first_few
from ovdeploy.results import jsonable
from ovdeploy_cli.rendering import Report, facts, file_size, milliseconds, plain, table

if TYPE_CHECKING:
    from ovdeploy import Bundle
    from ovdeploy.bundle.signature import Signature
    from ovdeploy.evaluation.parity import Parity
    from ovdeploy.runtime.kernels import Layer
    from ovdeploy.workflows.benchmark import BenchmarkResult
    from ovdeploy.workflows.compare import CompareResult
    from ovdeploy.workflows.evaluate import EvaluateResult
    from ovdeploy.workflows.predict import PredictResult
    from ovdeploy.workflows.quantize_result import QuantizeResult


def exported(bundle: Bundle) -> Report:
    manifest, step = bundle.manifest, dict(bundle.manifest.steps[-1])
    del step["name"]
    data = {
        "bundle": str(bundle),
        **step,
        "architecture": manifest.source.get("architecture"),
        "signature": manifest.signature,
        "preprocessing": manifest.preprocessing,
        "precision": manifest.precision,
        "size_bytes": bundle.size_bytes,
    }
    rows = [
        ("architecture", data["architecture"]),
        *tensor_rows(manifest.signature),
        ("preprocessing", manifest.preprocessing),
        ("parity", parity_line(step)),
        ("size", f"{file_size(bundle.size_bytes)}, {manifest.precision.upper()}"),
    ]
    return Report(jsonable(data), facts(f"Exported {bundle}", rows, "bold green"))


def mismatch(error: ParityError) -> Report:
    return Report({"bundle": None, "route": None, "parity": jsonable(error.parity)}, _parity_table(error.parity))


def compared(result: CompareResult) -> Report:
    verb = "agree" if result.match else "differ"
    title = f"{result.first} and {result.second} {verb}, on {result.parity.inputs_checked} inputs"
    parts = [plain(title, "bold green" if result.match else "bold red"), _parity_table(result.parity)]
    parts += [plain(output) for output in result.parity.outputs if output.problem]
    if result.layers:
        rows = [(layer.module, f"{layer.error:.1e}", "" if layer.match else "differs") for layer in result.layers]
        parts += [plain(""), table(("module", "relative error", ""), rows)]
        if not result.match:
            place = f"in {result.first_divergence}" if result.first_divergence else "after the last shared module"
            parts.append(plain(f"They first diverge {place}.", "bold"))
    return Report(result.to_dict(), Group(*parts), missed=not result.match)


def _parity_table(parity: Parity) -> RenderableType:
    rows = [(o.name, o.case, f"{o.error:.3g}", f"{o.tolerance:.3g}") for o in parity.outputs]
    return table(("output", "worst input", "error", "allowed"), rows, text_columns=2)


def tensor_rows(signature: Signature) -> Sequence[tuple[str, object]]:
    return [("input", spec) for spec in signature.inputs] + [("output", spec) for spec in signature.outputs]


def parity_line(step: Mapping[str, Any]) -> str:
    parity = step["parity"]
    return f"largest error {parity['max_abs_error']:.2g} on {parity['inputs_checked']} inputs (route: {step['route']})"


def quantized(result: QuantizeResult) -> Report:
    timing = f"{milliseconds(result.latency_ms)} ms, from {milliseconds(result.float_latency_ms)} ms"
    stored = Counter(layer.weights for layer in result.layers).most_common()
    weights = ", ".join(f"{count} with {kind.upper()} weights" for kind, count in stored)
    rows = [
        *(_verdict_rows(result) if result.met is not None else []),
        ("size", f"{file_size(result.size_bytes)}, from {file_size(result.float_size_bytes)}"),
        ("speed-up", f"{result.speedup:.2f}× ({timing}, on {result.device})"),
        ("layers", weights if result.precision.endswith("-weights") else precision_counts(result.layers)),
        ("in float", first_few(result.float_layers, 30) or "none"),
    ]
    title, style = {
        True: (f"Quantized {result.bundle}: the budget is met", "bold green"),
        None: (f"Quantized {result.bundle}: its accuracy is not measured", "bold yellow"),
        False: ("The budget is missed; the best reached:", "bold red"),
    }[result.met]
    return Report(result.to_dict(), facts(title, rows, style))


def _verdict_rows(result: QuantizeResult) -> list[tuple[str, object]]:
    from ovdeploy.evaluation.budget import format_drop, format_value

    share = result.is_share
    low, high = (format_drop(bound, share).removesuffix(" points") for bound in result.drop_interval)
    widened = f", widened for {result.looks} looks" if result.looks > 1 else ""
    metric = "agreement with the float model" if result.metric == "agreement" else result.metric
    deciding = f", for the upper bound at {result.budget.confidence:.1%}" if result.budget.confidence else ""
    return [
        ("metric", f"{metric}, on {result.samples:,} samples that chose nothing"),
        ("baseline", format_value(result.baseline, share)),
        ("result", f"{format_value(result.achieved, share)} ({result.method})"),
        ("drop", f"{format_drop(result.drop, share)} (95% interval {low} to {high}{widened})"),
        ("budget", format_drop(result.allowed_drop, share) + deciding),
        ("certainty", None if result.certain else _doubt(result)),
    ]


def _doubt(result: QuantizeResult) -> str:
    enough = f"; about {result.samples_needed:,} would tell" if result.samples_needed else ""
    return f"too few samples to be sure, as the interval spans the budget{enough}"


def precision_counts(layers: Sequence[Layer]) -> str:
    counts = Counter(layer.precision for layer in layers).most_common()
    return ", ".join(f"{count} in {precision.upper()}" for precision, count in counts) or "none with weights"


def evaluated(result: EvaluateResult) -> Report:
    from ovdeploy.evaluation.budget import format_value

    value = format_value(result.value, result.is_share)
    return Report(result.to_dict(), plain(f"{result.model}: {result.metric} {value} on {result.samples:,} samples"))


def predicted(result: PredictResult) -> Report:
    rows = []
    for name, prediction in zip(result.inputs, result.predictions, strict=True):
        entries = [f"{label} {score:.1%}" for label, score in zip(prediction.labels, prediction.scores, strict=True)]
        if prediction.boxes is not None:
            places = (",".join(f"{edge:.0f}" for edge in box) for box in prediction.boxes)
            entries = [f"{entry} at {place}" for entry, place in zip(entries, places, strict=True)]
        rows.append(plain(f"{name}: ", "bold") + plain("; ".join(entries) or "nothing found", "not bold"))
    return Report(result.to_dict(), Group(*rows))


def benchmarked(result: BenchmarkResult) -> Report:
    headers = ("model", "device", "batch", "p50 ms", "p90 ms", "p99 ms", "samples/s", "speed-up", "size")
    rows = [
        (
            row.model,
            row.device,
            row.batch,
            *(milliseconds(value) for value in (row.latency_ms.p50, row.latency_ms.p90, row.latency_ms.p99)),
            f"{row.throughput:,.1f}",
            f"{row.speedup:.2f}×",
            file_size(row.size_bytes),
        )
        for row in result.results
    ]
    hardware = ", ".join(dict.fromkeys(row.device_name for row in result.results))
    footer = plain(f"{result.results[0].mode} mode, on {hardware}", "dim")
    return Report(result.to_dict(), Group(table(headers, rows, text_columns=2), footer))
