"""Ranks the moves of groups of layers out of INT8, by the output error that each removes for the time that it adds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ovdeploy import journal
from ovdeploy.calibration.backend import CalibratedGraph
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, Scheme
from ovdeploy.runtime.read_ahead import read_ahead
from ovdeploy.search.precision.judge import Judge

# So many graphs are compiled at once.
_COMPILERS = 2
# A group stands out if its noise is this share of its signal...
_NOTABLE_NOISE = 0.05
# ...and this multiple of the noise of the next group.
_NOTABLE_GAP = 3
# The graph is first measured in so many stretches.
_STRETCHES = 6
# The worst stretch is halved at most so many times...
_HALVINGS = 10
# ...and only while it has this share of the error.
_NOTABLE_SHARE = 0.08
# Dynamic INT8 is a step where it removes this share of a group's noise.
_DYNAMIC_GAIN = 0.2
# It adds about this share of the time that float would add.
_DYNAMIC_COST = 0.15
# No trial is spent to win back less than this share of the INT8 model's time.
_WORTH_A_TRIAL = 0.03


class Step(NamedTuple):
    """The move of one group of layers from INT8 to a more exact scheme."""

    group: str
    scheme: Scheme = Scheme.FLOAT


def plan_of(steps: Collection[Step]) -> PrecisionPlan:
    """Return the plan that takes all these steps. A group with both a dynamic and a float step ends in float."""
    schemes = {step.group: step.scheme for step in steps}
    schemes.update({step.group: Scheme.FLOAT for step in steps if step.scheme is Scheme.FLOAT})
    return PrecisionPlan(schemes)


def noisiest(noise: Mapping[str, float]) -> list[str]:
    """Return the groups whose noise is several times that of all the rest, and large enough to matter."""
    if len(noise) < 2:
        return []
    ranked = sorted(noise, key=noise.__getitem__, reverse=True)
    for count in range(max(len(ranked) // 4, 1), 0, -1):
        last = noise[ranked[count - 1]]
        next_largest = noise[ranked[count]]
        if last >= _NOTABLE_NOISE and last >= _NOTABLE_GAP * next_largest:
            return ranked[:count]
    return []


def measure_sensitivity(
    calibrated: CalibratedGraph, names: Sequence[str], noise: Mapping[str, float], judge: Judge
) -> dict[str, float]:
    """Return, for each named group, the error in the model's outputs when only that group is quantized.

    Such errors roughly add up. Local noise cannot tell how much a layer matters further on, and most of the error
    lies in a few groups. So stretches of the graph are measured, and the worst are halved. Within a stretch, the
    error is shared out by local noise.
    """
    with journal.progress("Measuring each layer's effect on the outputs"):
        errors = _measure_stretches(calibrated, names, _STRETCHES, judge)
        for _ in range(_HALVINGS):
            worst = max((stretch for stretch in errors if len(stretch) > 1), key=errors.__getitem__, default=None)
            if worst is None or errors[worst] < _NOTABLE_SHARE * sum(errors.values()):
                break
            del errors[worst]
            errors |= _measure_stretches(calibrated, worst, 2, judge)
    sensitivity = dict[str, float]()
    for stretch, error in errors.items():
        weights = np.array([noise.get(name, _NOTABLE_NOISE / 100) for name in stretch]) + 1e-12
        sensitivity |= dict(zip(stretch, (error * weights / weights.sum()).tolist(), strict=True))
    return sensitivity


def _measure_stretches(
    calibrated: CalibratedGraph, names: Sequence[str], count: int, judge: Judge
) -> dict[tuple[str, ...], float]:
    """Split the named groups into `count` consecutive runs, and return each run's output error if it alone is INT8."""
    everything = {group.name for group in calibrated.groups}
    stretches = [tuple(part) for part in np.array_split(np.array(names, object), count) if len(part)]
    graphs = (calibrated.build(PrecisionPlan.with_float(everything - set(stretch))) for stretch in stretches)
    # Compiling takes longer than the few samples do, and uses one core.
    engines = read_ahead(judge.backend.compile, graphs, _COMPILERS, lambda _: True)
    errors = {}
    for stretch, engine in zip(stretches, engines, strict=True):
        judge.check_limits()
        errors[stretch] = judge.evaluator.rough_distance(engine)
    return errors


def gains_of_steps(sensitivity: Mapping[str, float], calibrated: CalibratedGraph) -> dict[Step, float]:
    """Return the output error that each step removes.

    Where a group has a dynamic step, its float step is credited only with the error that the dynamic one leaves.
    """
    gains = {Step(name): error for name, error in sensitivity.items()}
    for name, share in calibrated.dynamic_gains.items():
        if name in sensitivity and share >= _DYNAMIC_GAIN:
            gains[Step(name, Scheme.DYNAMIC_INT8)] = sensitivity[name] * share
            gains[Step(name)] = sensitivity[name] * (1 - share)
    return gains


class Costs:
    """Estimates the time that moving each group of layers out of INT8 adds to a call. `of_steps` holds it by `Step`."""

    def __init__(self, calibrated: CalibratedGraph, judge: Judge) -> None:
        in_float = judge.backend.cost(calibrated, in_float=True)
        in_int8 = judge.backend.cost(calibrated, in_float=False)
        layers = ALL_INT8.int8_layers(calibrated.groups)
        slow = {layer: in_float.kernels.get(layer, 0.0) for layer in layers}
        fast = {layer: in_int8.kernels.get(layer, 0.0) for layer in layers}
        self._total = in_int8.total
        # A group without layers still costs a conversion.
        floor = max(0.1 * math.fsum(slow.values()) / max(len(calibrated.groups), 1), 1e-9)
        self.of_steps: dict[Step, float] = {}
        for group in calibrated.groups:
            added = sum(max(slow[layer] - fast[layer], 0) for layer in group.layers)
            self.of_steps[Step(group.name)] = floor + added
            self.of_steps[Step(group.name, Scheme.DYNAMIC_INT8)] = floor + added * _DYNAMIC_COST

    def are_notable(self, steps: Collection[Step]) -> bool:
        """Return whether these steps together add enough time that it is worth a trial to do without them."""
        return math.fsum(self.of_steps[step] for step in steps) >= _WORTH_A_TRIAL * self._total


def by_benefit(gains: Mapping[Step, float], costs: Mapping[Step, float]) -> list[Step]:
    """Return the steps in order, beginning with the one that removes the most error for its time."""
    return sorted(gains, key=lambda step: gains[step] / costs[step], reverse=True)


def keeping_some_int8(calibrated: CalibratedGraph, taken: Collection[Step], order: Sequence[Step]) -> list[Step]:
    """Return `order` without the steps that, after `taken` and those before them, would leave no layer in INT8."""
    kept: list[Step] = []
    for step in order:
        if plan_of([*taken, *kept, step]).int8_layers(calibrated.groups):
            kept.append(step)
    return kept
