"""Makes the charts of a result from its JSON, in which a number that is not finite is None."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ovdeploy.evaluation.formatting import format_drop, format_metric, format_value
from ovdeploy.reports.chart_layout import Axis, Chart, Point, pareto_front

Step = Mapping[str, Any]
# Candidates further out than this many budgets sit at the chart's edge, so that the close ones can be told apart.
_BUDGETS_SHOWN = 5


def trade_off(step: Step) -> Chart | None:
    """Return the chart of accuracy against time for the float model, the result and the candidates.

    Return None for a step whose accuracy was not measured.
    """
    if step.get("baseline") is None or step.get("achieved") is None:
        return None
    baseline = step["baseline"]
    share = step["is_share"]
    allowed = step["allowed_drop"]
    sign = 1 if step["higher_is_better"] else -1
    by_throughput = step.get("mode") == "throughput"
    time = 1000 / step["throughput"] if by_throughput else step["latency_ms"]
    float_time = time * step["speedup"]

    def level(drop: float) -> float:
        """Return the value of the metric after this drop."""
        return float(baseline - sign * drop)

    low, high = (None if bound is None else level(bound) for bound in step["drop_interval"])
    if low is None or high is None:
        interval = None
    else:
        interval = (min(max(low, 0), 1), min(max(high, 0), 1)) if share else (low, high)
    is_faster = time <= float_time
    before, after = (format_value(value, share) for value in (baseline, step["achieved"]))
    ends = [
        Point(
            float_time,
            baseline,
            role="float",
            label=f"float {before}",
            tip=f"The float model, timed in {step['float_precision']}",
            label_on_left=not is_faster,
        ),
        Point(
            time,
            step["achieved"],
            role=_role_of(step),
            label=f"result {after}",
            tip=step["method"],
            interval=interval,
            label_on_left=is_faster,
        ),
    ]
    scored = [c for c in step.get("candidates", ()) if None not in (c["drop"], c["speedup"])]
    # Each was timed beside the float model, so its speed-up holds even where the machine's load changed.
    tried = [
        Point(
            float_time / c["speedup"],
            level(_likely_drop(c)),
            role="tried" if c["accepted"] else "lossy",
            label=str(c["number"]),
            tip=f"{c['title']}: drop {format_drop(_likely_drop(c), share)}, {c['speedup']:.2f}×",
        )
        for c in scored
    ]
    if outlook := step.get("outlook"):
        tip = f"A forecast for twice the budget: about {outlook['speedup']:.1f}×"
        tried.append(Point(float_time / outlook["speedup"], level(outlook["drop"]), role="lossy", label="?", tip=tip))
    limit = None if allowed is None else level(allowed)
    near = [p.y for p in tried if not allowed or abs(p.y - baseline) <= _BUDGETS_SHOWN * allowed]
    far = [level(_BUDGETS_SHOWN * allowed)] if len(near) < len(tried) else []
    levels = [baseline, step["achieved"], *(interval or ()), *near, *far, *([] if limit is None else [limit])]
    title = "milliseconds a sample, at full throughput" if by_throughput else "mean latency, milliseconds"
    return Chart(
        across=Axis.over(title, [0, *(point.x for point in (*ends, *tried))]),
        up=Axis.over(format_metric(step["metric"]), levels, is_share=share),
        points=[*tried, *ends],
        # Candidates share their samples, and the verdict has others: a front across both would mislead.
        front=pareto_front(tried or ends, higher_is_better=sign > 0),
        limit=limit,
        higher_is_better=sign > 0,
    )


def _likely_drop(candidate: Step) -> float:
    """Return the drop that the search expected of a candidate, or else the one that it measured."""
    expected = candidate.get("expected_drop")
    return float(candidate["drop"] if expected is None else expected)


def _role_of(step: Step) -> str:
    """Return the CSS class of the result's point, which shows the verdict."""
    if step["met"] or step["allowed_drop"] is None:
        return "result"
    return "missed" if step["met"] is False else "unconfirmed"


def training_curves(step: Step) -> list[Chart]:
    """Return the charts of the loss and the metric at each epoch, or none for a step without training."""
    history = list(step.get("history") or ())
    charts = []
    for key, title in (("loss", "training loss"), ("metric", f"{step['metric']} on the search samples")):
        rows = [row for row in history if row[key] is not None]
        share = key == "metric" and step["is_share"]
        points = [Point(r["epoch"], r[key], tip=f"epoch {r['epoch']}: {format_value(r[key], share)}") for r in rows]
        if points and history[-1]["epoch"]:
            across = Axis.over("epoch", [0, history[-1]["epoch"]], whole=True)
            up = Axis.over(title, [point.y for point in points], is_share=share)
            charts.append(Chart(across, up, points, width=430, height=260))
    return charts


def benchmark_chart(rows: Sequence[Mapping[str, Any]]) -> Chart | None:
    """Return the chart of accuracy against latency for a benchmark's rows, or None unless one metric scored them."""
    scored = {n: row for n, row in enumerate(rows, 1) if row["accuracy"] and row["accuracy"]["value"] is not None}
    if len({row["accuracy"]["metric"] for row in scored.values()}) != 1:
        return None
    points = [
        Point(row["latency_ms"]["p50"] / row["batch"], row["accuracy"]["value"], label=str(number), tip=row["model"])
        for number, row in scored.items()
    ]
    accuracy = next(iter(scored.values()))["accuracy"]
    return Chart(
        across=Axis.over("median latency, milliseconds a sample", [0, *(point.x for point in points)]),
        up=Axis.over(format_metric(accuracy["metric"]), [point.y for point in points], is_share=accuracy["is_share"]),
        points=points,
        front=pareto_front(points, higher_is_better=accuracy["higher_is_better"]),
        higher_is_better=accuracy["higher_is_better"],
    )
