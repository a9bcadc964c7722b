"""A classifier's drop in top-1, estimated from its margins. docs/internals.md has the method.

By the labels, a changed answer counts as a whole loss or a whole gain, which is mostly noise: most changes are close
calls. Here it counts as what the labels of all close calls show such a change to cost on average.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.margins import TopClasses

_DRAWS = 8000
# The closest calls that the cost of a change is fitted on: so many for each changed answer, within these limits.
_CALLS_PER_CHANGE = 8
_LEAST_CALLS = 200
_MOST_CALLS = 1000
# Multiples of the sharpness that suits the typical margin of those calls. At the last, every change is a whole loss.
_SHARPNESSES = np.r_[np.geomspace(0.03, 20, 44), np.geomspace(26, 1000, 12)]
# How far the labels may go against the classes that the candidate favours, in logits.
_TILTS = np.sinh(np.linspace(-1, 1, 19) * math.asinh(15)) / 3
# The shares of labels that may be wrong at any margin. Without this, they would make a sure model look unsure.
_LABEL_NOISES = np.array([0.002, 0.008, 0.02, 0.04, 0.07, 0.12, 0.2, 0.3])
# The labels contradict the fit if they are this many standard errors worse where the candidate is nearest to changing.
_CONTRADICTION = 2.33
# Changes beyond this many are pooled for the draws, which bounds their memory.
_MOST_POOLS = 200


@dataclass(frozen=True)
class Contests:
    """Compares each sample's leader (the float model's top class) with its rival (the candidate's best other)."""

    leaders: Array
    rivals: Array
    # The leader's logit less the rival's, under the float model and under the candidate.
    margins: Array
    new_margins: Array
    # 1 where the leader is right, -1 where the rival is, and 0 where neither is.
    outcomes: Array
    is_changed: Array

    @classmethod
    def of(cls, pairs: Sequence[tuple[TopClasses, TopClasses]]) -> Contests:
        rows = []
        for before, after in pairs:
            leader = before.best
            rival = after.best_other_than(leader)
            outcome = (before.truth == leader) - (before.truth == rival)
            margins = before.lead(leader, rival), after.lead(leader, rival)
            rows.append((leader, rival, *margins, outcome, after.best != leader))
        return cls(*map(np.array, zip(*rows, strict=True)))

    def favour(self, seen: Array) -> Array:
        """Return, for each sample, the candidate's bias towards its rival class and against its leading class.

        The bias of a class is its mean shift in logits on the samples at the indices `seen`, without the sample's own,
        so that noise does not pass for a bias. The result is scaled to a root mean square of 1 on those samples.
        """
        seen = seen[np.isfinite(self.margins[seen]) & np.isfinite(self.new_margins[seen])]
        shifts, is_seen = np.zeros((2, len(self.margins)))
        shifts[seen] = self.margins[seen] - self.new_margins[seen]
        is_seen[seen] = 1
        classes = np.r_[self.rivals, self.leaders]
        totals = np.bincount(classes, np.r_[shifts, -shifts])
        counts = np.bincount(classes, np.r_[is_seen, is_seen])
        # One more sample with no shift keeps a class that is seldom seen near zero.
        for_rival = (totals[self.rivals] - shifts) / (counts[self.rivals] - is_seen + 1)
        for_leader = (totals[self.leaders] + shifts) / (counts[self.leaders] - is_seen + 1)
        favour = for_rival - for_leader
        size = math.sqrt(np.square(favour[seen]).mean()) if len(seen) else 0.0
        return np.asarray(favour / size if size else favour)


@dataclass(frozen=True)
class _Fit:
    """Weighted curves that predict from a logit margin how often the float model's top class is right."""

    sharpnesses: Array
    tilts: Array
    # One less twice the share of wrong labels.
    trust: Array
    weights: Array


class MarginEvidence:
    """Estimates a classifier's drop in top-1 from logit margins, with less noise than counting right answers has.

    A margin is the lead of the float model's top class over a rival class. The labels show how often the top class is
    right at each margin, and that gives the expected cost of each answer that the candidate changes.
    """

    def __init__(self, pairs: Sequence[tuple[TopClasses, TopClasses]], groups: Array) -> None:
        """Take the float model's and the candidate's top classes for each sample, and its group, counted from 0."""
        contests = self._contests = Contests.of(pairs)
        self._groups = groups
        self._sizes = np.bincount(groups)
        self._changes = np.flatnonzero(contests.is_changed & (contests.outcomes != 0))
        count = min(max(_CALLS_PER_CHANGE * len(self._changes), _LEAST_CALLS), _MOST_CALLS)
        closest = np.argsort(contests.margins, kind="stable")[:count]
        self._calls = closest[(contests.outcomes[closest] != 0) & np.isfinite(contests.margins[closest])]
        self._favour = contests.favour(closest)

    @property
    def estimate(self) -> float:
        """The expected drop in top-1: the fitted cost of all changed answers, divided by the number of samples."""
        return float(self._fit.weights @ self._costs.sum(1)) / len(self._groups)

    def interval(self, tail: float) -> tuple[float, float]:
        """Return bounds on the true drop, each of which is wrong with probability `tail`."""
        without_unseen, with_unseen = self._draws
        return float(np.quantile(without_unseen, tail)), float(np.quantile(with_unseen, 1 - tail))

    @functools.cached_property
    def is_contradicted(self) -> bool:
        """Whether the labels show this estimate to be too optimistic, so that it must not be used.

        They do if, where the candidate changes or nearly changes its answer, the float model is right clearly more
        often than the fitted curves predict.
        """
        if not len(self._changes) or not len(self._calls):
            return False
        contests = self._contests
        calls = self._calls
        fit = self._fit
        new_margins = contests.new_margins[calls].clip(-1e30, 1e30)
        fitted = (fit.weights * fit.trust) @ self._advantages(calls, fit.sharpnesses, fit.tilts)
        usual_shift = max(float(np.median(np.abs(new_margins - contests.margins[calls]))), 1e-12)
        nearness = (1 - np.tanh(new_margins / usual_shift / 2)) / 2
        excess = nearness @ (contests.outcomes[calls] - fitted)
        variance = np.square(nearness) @ (1 - np.square(fitted)) * self._calls_per_group
        return bool(excess > _CONTRADICTION * math.sqrt(variance))

    def _advantages(self, samples: Array, sharpnesses: Array, tilts: Array) -> Array:
        """Return a row for each curve: per sample, how much likelier the float model's class is than its rival."""
        logits = sharpnesses[:, None] * self._contests.margins[samples] + tilts[:, None] * self._favour[samples]
        return np.asarray(np.tanh(logits / 2))

    @functools.cached_property
    def _calls_per_group(self) -> float:
        """The effective group size (Kish) among the low-margin samples of the fit: so many of them count as one."""
        return max(float(np.square(np.bincount(self._groups[self._calls])).sum()) / max(len(self._calls), 1), 1.0)

    @functools.cached_property
    def _fit(self) -> _Fit:
        margins = self._contests.margins[self._calls]
        if not margins.any() or not len(self._changes):
            return _Fit(sharpnesses=np.array([1e30]), tilts=np.zeros(1), trust=np.ones(1), weights=np.ones(1))
        grid = np.meshgrid(_SHARPNESSES / np.median(margins[margins > 0]), _TILTS)
        sharpnesses, tilts = (axis.ravel() for axis in grid)
        leanings = self._advantages(self._calls, sharpnesses, tilts) * self._contests.outcomes[self._calls]
        trusts = 1 - 2 * _LABEL_NOISES
        logs = np.stack([np.log1p(trust * leanings).sum(1) for trust in trusts], 1)
        likelihoods = np.exp((logs - logs.max()) / self._calls_per_group)
        kept = likelihoods.sum(1) > 1e-6
        weights = likelihoods[kept].sum(1)
        return _Fit(sharpnesses[kept], tilts[kept], likelihoods[kept] @ trusts / weights, weights / weights.sum())

    @functools.cached_property
    def _costs(self) -> Array:
        """The top-1 that each changed answer is expected to lose, never below 0, with a row for each fitted curve."""
        return self._advantages(self._changes, self._fit.sharpnesses, self._fit.tilts).clip(0)

    @functools.cached_property
    def _draws(self) -> tuple[Array, Array]:
        """Two arrays of bootstrap draws of the true drop: as observed, and with one extra group of samples wholly lost.

        The draws are a Bayesian bootstrap over groups. The extra group stands for damage too rare to have been seen.
        With it, and changes that are whole losses, the upper bound is Clopper and Pearson's.
        """
        random = np.random.default_rng(0)
        changed_groups, places = np.unique(self._groups[self._changes], return_inverse=True)
        pool_of_group = np.arange(len(changed_groups)) % _MOST_POOLS
        pool_sizes = np.bincount(pool_of_group)
        costs = np.stack([np.bincount(pool_of_group[places], row, len(pool_sizes)) for row in self._costs])
        curves = random.choice(len(costs), _DRAWS, p=self._fit.weights)
        shares = random.gamma(pool_sizes, size=(_DRAWS, len(pool_sizes))) / pool_sizes
        lost = (shares * costs[curves]).sum(1)
        total = shares @ np.bincount(pool_of_group, self._sizes[changed_groups], len(pool_sizes))
        if others := len(self._sizes) - len(changed_groups):
            samples = len(self._groups) - self._sizes[changed_groups].sum()
            total = total + random.gamma(others, size=_DRAWS) * samples / others
        # A sample is likelier to come from a large group.
        unseen = random.exponential(size=_DRAWS) * np.square(self._sizes).sum() / len(self._groups)
        return lost / total, (lost + unseen) / (total + unseen)
