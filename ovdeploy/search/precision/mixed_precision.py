"""Searches for the cheapest precision plan that the search samples accept."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ovdeploy.evaluation.limits import LimitReached
from ovdeploy.search.precision.judge import Judge
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.ranking import (
    Costs,
    Step,
    by_benefit,
    gains_of_steps,
    keeping_some_int8,
    measure_sensitivity,
    noisiest,
    plan_of,
)

# Before a graph is offered, at most so many of its steps are tried back in INT8.
_MAX_PUT_BACK = 4
# The steps are ranked at most so many times.
_MAX_RANKINGS = 2
# Steps have hardly helped if they leave more than this share of the output error.
_STALLED = 0.9


class MixedPrecisionSearch:
    """Moves groups of layers to dynamic INT8 or to float, those first that buy the most accuracy for their time.

    Args:
        base: The graph that missed, with every group in INT8.
        noise: The noise that each group is expected to add.
        judge: Runs the trials.
    """

    def __init__(self, base: QuantizedGraph, noise: Mapping[str, float], judge: Judge) -> None:
        self._base = base
        self._calibrated = base.calibrated
        self._noise = noise
        self._judge = judge
        # For each set of steps that was tried: whether it was accepted, and its output error.
        self._tried: dict[frozenset[Step], bool] = {frozenset(): False}
        self._errors: dict[frozenset[Step], float] = {}
        # The steps that were chosen by their groups' noise alone, and were not enough.
        self._suspects = set[Step]()

    def graphs(self) -> Iterator[QuantizedGraph]:
        """Yield graphs that the search samples accept, each with more layers moved out of INT8 than the one before."""
        order = keeping_some_int8(self._calibrated, (), [Step(name) for name in noisiest(self._noise)])
        if order and self._accepts(order):
            yield from self._offer(order)
        self._suspects = set(order)
        # So many steps, from the start of the order, are known not to be enough.
        missed = len(order)
        rankings = 0
        is_stalled = True
        while True:
            if is_stalled and rankings < _MAX_RANKINGS:
                order, gains = self._ranked(order[:missed])
                rankings += 1
            if missed == len(order):
                return
            # The error that is left after each number of steps.
            left = np.cumsum([0, *(gains.get(step, 0.0) for step in reversed(order))])[::-1]
            count = max(int(np.argmax(left <= left[missed] * self._judge.error_to_keep())), missed + 1)
            is_accepted = self._accepts(order[:count])
            # Steps that hardly cut the error show that the ranking has missed the group that matters.
            is_stalled = not is_accepted and missed > 0 and self._hardly_helped(order[:missed], order[:count])
            if is_accepted:
                taken = self._fewest(order, missed, count)
                order = taken + [step for step in order if step not in taken]
                count = len(taken)
                yield from self._offer(taken)
            missed = count

    def _ranked(self, taken: list[Step]) -> tuple[list[Step], dict[Step, float]]:
        """Rank the steps (moves of a group out of INT8) not in `taken`, by output error removed for time added.

        Return `taken` followed by those steps, best first, and a dict of the error that each of them removes.
        """
        calibrated = self._calibrated
        others = [group.name for group in calibrated.groups if Step(group.name) not in taken]
        gains = gains_of_steps(measure_sensitivity(calibrated, others, self._noise, self._judge), calibrated)
        gains = {step: gain for step, gain in gains.items() if step not in taken}
        return taken + keeping_some_int8(calibrated, taken, by_benefit(gains, self._costs.of_steps)), gains

    def _hardly_helped(self, before: list[Step], after: list[Step]) -> bool:
        """Return whether both lists of steps were tried, and the second left nearly all the error of the first."""
        return self._errors.get(frozenset(after), 0) > _STALLED * self._errors.get(frozenset(before), math.inf)

    @functools.cached_property
    def _costs(self) -> Costs:
        return Costs(self._calibrated, self._judge)

    def _fewest(self, order: list[Step], missed: int, enough: int) -> list[Step]:
        """Bisect for a short list of the steps in `order` that the judge accepts, and return it.

        The first `enough` steps are known to be accepted, and the first `missed` are known not to be.
        """
        start = missed
        with contextlib.suppress(LimitReached):
            while enough - missed > 1:
                middle = (missed + enough) // 2
                if not self._costs.are_notable(order[middle:enough]):
                    break
                if self._accepts(order[:middle]):
                    enough = middle
                else:
                    missed = middle
            # The step that matters may be ranked after many that do nothing.
            decisive = order[:start] + order[missed:enough]
            if (
                self._costs.are_notable(order[start:missed])
                and self._hardly_helped(order[:start], order[:missed])
                and self._accepts(decisive)
            ):
                return decisive
        return order[:enough]

    def _offer(self, steps: list[Step]) -> Iterator[QuantizedGraph]:
        """Yield the graph for these accepted steps, after dropping the costliest ones that prove unneeded."""
        needed = set(steps)
        with contextlib.suppress(LimitReached):
            by_cost = sorted(steps, key=lambda step: -self._costs.of_steps[step]) if len(steps) > 1 else []
            doubtful = [step for step in by_cost if step in self._suspects or self._costs.are_notable([step])]
            for step in doubtful[:_MAX_PUT_BACK]:
                if self._accepts(needed - {step}):
                    needed.remove(step)
        yield self._candidate(needed)
        # The caller rejected it, and now asks for more than any earlier trial had to show.
        self._tried = dict.fromkeys(self._tried, False)

    def _accepts(self, steps: Collection[Step]) -> bool:
        """Return whether the judge accepts the graph with these steps taken. Each set of steps has one trial."""
        key = frozenset(steps)
        if key not in self._tried:
            trial = self._judge.run(self._candidate(key))
            self._tried[key] = trial.accepted
            self._errors[key] = trial.divergence
        return self._tried[key]

    def _candidate(self, steps: Collection[Step]) -> QuantizedGraph:
        return dataclasses.replace(self._base, plan=plan_of(steps))
