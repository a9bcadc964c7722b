"""The views that commands share: tables, verdicts and the HTML report. Text goes through `plain`, never as markup."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

import ovdeploy
from ovdeploy.errors import InputError, ParityError, first_few
from ovdeploy.results import jsonable

if TYPE_CHECKING:
    from ovdeploy.compression.gate import GateResult
    from ovdeploy.compression.results import QuantizeResult
    from ovdeploy.evaluation.budget import Verdict
    from ovdeploy.parity import Parity
    from ovdeploy.runtime.kernels import Layer
    from ovdeploy.signature import Signature
    from ovdeploy.tasks.changes import Changes

_IN_BOTH = "BF16 on CPUs that have it, and FP32 on others; the verdict covers both"


@dataclass(frozen=True)
class Rendered:
    """A result as data for --json, and as a view for the terminal."""

    data: dict[str, Any]
    view: RenderableType
    missed: bool = False
    unconfirmed: bool = False


def plain(value: object, style: str = "") -> Text:
    """Return `value` as literal text, with control characters made visible."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(value)), style)


def facts(title: object, rows: Iterable[tuple[str, object]], style: str = "bold") -> RenderableType:
    """Return a heading over a list of named values. A value of None is left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        if value is not None:
            grid.add_row(plain(f"  {name}"), plain(value))
    return Group(plain(title, style), grid)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> Table:
    """Return a table whose first `text_columns` are aligned left, and whose numbers after them are aligned right."""
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(headers):
        grid.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    return grid


def file_size(size: int) -> str:
    """Format a number of bytes in kB or MB."""
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def milliseconds(value: float) -> str:
    """Format a time in milliseconds, with fewer decimals the longer it is."""
    if value < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 100 else f"{value:,.0f}"


def render_mismatch(error: ParityError) -> Rendered:
    """Show by how much a converted model's outputs differ from the original's."""
    return Rendered({"bundle": None, "route": None, "parity": jsonable(error.parity)}, parity_table(error.parity))


def parity_table(parity: Parity) -> RenderableType:
    """Return a table of each output's worst error, and the error that it is allowed."""
    rows = [(o.name, o.case, f"{o.error:.3g}", f"{o.tolerance:.3g}") for o in parity.outputs]
    return table(("output", "worst input", "error", "allowed"), rows, text_columns=2)


def tensor_rows(signature: Signature) -> Sequence[tuple[str, object]]:
    """Return a row for each of a model's inputs, limits and outputs."""
    sides = {"input": signature.inputs, "limit": signature.limits, "output": signature.outputs}
    return [(side, item) for side, items in sides.items() for item in items]


def parity_line(step: Mapping[str, Any]) -> str:
    """Say in one line how closely an export matched the original model."""
    parity = step["parity"]
    return f"largest error {parity['max_abs_error']:.2g} on {parity['inputs_checked']} inputs (route: {step['route']})"


def render_verdict(
    result: QuantizeResult, done: str = "Quantized", more: Sequence[tuple[str, object]] = ()
) -> Rendered:
    """Show a compressed model's verdict, size and speed. `done` starts the title, and `more` adds rows."""
    timing = f"{milliseconds(result.latency_ms)} ms, from {milliseconds(result.float_latency_ms)} ms"
    default = f"the float model in {result.float_precision}"
    where = f"on {result.device}" if result.backend == "openvino" else "under ONNX Runtime, against OpenVINO"
    stored = Counter(layer.weights for layer in result.layers).most_common()
    weights = ", ".join(f"{count} with {kind.upper()} weights" for kind, count in stored)
    rows = [
        *(verdict_rows(result, result.method) if result.metric else []),
        ("faster", result.faster_unconfirmed and f"{result.faster_unconfirmed}, which more samples might confirm"),
        *more,
        ("size", f"{file_size(result.size_bytes)}, from {file_size(result.float_size_bytes)}"),
        ("speed-up", f"{result.speedup:.2f}× {default} ({timing}, {where})"),
        ("cascade", _cascade(result)),
        ("layers", weights if result.precision.endswith("-weights") else precision_counts(result.layers)),
        ("in float", None if result.precision == "fp32" else first_few(result.float_layers) or "none"),
        *(
            (f"{tower} tower", "stays in float, since the data has nothing to judge it on")
            for tower in result.float_towers
        ),
        ("float parts", _IN_BOTH if len(result.inference_precisions) > 1 else None),
        ("checkpoint", getattr(result, "checkpoint", None)),
    ]
    title, style = {
        True: (f"{done} {result.bundle}: the budget is met", "bold green"),
        None: (f"{done} {result.bundle}: {why_not_met(result)}", "bold yellow"),
        False: ("The budget is missed; the best result was:", "bold red"),
    }[result.met]
    if result.not_faster:
        title = f"No faster than {default} ({result.speedup:.2f}×). {title}"
        style = "bold yellow"
    return Rendered(result.to_dict(), facts(title, rows, style), unconfirmed=result.is_unconfirmed)


def _cascade(result: QuantizeResult) -> str | None:
    """Say where a cascade's inputs left, and how long its worst case takes. It is None for any other model."""
    from ovdeploy.runtime.cascade_speed import shares_in_words

    if result.cascade is None:
        return None
    worst_case = milliseconds(result.cascade.worst_case_ms)
    return f"answered by {shares_in_words(result.cascade.shares)}; {worst_case} ms if no input leaves early"


