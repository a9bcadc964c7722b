"""Puts quantizer groups back to float, those first that buy the most accuracy for the least latency."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ovdeploy import journal
from ovdeploy.calibration.groups import CalibratedGraph, QuantizedGraph, QuantizerGroup
from ovdeploy.evaluation.budget import LimitReached
from ovdeploy.runtime.kernels import seconds_by_layer

if TYPE_CHECKING:
    from ovdeploy.calibration.search import Search

_MAX_PUT_BACK = 8
_NOTABLE_NOISE = 0.01
_NOTABLE_GAP = 3
_MEASURED_ALONE = 12
_MEASURED_CHUNKS = 6


class MixedPrecisionSearch:
    def __init__(self, base: QuantizedGraph, noise: Mapping[str, float], search: Search) -> None:
        self._base, self._noise, self._search = base, noise, search
        self._calibrated: CalibratedGraph = base.calibrated
        self._tried: dict[frozenset[str], bool] = {frozenset(): False}

    def graphs(self) -> Iterator[QuantizedGraph]:
        """Accepted candidates, each with more in float than the last, for as long as the caller rejects them."""
        order = keeping_some_int8(self._calibrated, (), noisiest(self._noise))
        if order and self._accepts(order):
            yield from self._offer(order)
        missed = len(order)
        others = [group for group in self._calibrated.groups if group.name not in order]
        sensitivity = measure_sensitivity(self._calibrated, others, self._noise, self._search)
        order += keeping_some_int8(self._calibrated, order, by_benefit(sensitivity, self._costs))
        step = 1
        while missed < len(order):
            count = min(missed + step, len(order))
            if self._accepts(order[:count]):
                count = self._shortest(order, missed, count)
                yield from self._offer(order[:count])
                step = 1
            else:
                step *= 2
            missed = count

    @functools.cached_property
    def _costs(self) -> dict[str, float]:
        return measure_costs(self._calibrated, self._search)

    def _shortest(self, order: list[str], missed: int, enough: int) -> int:
        with contextlib.suppress(LimitReached):
            while enough - missed > 1:
                middle = (missed + enough) // 2
                missed, enough = (missed, middle) if self._accepts(order[:middle]) else (middle, enough)
        return enough

    def _offer(self, groups: list[str]) -> Iterator[QuantizedGraph]:
        needed = set(groups)
        with contextlib.suppress(LimitReached):
            by_cost = sorted(groups, key=lambda name: -self._costs[name]) if len(groups) > 1 else []
            for name in by_cost[:_MAX_PUT_BACK]:
                if self._accepts(needed - {name}):
                    needed.remove(name)
        yield self._candidate(needed)
        # The caller rejected it, and now asks for more than any earlier trial had to show.
        self._tried = dict.fromkeys(self._tried, False)

    def _accepts(self, groups: Collection[str]) -> bool:
        key = frozenset(groups)
        if key not in self._tried:
            self._tried[key] = self._search.run(self._candidate(key)).accepted
        return self._tried[key]

    def _candidate(self, groups: Collection[str]) -> QuantizedGraph:
        layers = len(self._calibrated.int8_layers(())) - len(self._calibrated.int8_layers(groups))
        left = f"{layers} layer{'s' * (layers > 1)}" if layers else f"{len(groups)} activation{'s' * (len(groups) > 1)}"
        return QuantizedGraph(
            f"{self._base.title.removeprefix('plain ')}, {left} in float", self._calibrated, frozenset(groups)
        )


def noisiest(noise: Mapping[str, float]) -> list[str]:
    """The groups whose noise is several times that of all the rest, and enough to matter."""
    ranked = sorted(noise, key=noise.__getitem__, reverse=True)
    for count in range(max(len(ranked) // 4, 1) if len(ranked) > 1 else 0, 0, -1):
        last, next_largest = noise[ranked[count - 1]], noise[ranked[count]]
        if last >= _NOTABLE_NOISE and last >= _NOTABLE_GAP * next_largest:
            return ranked[:count]
    return []


def measure_sensitivity(
    calibrated: CalibratedGraph, groups: Sequence[QuantizerGroup], noise: Mapping[str, float], search: Search
) -> dict[str, float]:
    """The error in the model's outputs when only one group is quantized; such errors roughly add up.

    Local noise cannot tell how much a layer matters further on. The noisiest groups are therefore
    measured one by one, and the rest in chunks whose error is shared out by their noise.
    """
    names = sorted((group.name for group in groups), key=lambda name: noise.get(name, 1.0), reverse=True)
    rest = np.array_split(np.array(names[_MEASURED_ALONE:], object), _MEASURED_CHUNKS)
    chunks = [[name] for name in names[:_MEASURED_ALONE]] + [list(chunk) for chunk in rest if len(chunk)]
    everything, sensitivity = {group.name for group in calibrated.groups}, dict[str, float]()
    for chunk in journal.track(chunks, "Measuring each layer's effect on the outputs"):
        search.check_limits()
        error = search.evaluator.distance(search.compile(calibrated.build(everything - set(chunk)))).divergence
        weights = np.array([noise.get(name, 1.0) for name in chunk]) + 1e-12
        sensitivity |= dict(zip(chunk, (error * weights / weights.sum()).tolist(), strict=True))
    return sensitivity


def measure_costs(calibrated: CalibratedGraph, search: Search) -> dict[str, float]:
    """The seconds that each group adds to a call when it goes back to float."""
    layers = calibrated.int8_layers(())
    slow, fast = (seconds_by_layer(search.layer_times(calibrated, in_float=side), layers) for side in (True, False))
    # A group without layers still costs a conversion.
    floor = max(0.1 * sum(slow.values()) / max(len(calibrated.groups), 1), 1e-9)
    return {
        group.name: floor + sum(max(slow[layer] - fast[layer], 0) for layer in group.layers)
        for group in calibrated.groups
    }


def by_benefit(sensitivity: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    return sorted(sensitivity, key=lambda name: sensitivity[name] / costs[name], reverse=True)


def keeping_some_int8(calibrated: CalibratedGraph, reverted: Collection[str], order: Sequence[str]) -> list[str]:
    """`order` without the groups that would leave no layer in INT8."""
    kept: list[str] = []
    for name in order:
        if calibrated.int8_layers({*reverted, *kept, name}):
            kept.append(name)
    return kept
