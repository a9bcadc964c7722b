"""Takes quantizer groups to dynamic activations or to float, those first that buy the most accuracy for their time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ovdeploy import journal
from ovdeploy.calibration.groups import DYNAMIC, CalibratedGraph, QuantizedGraph
from ovdeploy.evaluation.limits import LimitReached
from ovdeploy.runtime.read_ahead import read_ahead

if TYPE_CHECKING:
    from ovdeploy.search.precision.search import Search

_MAX_PUT_BACK, _MAX_RANKINGS, _STALLED = 4, 2, 0.9
_COMPILERS = 2
_NOTABLE_NOISE, _NOTABLE_GAP = 0.05, 3
# The graph is measured in so many stretches. Those with a notable share of the error are halved, so many times.
_STRETCHES, _HALVINGS, _NOTABLE_SHARE = 6, 10, 0.08
# Dynamic activations are a step where they remove this share of a group's noise. They cost about this share of float.
_DYNAMIC_GAIN, _DYNAMIC_COST = 0.2, 0.15
# No trial is spent to win back less than this share of the INT8 model's time.
_WORTH_A_TRIAL = 0.03


class MixedPrecisionSearch:
    """A step is a group's name, which puts it in float, or that name and DYNAMIC."""

    def __init__(self, base: QuantizedGraph, noise: Mapping[str, float], search: Search) -> None:
        self._base, self._noise, self._search = base, noise, search
        self._calibrated: CalibratedGraph = base.calibrated
        self._tried: dict[frozenset[str], bool] = {frozenset(): False}
        self._errors: dict[frozenset[str], float] = {}
        # The groups that were chosen by their noise alone, and were not enough.
        self._suspects = set[str]()

    def graphs(self) -> Iterator[QuantizedGraph]:
        """Accepted candidates, each with more steps taken than the last, for as long as the caller rejects them."""
        calibrated, search = self._calibrated, self._search
        order = keeping_some_int8(calibrated, (), noisiest(self._noise))
        if order and self._accepts(order):
            yield from self._offer(order)
        missed, self._suspects = len(order), set(order)
        rankings, is_stalled = 0, True
        while True:
            if is_stalled and rankings < _MAX_RANKINGS:
                order, gains = self._ranked(order[:missed])
                rankings += 1
            if missed == len(order):
                return
            # The error that is left after each number of steps.
            left = np.cumsum([0, *(gains.get(step, 0.0) for step in reversed(order))])[::-1]
            count = max(int(np.argmax(left <= left[missed] * search.error_to_keep())), missed + 1)
            is_accepted = self._accepts(order[:count])
            # Steps that hardly cut the error show that the ranking has missed the group that matters.
            is_stalled = not is_accepted and missed > 0 and self._hardly_helped(order[:missed], order[:count])
            if is_accepted:
                taken = self._fewest(order, missed, count)
                order, count = taken + [step for step in order if step not in taken], len(taken)
                yield from self._offer(taken)
            missed = count

    def _ranked(self, taken: list[str]) -> tuple[list[str], dict[str, float]]:
        """All the steps, with the others in order after these; and the error that each of the others removes."""
        calibrated = self._calibrated
        others = [group.name for group in calibrated.groups if group.name not in taken]
        gains = with_dynamic_steps(measure_sensitivity(calibrated, others, self._noise, self._search), calibrated)
        gains = {step: gain for step, gain in gains.items() if step not in taken}
        return taken + keeping_some_int8(calibrated, taken, by_benefit(gains, self._costs.of_steps)), gains

    def _hardly_helped(self, before: list[str], after: list[str]) -> bool:
        return self._errors.get(frozenset(after), 0) > _STALLED * self._errors.get(frozenset(before), math.inf)

    @functools.cached_property
    def _costs(self) -> Costs:
        return Costs(self._calibrated, self._search)

    def _fewest(self, order: list[str], missed: int, enough: int) -> list[str]:
        """Of the first `enough` steps, those that are needed, as far as bisection finds."""
        start = missed
        with contextlib.suppress(LimitReached):
            while (middle := (missed + enough) // 2) > missed and self._costs.are_notable(order[middle:enough]):
                missed, enough = (missed, middle) if self._accepts(order[:middle]) else (middle, enough)
            # The step that matters may be ranked after many that do nothing.
            decisive = order[:start] + order[missed:enough]
            if (
                self._costs.are_notable(order[start:missed])
                and self._hardly_helped(order[:start], order[:missed])
                and self._accepts(decisive)
            ):
                return decisive
        return order[:enough]

    def _offer(self, steps: list[str]) -> Iterator[QuantizedGraph]:
        needed = set(steps)
        with contextlib.suppress(LimitReached):
            by_cost = sorted(steps, key=lambda name: -self._costs.of_steps[name]) if len(steps) > 1 else []
            doubtful = [name for name in by_cost if name in self._suspects or self._costs.are_notable([name])]
            for name in doubtful[:_MAX_PUT_BACK]:
                if self._accepts(needed - {name}):
                    needed.remove(name)
        yield self._candidate(needed)
        # The caller rejected it, and now asks for more than any earlier trial had to show.
        self._tried = dict.fromkeys(self._tried, False)

    def _accepts(self, steps: Collection[str]) -> bool:
        key = frozenset(steps)
        if key not in self._tried:
            trial = self._search.run(self._candidate(key))
            self._tried[key], self._errors[key] = trial.accepted, trial.divergence
        return self._tried[key]

    def _candidate(self, steps: Collection[str]) -> QuantizedGraph:
        def counted(count: int, noun: str, state: str) -> list[str]:
            return [f"{count} {noun}{'s' * (count > 1)} {state}"] * (count > 0)

        calibrated = self._calibrated
        layers = len(calibrated.int8_layers(())) - len(calibrated.int8_layers(steps))
        groups = sum(group.name in steps for group in calibrated.groups)
        dynamic = sum(len(group.layers) for group in calibrated.dynamic_groups(steps))
        parts = [
            self._base.title.removeprefix("plain "),
            *counted(dynamic, "layer", "with dynamic activations"),
            *(counted(layers, "layer", "in float") or counted(groups, "activation", "in float")),
        ]
        return QuantizedGraph(", ".join(parts), calibrated, frozenset(steps))


def noisiest(noise: Mapping[str, float]) -> list[str]:
    """The groups whose noise is several times that of all the rest, and enough to matter."""
    ranked = sorted(noise, key=noise.__getitem__, reverse=True)
    for count in range(max(len(ranked) // 4, 1) if len(ranked) > 1 else 0, 0, -1):
        last, next_largest = noise[ranked[count - 1]], noise[ranked[count]]
        if last >= _NOTABLE_NOISE and last >= _NOTABLE_GAP * next_largest:
            return ranked[:count]
    return []


def measure_sensitivity(
    calibrated: CalibratedGraph, names: Sequence[str], noise: Mapping[str, float], search: Search
) -> dict[str, float]:
    """The error in the model's outputs when only one group is quantized; such errors roughly add up.

    Local noise cannot tell how much a layer matters further on, and most of the error lies in a few groups. So
    stretches of the graph are measured, and the worst are halved. What is left is shared out by local noise.
    """
    everything = {group.name for group in calibrated.groups}

    def measured(stretch: Sequence[str], parts: int) -> dict[tuple[str, ...], float]:
        cut, found = [tuple(part) for part in np.array_split(np.array(stretch, object), parts) if len(part)], {}
        graphs = (calibrated.build(everything - set(part)) for part in cut)
        # Compiling takes longer than the few samples do, and uses one core.
        for part, engine in zip(cut, read_ahead(search.compile, graphs, _COMPILERS, lambda _: True), strict=True):
            search.check_limits()
            found[part] = search.evaluator.rough_distance(engine)
        return found

    with journal.progress("Measuring each layer's effect on the outputs"):
        errors = measured(names, _STRETCHES)
        for _ in range(_HALVINGS):
            worst = max((stretch for stretch in errors if len(stretch) > 1), key=errors.__getitem__, default=None)
            if worst is None or errors[worst] < _NOTABLE_SHARE * sum(errors.values()):
                break
            del errors[worst]
            errors |= measured(worst, 2)
    sensitivity = dict[str, float]()
    for stretch, error in errors.items():
        weights = np.array([noise.get(name, _NOTABLE_NOISE / 100) for name in stretch]) + 1e-12
        sensitivity |= dict(zip(stretch, (error * weights / weights.sum()).tolist(), strict=True))
    return sensitivity


def with_dynamic_steps(sensitivity: Mapping[str, float], calibrated: CalibratedGraph) -> dict[str, float]:
    """What each step removes of the error. Dynamic activations leave the weights' part of it for float to remove."""
    gains = dict(sensitivity)
    for name, share in calibrated.dynamic_gains.items():
        if name in gains and share >= _DYNAMIC_GAIN:
            gains[name + DYNAMIC], gains[name] = gains[name] * share, gains[name] * (1 - share)
    return gains


class Costs:
    """The estimated time that each step adds to a call."""

    def __init__(self, calibrated: CalibratedGraph, search: Search) -> None:
        in_float, in_int8 = search.cost(calibrated, in_float=True), search.cost(calibrated, in_float=False)
        layers = calibrated.int8_layers(())
        slow = {layer: in_float.kernels.get(layer, 0.0) for layer in layers}
        fast = {layer: in_int8.kernels.get(layer, 0.0) for layer in layers}
        self._total = in_int8.total
        # A group without layers still costs a conversion.
        floor = max(0.1 * math.fsum(slow.values()) / max(len(calibrated.groups), 1), 1e-9)
        self.of_steps: dict[str, float] = {}
        for group in calibrated.groups:
            added = sum(max(slow[layer] - fast[layer], 0) for layer in group.layers)
            self.of_steps |= {group.name: floor + added, group.name + DYNAMIC: floor + added * _DYNAMIC_COST}

    def are_notable(self, steps: Collection[str]) -> bool:
        return math.fsum(self.of_steps[step] for step in steps) >= _WORTH_A_TRIAL * self._total


def by_benefit(gains: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    return sorted(gains, key=lambda name: gains[name] / costs[name], reverse=True)


def keeping_some_int8(calibrated: CalibratedGraph, reverted: Collection[str], order: Sequence[str]) -> list[str]:
    """`order` without the groups that would leave no layer in INT8."""
    kept: list[str] = []
    for name in order:
        if calibrated.int8_layers({*reverted, *kept, name}):
            kept.append(name)
    return kept