def why_not_met(verdict: Verdict) -> str:
    """Return a phrase that says why a budget is neither met nor missed: not measured, or not confirmed and why."""
    from ovdeploy.evaluation.formatting import format_drop

    if not verdict.is_unconfirmed:
        return "its accuracy is not measured"
    if not math.isfinite(verdict.drop_bound):
        return "the budget is not confirmed, as these samples set no limit on the drop"
    most = f"the drop could be up to {format_drop(verdict.drop_bound, verdict.is_share)}"
    if verdict.drop_bound <= verdict.allowed_drop:
        return f"the budget is not confirmed: {most}, but {verdict.doubts[0]}"
    return f"the budget is not confirmed, as {most}"


def verdict_rows(
    result: QuantizeResult | GateResult, judged: str, original: str = "the float model"
) -> list[tuple[str, object]]:
    """Return the rows that give the metric, the drop and the budget, and how certain the verdict is.

    `judged` names the model that the verdict is on, and `original` the one that its drop counts from.
    """
    from ovdeploy.evaluation.formatting import format_change, format_drop, format_evidence, format_metric, format_value

    share = result.is_share
    low, high = (format_drop(bound, share).removesuffix(" points") for bound in result.drop_interval)
    widened = f", widened for {result.looks} held-out tests" if result.looks > 1 else ""
    grouped = f" in {result.groups:,} groups" if result.groups < result.samples else ""
    metric = format_metric(result.metric or "", original)
    bound_note = ", for the measured drop alone"
    if result.budget.needs_bound:
        most = format_drop(result.drop_bound, share)
        bound_note = f"; at {result.confidence * 100:g}% confidence the drop is at most {most}"
    return [
        ("metric", f"{metric}, on {result.samples:,} held-out samples{grouped}"),
        ("baseline", format_value(result.baseline, share)),
        ("result", f"{format_value(result.achieved, share)} ({judged})"),
        ("drop", f"{format_drop(result.drop, share)} (95% interval {low} to {high}{widened})"),
        ("change", None if share else format_change(result.baseline, result.achieved)),
        (
            "budget",
            format_drop(result.allowed_drop, share) + bound_note,
        ),
        ("evidence", format_evidence(result.evidence, original)),
        *figure_rows(result.changes),
        ("rejected", "; ".join(result.faults) or None),
        ("in doubt", "; ".join(result.doubts) or None),
        ("certainty", None if result.certain else _uncertainty(result)),
    ]


def figure_rows(changes: Changes | None) -> list[tuple[str, object]]:
    """Return a (name, formatted value) row for each summary number in `changes`, which compares two models' answers."""
    figures = changes.figures if changes else None
    return [(name.replace("_", " "), f"{value:.4f}") for name, value in (figures or {}).items()]


def _uncertainty(result: Verdict) -> str:
    """Say why a verdict is not certain, and how many samples would settle it."""
    if result.is_unconfirmed and result.allowed_drop == 0 and not result.samples_needed:
        return "only a clear gain can confirm a budget of 0; --confidence 0.5 judges by the measured drop alone"
    if result.samples_needed:
        return f"too few held-out samples to be sure; about {result.samples_needed:,} are needed"
    if result.doubts:
        return "too few held-out samples to be sure"
    return "the drop is too near the budget for more samples to settle it soon"


def precision_counts(layers: Sequence[Layer]) -> str:
    """Count the layers in each precision, as in "20 in INT8, 2 in FP32"."""
    counts = Counter(layer.precision for layer in layers).most_common()
    return ", ".join(f"{count} in {precision.upper()}" for precision, count in counts) or "none with weights"


@dataclass(frozen=True)
class HtmlReport:
    """Whether a command writes an HTML report, and to which file if the user named one."""

    file: str | None = None
    wanted: bool = True

    @classmethod
    def take_from(cls, options: dict[str, Any], bundle: str | None = None, *, by_default: bool = True) -> HtmlReport:
        """Pop --report and --no-report from `options`, and return the `HtmlReport` that they ask for.

        With neither flag, `by_default` decides. Raise InputError if both are given, or if the named file cannot be
        written or lies inside the output `bundle`.
        """
        file = options.pop("report", None)
        disabled = options.pop("no_report", False)
        if disabled and file is not None:
            raise InputError("--report and --no-report contradict each other; give one.")
        # Under torchrun, only rank 0 writes it.
        if disabled or os.environ.get("RANK", "0") != "0":
            return cls(wanted=False)
        if file is not None:
            from ovdeploy.api.report import check_report

            check_report(file, bundle)
        return cls(file, by_default or file is not None)

    def write(self, result: Any, rendered: Rendered) -> Rendered:
        """Write the report if it is wanted, and add its path to `rendered`."""
        from ovdeploy import journal

        path = None
        try:
            path = str(ovdeploy.report(result, output=self.file)) if self.wanted else None
        except (InputError, OSError) as error:
            journal.warn(f"The result is unaffected, but its report was not written: {error}")
        view = Group(rendered.view, plain(f"Report: {path}")) if path else rendered.view
        return dataclasses.replace(rendered, data=rendered.data | {"report": path}, view=view)
