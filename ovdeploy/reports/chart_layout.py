"""Lays out a chart's axes and points in pixels, for charts.html to draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Point:
    """One point of a chart.

    Attributes:
        x: Its value along the horizontal axis.
        y: Its value along the vertical axis.
        role: Its CSS class.
        label: The text beside it.
        tip: The text that is shown under the pointer.
        interval: The two ends of its error bar.
        label_on_left: Whether the label goes to its left.
    """

    x: float
    y: float
    role: str = "tried"
    label: str = ""
    tip: str = ""
    interval: tuple[float, float] | None = None
    label_on_left: bool = False


@dataclass(frozen=True)
class Axis:
    """One axis of a chart.

    Attributes:
        title: The text beside it.
        low: The value at its start.
        high: The value at its end.
        step: The distance between two ticks.
        is_share: Whether its values are shares, which are shown as percentages.
    """

    title: str
    low: float
    high: float
    step: float
    is_share: bool

    @classmethod
    def over(cls, title: str, values: Sequence[float], *, is_share: bool = False, whole: bool = False) -> Axis:
        """Return an axis that covers the values with a margin, and has round ticks: integers only, if `whole`."""
        low, high = min(values), max(values)
        span = high - low or abs(high) / 50 or 1.0
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
        return cls(
            title=title,
            low=low if low == 0 else low - span * 0.1,
            high=high + span * 0.15,
            step=max(step, 1.0) if whole else step,
            is_share=is_share,
        )

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The value and the label of each tick."""
        scale, unit = (100, "%") if self.is_share else (1, "")
        digits = max(-math.floor(math.log10(self.step * scale) + 1e-9), 0)
        values = [n * self.step for n in range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)]
        style = f",.{digits}f" if digits <= 5 else ".3g"
        return [(v, format(v * scale, style) + unit) for v in values if not self.is_share or -1e-9 < v < 1 + 1e-9]

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1. A value outside it counts as at its end."""
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


@dataclass(frozen=True)
class Chart:
    """A chart of points, with either a curve through them or their Pareto front.

    Attributes:
        across: The horizontal axis.
        up: The vertical axis.
        points: The points to draw.
        front: The points that no other beats. Without any, all the points are one curve.
        limit: The value of the metric at the budget's edge.
        higher_is_better: Whether a higher metric is the better one.
        width: The width in pixels.
        height: The height in pixels.
    """

    across: Axis
    up: Axis
    points: Sequence[Point]
    front: Sequence[Point] = ()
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
        """Return the pixel column of a value on the horizontal axis."""
        return round(self.left + self.across.share(value) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        """Return the pixel row of a value on the vertical axis."""
        return round(self.bottom - self.up.share(value) * (self.bottom - self.top), 1)

    @property
    def path(self) -> str:
        """The SVG path of the chart's line: through all of its points, or along the Pareto front in steps if it has
        one.
        """
        if not self.front:
            return "M" + "L".join(f"{self.x(point.x)} {self.y(point.y)}" for point in self.points)
        first, *rest = self.front
        stairs = "".join(f"H{self.x(point.x)}V{self.y(point.y)}" for point in rest)
        return f"M{self.x(first.x)} {self.y(first.y)}{stairs}H{self.right}"


def pareto_front(points: Sequence[Point], *, higher_is_better: bool = True) -> list[Point]:
    """Return the points that no other beats in both time and metric, fastest first."""
    sign = 1 if higher_is_better else -1
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -sign * point.y)):
        if not front or sign * point.y > sign * front[-1].y:
            front.append(point)
    return front
