"""The `benchmark` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType

import ovdeploy
from ovdeploy.settings.benchmarking import BenchmarkSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of
from ovdeploy_cli.rendering import HtmlReport, Rendered, file_size, milliseconds, plain, table
from ovdeploy_cli.running import command

if TYPE_CHECKING:
    from ovdeploy.benchmarking.results import BenchmarkResult, Measurement, Tuning

    Columns = dict[str, Callable[[Measurement], object]]

_MODULES_SHOWN = 15
_UNKNOWN = "-"
_AFTER_PREVIEW = "\nAccuracy was not measured. 'ovdeploy quantize MODEL --data PATH' makes a model, and judges it."
_SETTINGS: Columns = {
    "on": lambda row: row.device if row.backend == "openvino" else row.backend,
    "batch": lambda row: row.batch,
    "streams": lambda row: row.streams or _UNKNOWN,
    "threads": lambda row: row.threads or _UNKNOWN,
}
_OPTIONS: Groups = {
    shared.COMMON: [
        *options_of(BenchmarkSettings, "device", "mode"),
        shared.DATA.with_help("Time on these samples, and also measure accuracy."),
        option(BenchmarkSettings, "preview"),
        shared.OUTPUT.with_help("Write the results to a .json or .csv file.", metavar="FILE"),
    ],
    "Measurement": [
        *options_of(BenchmarkSettings, "baseline", "seconds"),
        shared.METRIC,
        *options_of(BenchmarkSettings, "profile", "tune"),
    ],
    "Sweeps (every combination is timed)": options_of(BenchmarkSettings, "batch", "streams", "threads"),
    "Limits": options_of(BenchmarkSettings, "max_latency", "min_throughput"),
    "Runtime": [shared.INFERENCE_PRECISION, *shared.BACKEND],
    **shared.READING,
    **shared.EXPORT,
    shared.OUTPUT_GROUP: [shared.REPORT.with_help("Write an HTML report.")],
}


@command(_OPTIONS)
def benchmark(
    models: Annotated[list[str] | None, typer.Argument(help=shared.MODEL_HELP)] = None, **options: Any
) -> Rendered:
    """Measure the latency and throughput of models, in alternating rounds.

    ovdeploy benchmark model.ov model.int8.ov
    ovdeploy benchmark model.ov --preview
    ovdeploy benchmark model.int8.ov --mode throughput --batch 1,8
    """
    report = HtmlReport.take_from(options, by_default=False)
    result = ovdeploy.benchmark(*models or (), **options)
    return report.write(result, render_benchmark(result, is_preview=bool(options.get("preview"))))


def render_benchmark(result: BenchmarkResult, *, is_preview: bool = False) -> Rendered:
    """Show a table of speeds and a table of costs, followed by any profiles, tunings and missed limits."""
    rows = result.results
    own = [row for row in rows if row.backend == rows[0].backend]
    # A setting gets a column only if it differs between rows; the footer has the others.
    varied = {name: cell for name, cell in _SETTINGS.items() if name == "on" or len(set(map(cell, own))) > 1}
    names: Columns = {"model": lambda row: row.model, **varied}
    speeds: Columns = {
        "p50 ms": lambda row: milliseconds(row.latency_ms.p50),
        "p90": lambda row: milliseconds(row.latency_ms.p90),
        "p99": lambda row: milliseconds(row.latency_ms.p99),
        "spread": lambda row: f"±{row.spread:.0%}",
        "samples/s": lambda row: f"{row.throughput:,.1f}",
        "speed-up": lambda row: "1×" if row is rows[0] else _speedup(row),
    }
    costs: Columns = {
        "ran in": lambda row: row.kernel_precision or row.inference_precision or row.precision,
        "load ms": lambda row: _whole(row.load_cold_ms),
        "cached": lambda row: _whole(row.load_cached_ms),
        "1st call": lambda row: milliseconds(row.first_inference_ms) if row.first_inference_ms else _UNKNOWN,
        "memory": lambda row: f"{row.peak_memory_bytes / 1e6:,.0f} MB" if row.peak_memory_bytes else _UNKNOWN,
        "size": lambda row: file_size(row.size_bytes),
    }
    if metrics := dict.fromkeys(row.accuracy.metric for row in rows if row.accuracy):
        costs["/".join(metrics)] = _accuracy
    if is_preview:
        brief = {name: (speeds | costs)[name] for name in ("p50 ms", "speed-up", "ran in", "size")}
        parts = [_table(rows, names | brief), plain(_AFTER_PREVIEW)]
    else:
        parts = [_table(rows, names | speeds), plain(""), _table(rows, names | costs), plain("")]
    if cascades := [row for row in rows if row.cascade]:
        parts += [_cascades(cascades, names), plain("")]
    parts += [plain(line, "dim") for line in _footer(rows, own[0], varied)]
    parts += [part for row in rows if row.profile for part in _profile(row, names)]
    parts += [part for tuning in result.tunings for part in _tuning(tuning)]
    parts += [plain(f"Missed: {failure}", "bold red") for failure in result.failures]
    return Rendered(result.to_dict(), Group(*parts), missed=not result.met)


def _table(rows: Sequence[Measurement], columns: Columns) -> RenderableType:
    return table(list(columns), ([cell(row) for cell in columns.values()] for row in rows), text_columns=2)


def _cascades(rows: Sequence[Measurement], names: Columns) -> RenderableType:
    """Return a table of each cascade's mean time, its worst case, and the share that each of its stages answered."""
    from ovdeploy.runtime.cascade_speed import shares_in_words

    columns: Columns = {
        "mean ms": lambda row: milliseconds(row.mean_ms),
        "worst case": lambda row: milliseconds(row.cascade.worst_case_ms) if row.cascade else _UNKNOWN,
        "answered by": lambda row: shares_in_words(row.cascade.shares) if row.cascade else _UNKNOWN,
    }
    return _table(rows, names | columns)


