"""Puts sites back to float until a candidate is accepted, then returns to INT8 those that were not needed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping

from ovdeploy.calibration import ranking
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.calibration.trials import Candidate, OutOfTrials, Trials

_MAX_PUT_BACK = 8


class Reverter:
    def __init__(self, base: Candidate, noise: Mapping[str, float], trials: Trials) -> None:
        self._base, self._noise, self._trials = base, noise, trials
        self._calibrated: Calibrated = base.calibrated
        self._tried: dict[frozenset[str], bool] = {frozenset(): False}

    def picks(self) -> Iterator[Candidate]:
        """Accepted candidates, each more careful than the last, for as long as the caller rejects them."""
        order = ranking.keeping_some_int8(self._calibrated, (), ranking.standouts(self._noise))
        if order and self._accepts(order):
            yield from self._offer(order)
        missed = len(order)
        others = [site for site in self._calibrated.sites if site.name not in order]
        damage = ranking.measure_damage(self._calibrated, others, self._noise, self._trials)
        order += ranking.keeping_some_int8(self._calibrated, order, ranking.by_benefit(damage, self._costs))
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
        return ranking.measure_costs(self._calibrated, self._trials)

    def _shortest(self, order: list[str], missed: int, enough: int) -> int:
        with contextlib.suppress(OutOfTrials):
            while enough - missed > 1:
                middle = (missed + enough) // 2
                missed, enough = (missed, middle) if self._accepts(order[:middle]) else (middle, enough)
        return enough

    def _offer(self, sites: list[str]) -> Iterator[Candidate]:
        needed = set(sites)
        with contextlib.suppress(OutOfTrials):
            by_cost = sorted(sites, key=lambda name: -self._costs[name]) if len(sites) > 1 else []
            for name in by_cost[:_MAX_PUT_BACK]:
                if self._accepts(needed - {name}):
                    needed.remove(name)
        yield self._candidate(needed)
        # The caller rejected it, and now asks for more than any earlier trial had to show.
        self._tried = dict.fromkeys(self._tried, False)

    def _accepts(self, sites: Collection[str]) -> bool:
        key = frozenset(sites)
        if key not in self._tried:
            self._tried[key] = self._trials.run(self._candidate(key)).accepted
        return self._tried[key]

    def _candidate(self, sites: Collection[str]) -> Candidate:
        layers = len(self._calibrated.int8_layers(())) - len(self._calibrated.int8_layers(sites))
        left = f"{layers} layer{'s' * (layers > 1)}" if layers else f"{len(sites)} activation{'s' * (len(sites) > 1)}"
        return Candidate(
            f"{self._base.title.removeprefix('plain ')}, {left} in float", self._calibrated, frozenset(sites)
        )
