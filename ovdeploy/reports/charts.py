"""The charts of a result, from its JSON, where a number that is not finite is None. charts.html draws them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ovdeploy.evaluation.formatting import format_drop, format_metric, format_value


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    # Its CSS class.
    role: str = "tried"
    label: str = ""
    tip: str = ""
    interval: tuple[float, float] | None = None
    label_on_left: bool = False


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    step: float
    is_share: bool

    @classmethod
    def over(cls, title: str, values: Sequence[float], *, is_share: bool = False, whole: bool = False) -> Axis:
        low, high = min(values), max(values)
        span = high - low or abs(high) / 50 or 1.0
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6), float(whole))
        return cls(title, low if low == 0 else low - span * 0.1, high + span * 0.15, step, is_share)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        scale, unit = (100, "%") if self.is_share else (1, "")
        digits = max(-math.floor(math.log10(self.step * scale) + 1e-9), 0)
        values = [n * self.step for n in range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)]
        style = f",.{digits}f" if digits <= 5 else ".3g"
        return [(v, format(v * scale, style) + unit) for v in values if not self.is_share or -1e-9 < v < 1 + 1e-9]

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True)
class Chart:
    across: Axis
    up: Axis
    points: Sequence[Point]
    # Without a front, the points are one curve.
    front: Sequence[Point] = ()
    # The budget's edge.
    limit: float | None = None
    higher_is_better: bool = True
    width: int = 880
    height: int = 340

    left: ClassVar = 80
    top: ClassVar = 12

    @property
    def right(self) -> int:
        return self.width - 16

    @property
    def bottom(self) -> int:
        return self.height - 46

    def x(self, value: float) -> float:
        return round(self.left + self.across.share(value) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        return round(self.bottom - self.up.share(value) * (self.bottom - self.top), 1)

    @property
    def path(self) -> str:
        """The curve, or else the front as stairs: the best that can be had in each time."""
        if not self.front:
            return "M" + "L".join(f"{self.x(point.x)} {self.y(point.y)}" for point in self.points)
        first, *rest = self.front
        stairs = "".join(f"H{self.x(point.x)}V{self.y(point.y)}" for point in rest)
        return f"M{self.x(first.x)} {self.y(first.y)}{stairs}H{self.right}"


def pareto_front(points: Sequence[Point], *, higher_is_better: bool = True) -> list[Point]:
    """The points that no other beats in both time and metric, fastest first."""
    sign, front = 1 if higher_is_better else -1, list[Point]()
    for point in sorted(points, key=lambda point: (point.x, -sign * point.y)):
        if not front or sign * point.y > sign * front[-1].y:
            front.append(point)
    return front


Step = Mapping[str, Any]
# Candidates further out than this many budgets sit at the chart's edge, so that the close ones can be told apart.
_BUDGETS_SHOWN = 5


def trade_off(step: Step) -> Chart | None:
    """Accuracy against latency."""
    if step.get("baseline") is None or step.get("achieved") is None:
        return None
    baseline, share, allowed = step["baseline"], step["is_share"], step["allowed_drop"]
    sign, by_throughput = 1 if step["higher_is_better"] else -1, step.get("mode") == "throughput"
    time = 1000 / step["throughput"] if by_throughput else step["latency_ms"]
    float_time = time * step["speedup"]

    def level(drop: float) -> float:
        return float(baseline - sign * drop)

    low, high = (None if bound is None else level(bound) for bound in step["drop_interval"])
    if low is None or high is None:
        interval = None
    else:
        interval = (min(max(low, 0), 1), min(max(high, 0), 1)) if share else (low, high)
    is_faster = time <= float_time
    role = "result" if step["met"] or allowed is None else "missed" if step["met"] is False else "unconfirmed"
    before, after = (format_value(value, share) for value in (baseline, step["achieved"]))
    ends = [
        Point(float_time, baseline, "float", f"float {before}", "The float model", label_on_left=not is_faster),
        Point(time, step["achieved"], role, f"result {after}", step["method"], interval, label_on_left=is_faster),
    ]
    scored = [c for c in step.get("candidates", ()) if None not in (c["drop"], c["speedup"])]
    # Each was timed beside the float model, so its speed-up holds even where the machine's load changed.
    tried = [
        Point(
            float_time / c["speedup"],
            level(c["drop"]),
            "tried" if c["accepted"] else "lossy",
            str(c["number"]),
            f"{c['title']}: drop {format_drop(c['drop'], share)}, {c['speedup']:.2f}×",
        )
        for c in scored
    ]
    limit = None if allowed is None else level(allowed)
    near = [p.y for p in tried if not allowed or abs(p.y - baseline) <= _BUDGETS_SHOWN * allowed]
    far = [level(_BUDGETS_SHOWN * allowed)] if len(near) < len(tried) else []
    levels = [baseline, step["achieved"], *(interval or ()), *near, *far, *([] if limit is None else [limit])]
    title = "milliseconds a sample, at full throughput" if by_throughput else "median latency, milliseconds"
    return Chart(
        Axis.over(title, [0, *(point.x for point in (*ends, *tried))]),
        Axis.over(format_metric(step["metric"]), levels, is_share=share),
        [*tried, *ends],
        # Candidates share their samples, and the verdict has others: a front across both would mislead.
        pareto_front(tried or ends, higher_is_better=sign > 0),
        limit,
        higher_is_better=sign > 0,
    )


def training_curves(step: Step) -> list[Chart]:
    history, charts = list(step.get("history") or ()), []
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
