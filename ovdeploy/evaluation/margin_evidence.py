"""A classifier's drop in top-1, estimated from its margins. docs/verdict.md has the method and its error rate.

By the labels, a changed answer counts as a whole loss or a whole gain, which is mostly noise: most changes are close
calls. Here it counts as what the labels of all close calls show such a change to cost on average.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.margins import TopClasses, cost_of_change

_DRAWS = 8000
# The closest calls that the cost of a change is fitted on: so many for each changed answer, within these limits.
_CALLS_PER_CHANGE, _LEAST_CALLS, _MOST_CALLS = 8, 200, 4000
# Multiples of the sharpness that suits the typical margin of those calls. At the last, every change is a whole loss.
_SHARPNESSES = np.geomspace(0.03, 1000, 90)
# The shares of labels that may be wrong at any margin. Without this, they would make a sure model look unsure.
_LABEL_NOISES = np.array([0.001, 0.003, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3])
# The labels contradict the fit if they are this many standard errors worse where the candidate is nearest to changing.
_CONTRADICTION = 1.28
# Changes beyond this many are pooled at random for the draws, which bounds their memory.
_MOST_WEIGHTS = 200


class MarginEvidence:
    """What the float model's margins, fitted to the labels, say of the drop."""

    def __init__(self, pairs: Sequence[tuple[TopClasses, TopClasses]], groups: Array) -> None:
        """`pairs` has the float model's top classes and the candidate's for each sample; `groups` counts from 0."""
        rows = []
        for before, after in pairs:
            rival = after.best_other_than(before.best)
            outcome = (before.truth == before.best) - (before.truth == rival)
            margins = before.lead(before.best, rival), after.lead(before.best, rival)
            rows.append((*margins, outcome, after.best != before.best))
        # An outcome is 1 where the float model's class is right, -1 where its rival is, and 0 where neither is.
        self._margins, self._new_margins, self._outcomes, changed = np.array(rows, np.float64).T
        self._groups, self._sizes = groups, np.bincount(groups)
        self._changes = np.flatnonzero((changed > 0) & (self._outcomes != 0))
        count = min(max(_CALLS_PER_CHANGE * len(self._changes), _LEAST_CALLS), _MOST_CALLS)
        closest = np.argsort(self._margins, kind="stable")[:count]
        self._calls = closest[(self._outcomes[closest] != 0) & np.isfinite(self._margins[closest])]

    @property
    def estimate(self) -> float:
        """The expected drop."""
        sharpnesses, _, weights = self._fit
        return float(self._costs(sharpnesses).sum(1) @ weights.sum(1)) / len(self._margins)

    def interval(self, tail: float) -> tuple[float, float]:
        """Return bounds on the true drop, each of which is wrong with probability `tail`."""
        without_unseen, with_unseen = self._draws
        return float(np.quantile(without_unseen, tail)), float(np.quantile(with_unseen, 1 - tail))

    @functools.cached_property
    def is_contradicted(self) -> bool:
        """Whether the candidate leans against the float model just where the labels say that it is right.

        That happens when a candidate favours a class that the data has less of than the float model expects.
        """
        margins, new_margins = self._margins[self._calls], self._new_margins[self._calls].clip(-1e30, 1e30)
        if not len(self._changes) or not len(margins):
            return False
        sharpnesses, noises, weights = self._fit
        fitted = (weights @ (1 - 2 * noises)) @ cost_of_change(margins, sharpnesses[:, None])
        usual_shift = max(float(np.median(np.abs(new_margins - margins))), 1e-12)
        nearness = (1 - np.tanh(new_margins / usual_shift / 2)) / 2
        excess = nearness @ (self._outcomes[self._calls] - fitted)
        variance = np.square(nearness) @ (1 - np.square(fitted)) * self._calls_per_group
        return bool(excess > _CONTRADICTION * math.sqrt(variance))

    @functools.cached_property
    def _calls_per_group(self) -> float:
        """How many of the close calls count as one, if those of a group all go the same way (Kish)."""
        return max(float(np.square(np.bincount(self._groups[self._calls])).sum()) / max(len(self._calls), 1), 1.0)

    @functools.cached_property
    def _fit(self) -> tuple[Array, Array, Array]:
        """The sharpnesses, the label noises, and how likely each pair of them is after seeing the close calls."""
        margins, outcomes = self._margins[self._calls], self._outcomes[self._calls]
        if not margins.any():
            return np.array([1e30]), _LABEL_NOISES[:1], np.ones((1, 1))
        sharpnesses = _SHARPNESSES / np.median(margins[margins > 0])
        leanings = cost_of_change(margins, sharpnesses[:, None]) * outcomes
        logs = np.stack([np.log1p((1 - 2 * noise) * leanings).sum(1) for noise in _LABEL_NOISES], 1)
        weights = np.exp((logs - logs.max()) / self._calls_per_group)
        return sharpnesses, _LABEL_NOISES, weights / weights.sum()

    def _costs(self, sharpnesses: Array) -> Array:
        """Return a row for each sharpness, with the cost of each changed answer."""
        return cost_of_change(self._margins[self._changes], sharpnesses[:, None])

    @functools.cached_property
    def _draws(self) -> tuple[Array, Array]:
        """Plausible true drops, by the Bayesian bootstrap over groups; and the same with one more group that is lost.

        That group stands for damage too rare to have been seen. With it, and changes that are whole losses, the upper
        bound is Clopper and Pearson's.
        """
        random = np.random.default_rng(0)
        sharpnesses, _, weights = self._fit
        changed_groups, places = np.unique(self._groups[self._changes], return_inverse=True)
        pool_of_group = np.arange(len(changed_groups)) % _MOST_WEIGHTS
        pool_sizes = np.bincount(pool_of_group)
        costs = np.stack([np.bincount(pool_of_group[places], row, len(pool_sizes)) for row in self._costs(sharpnesses)])
        drawn = random.choice(len(sharpnesses), _DRAWS, p=weights.sum(1))
        shares = random.gamma(pool_sizes, size=(_DRAWS, len(pool_sizes))) / pool_sizes
        lost = (shares * costs[drawn]).sum(1)
        total = shares @ np.bincount(pool_of_group, self._sizes[changed_groups], len(pool_sizes))
        if others := len(self._sizes) - len(changed_groups):
            samples = len(self._groups) - self._sizes[changed_groups].sum()
            total = total + random.gamma(others, size=_DRAWS) * samples / others
        # A sample is likelier to come from a large group.
        unseen = random.exponential(size=_DRAWS) * np.square(self._sizes).sum() / len(self._groups)
        return lost / total, (lost + unseen) / (total + unseen)
