"""A benchmark's accuracy against its latency, from its JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ovdeploy.evaluation.budget import format_metric
from ovdeploy.reports.charts import Axis, Chart, Point, pareto_front


def benchmark_chart(rows: Sequence[Mapping[str, Any]]) -> Chart | None:
    """None unless rows were scored, all by one metric."""
    scored = {n: row for n, row in enumerate(rows, 1) if row["accuracy"] and row["accuracy"]["value"] is not None}
    if len({row["accuracy"]["metric"] for row in scored.values()}) != 1:
        return None
    points = [
        Point(row["latency_ms"]["p50"] / row["batch"], row["accuracy"]["value"], "tried", str(number), row["model"])
        for number, row in scored.items()
    ]
    accuracy = next(iter(scored.values()))["accuracy"]
    return Chart(
        Axis.over("median latency, milliseconds a sample", [0, *(point.x for point in points)]),
        Axis.over(format_metric(accuracy["metric"]), [point.y for point in points], is_share=accuracy["is_share"]),
        points,
        pareto_front(points, higher_is_better=accuracy["higher_is_better"]),
        higher_is_better=accuracy["higher_is_better"],
    )
