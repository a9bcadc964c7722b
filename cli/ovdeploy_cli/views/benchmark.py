"""How timings are shown."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group

from ovdeploy_cli.rendering import Report, file_size, milliseconds, plain, table

if TYPE_CHECKING:
    from ovdeploy.workflows.benchmark import BenchmarkResult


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
