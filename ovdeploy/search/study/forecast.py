"""Predicts a model's drop from its output error, which a few samples measure far better than labels can.

On a few hundred labels, the drop of one model is mostly noise. But it grows in step with the output error, so all the
trials of a search estimate one ratio together, and the strongly pruned ones estimate it best.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The ratio of drop to error may drift by this share of itself while the error changes e-fold.
_DRIFT = 0.3
_TINY = 1e-12


@dataclass(frozen=True)
class Observation:
    """What the search samples showed of one model.

    Attributes:
        distance: The error in its outputs.
        drop: Its drop, as well as its own scores estimate that.
        standard_error: The standard error of `drop`.
        margin: How far a held-out test's bound would lie above its drop.
    """

    distance: float
    drop: float
    standard_error: float
    margin: float

    @property
    def is_usable(self) -> bool:
        """Whether all of its numbers are known."""
        return all(map(math.isfinite, (self.distance, self.drop, self.standard_error)))


class Forecast:
    """The drop that is expected of a model with a given output error.

    Args:
        observations: At least one model that was scored, with usable numbers.
        power: The drop grows as this power of the error. It is 1 where gains cancel losses, as they do against
            labels, and less where every change counts as a loss.
    """

    def __init__(self, observations: Sequence[Observation], power: float) -> None:
        ordered = sorted(observations, key=lambda one: one.distance)
        self._power = power
        self._distances = np.array([max(one.distance, _TINY) for one in ordered])
        self._margins = np.array([one.margin for one in ordered])
        sizes = self._distances**power
        self._ratios = np.array([one.drop for one in ordered]) / sizes
        self._variances = np.square(np.array([max(one.standard_error, _TINY) for one in ordered]) / sizes)
        self._usual_ratio = self._pooled(self._variances)

    def drop(self, distance: float) -> float:
        """Return the expected drop of a model with this output error. Models with a like error count the most."""
        distance = max(distance, _TINY)
        drifts = _DRIFT * self._usual_ratio * np.log(self._distances / distance)
        return float(self._pooled(self._variances + np.square(drifts)) * distance**self._power)

    def least_drop(self, distance: float) -> float:
        """Return the drop that such a model could have if the trials so far were unlucky: a standard error less."""
        drop = self.drop(distance)
        return max(drop - math.sqrt(self._variances.min()) * max(distance, _TINY) ** self._power, drop / 3)

    def margin(self, distance: float) -> float:
        """Return how far a held-out test's bound is expected to lie above the drop of such a model."""
        return float(np.interp(math.sqrt(distance), np.sqrt(self._distances), self._margins))

    def _pooled(self, variances: np.ndarray) -> float:
        """Return the weighted mean of the ratios. A model cannot gain from its error, so a gain is taken for noise."""
        weights = 1 / variances
        # The models share their samples, and so much of their noise: the best of them bounds the mean's error.
        return max(float(weights @ self._ratios / weights.sum()), math.sqrt(variances.min()) / 2)