def _speedup(row: Measurement) -> str:
    """Format a row's speed-up with its interval."""
    low, high = row.speedup_interval
    return f"{row.speedup:.2f}× ({low:.2f}–{high:.2f})"


def _whole(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:,.0f}"


def _accuracy(row: Measurement) -> str:
    from ovdeploy.evaluation.formatting import format_value

    return format_value(row.accuracy.value, row.accuracy.is_share) if row.accuracy else _UNKNOWN


def _footer(rows: Sequence[Measurement], first: Measurement, varied: Columns) -> Iterator[str]:
    """Yield the lines under the tables: the settings that all rows share, and how to read the rows."""
    shared = [f"{name} {cell(first)}" for name, cell in _SETTINGS.items() if name not in varied]
    tuned = dict.fromkeys(row.model for row in rows if row.tuned)
    hardware = ", ".join(dict.fromkeys(row.device_name for row in rows))
    yield f"{', '.join([f'{first.mode} mode', *shared])}, on {hardware}"
    if tuned:
        yield f"With tuned settings: {', '.join(tuned)}"
    for row in {row.backend: row for row in rows if row.backend != "openvino"}.values():
        threads = f", with {row.threads} thread(s)" if row.threads and "threads" not in varied else ""
        yield f"{row.backend} runs one call at a time on the {row.device}{threads}"
    if len(rows) > 1:
        ran_in = rows[0].kernel_precision or rows[0].inference_precision or rows[0].precision
        yield f"The speed-up is relative to the first row, which ran in {ran_in.upper()}, with its 95% interval"


def _profile(row: Measurement, names: Columns) -> Iterator[RenderableType]:
    """Yield a heading, and a table of the modules in which one row's time went."""
    shown = row.profile[:_MODULES_SHOWN]
    rest = row.profile[_MODULES_SHOWN:]
    lines = [
        (m.module, "+".join(m.kernels), m.precision, milliseconds(m.milliseconds), f"{m.share:.1%}") for m in shown
    ]
    if rest:
        time = sum(m.milliseconds for m in rest)
        share = sum(m.share for m in rest)
        lines.append((f"{len(rest)} more, in --json", "", "", milliseconds(time), f"{share:.1%}"))
    settings = ", ".join(f"{name} {cell(row)}" for name, cell in names.items() if name != "model")
    yield plain(f"\nTime by module: {row.model}, {settings}", "bold")
    yield table(("module", "kernels", "precision", "ms", "share"), lines, text_columns=3)


def _tuning(tuning: Tuning) -> Iterator[RenderableType]:
    """Yield a heading, a table of the settings that tuning tried, and which of them it kept."""
    lines = []
    for one in tuning.candidates:
        role = "chosen" if one is tuning.chosen else "default" if one is tuning.candidates[0] else ""
        pinning = {True: "on", False: "off", None: _UNKNOWN}[one.pinning]
        lines.append((role, one.streams or _UNKNOWN, one.threads or _UNKNOWN, pinning, f"{one.throughput:,.1f}"))
    yield plain(f"\nTuning: {tuning.model} on {tuning.device}, {tuning.mode} mode, batch {tuning.batch}", "bold")
    yield table(("", "streams", "threads", "pinning", "samples/s"), lines)
    if tuning.chosen:
        yield plain(
            f"{tuning.speedup:.2f}× as fast as the default when re-measured. Predictor now uses it on this hardware."
        )
    else:
        yield plain("Nothing was clearly faster than the default, so Predictor keeps it.")
