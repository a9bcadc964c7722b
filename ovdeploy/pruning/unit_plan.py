"""Decides how many heads and neurons each layer keeps, so that the time is saved where it costs the least error."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.graph.units import UnitLayer
from ovdeploy.pruning.unit_order import UnitOrder
from ovdeploy.signature import Array

# INT8 kernels work best on widths that are a multiple of this.
_KERNEL_WIDTH = 64
# A narrow layer has smaller steps, so that it has at least so many.
_LEAST_STEPS = 8


@dataclass(frozen=True)
class LayerCost:
    """A layer's share of the model's time.

    Attributes:
        fixed: What it takes as long as it has any unit.
        shrinking: What goes with its units, in equal parts.
    """

    fixed: float
    shrinking: float


@dataclass(frozen=True)
class UnitPlan:
    """How many units each layer keeps.

    Attributes:
        kept: The number for each layer, in running order.
        saved: The share of the model's time that this saves.
        error: The divergence of the answers that it is expected to cause.
    """

    kept: tuple[int, ...]
    saved: float
    error: float


@dataclass(frozen=True, order=True)
class _Cut:
    """One step of one layer: it goes down to `kept` units, at a `price` in error for the time saved."""

    price: float
    layer: int
    removed: int
    saved: float
    error: float


def unit_plans(layers: Sequence[UnitLayer], orders: Sequence[UnitOrder], costs: Sequence[LayerCost]) -> list[UnitPlan]:
    """Return ever smaller plans, from the whole model on. Each has the least error for the time that it saves."""
    cuts = sorted(itertools.chain.from_iterable(map(_cuts, itertools.count(), layers, orders, costs)))
    kept = [layer.count for layer in layers]
    plans = [UnitPlan(tuple(kept), saved=0.0, error=0.0)]
    for cut in cuts:
        kept[cut.layer] = layers[cut.layer].count - cut.removed
        plans.append(UnitPlan(tuple(kept), plans[-1].saved + cut.saved, plans[-1].error + cut.error))
    return plans


def _cuts(number: int, layer: UnitLayer, order: UnitOrder, cost: LayerCost) -> Iterator[_Cut]:
    """Yield a layer's steps at rising prices. Widths that a further step makes up for are passed over."""
    removed = layer.count - _widths(layer)
    saved = cost.shrinking * removed / layer.count + cost.fixed * (removed == layer.count)
    errors = order.errors[removed]
    place = 0
    price = 0.0
    while place < len(removed) - 1 and saved[-1] > saved[place]:
        prices = (errors[place + 1 :] - errors[place]) / np.maximum(saved[place + 1 :] - saved[place], 1e-12)
        ahead = place + 1 + int(prices.argmin())
        # Rounding must not put a later step of the layer before an earlier one.
        price = max(price, float(prices.min()))
        yield _Cut(price, number, int(removed[ahead]), saved[ahead] - saved[place], errors[ahead] - errors[place])
        place = ahead


def _widths(layer: UnitLayer) -> Array:
    """Return the numbers of units that the layer may keep, from all down to none."""
    step = _KERNEL_WIDTH if layer.kind == "neurons" else 1
    while step > 1 and layer.count < step * _LEAST_STEPS:
        step //= 2
    return np.array([layer.count, *reversed(range(0, layer.count, step))])
