"""Estimates the top-1 that a classifier loses by letting its drafts answer.

A draft looks at the input anew. So where it is sure and the float model is not, it is often the one that is right, and
a changed answer costs far less than the float model's margin alone would say. The labels show how much its opinion
counts. The few changes that a cautious cascade makes on the search samples are too noisy to go by, so each input that
leaves counts by its risk instead.
"""

from __future__ import annotations

import numpy as np

from ovdeploy.evaluation.margin_evidence import Contests
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.signature import Array
from ovdeploy.transforms.cascading.shortcuts import Route

# The shares that a draft's margin may have in the odds on the true class. It never counts for more than the model's.
_SAYS = np.linspace(0, 0.5, 11)
# Multiples of the sharpness that suits the float model's typical margin.
_SHARPNESSES = np.geomspace(0.1, 30, 32)
# The shares of labels that may be wrong at any margin.
_LABEL_NOISES = np.array([0.002, 0.008, 0.02, 0.04, 0.07, 0.12, 0.2])
# A changed answer costs at least this share of a right one, so that a budget also bounds how many answers change.
_LEAST_COST = 0.125
# The risks count as much as so many changed answers do, when those that are seen correct them.
_TRUST_IN_RISKS = 10
# With fewer changed answers than this, the labels cannot tell what one costs.
_LEAST_CHANGES = 5
# The base changes answers only on this share of the samples, the float model's closest calls.
_CLOSE_CALLS = 0.1


class SecondOpinions:
    """What changed answers cost, as a bold cascade shows it on the search samples.

    Args:
        route: A route on which nearly all samples leave early.
        scores: Its scores, with each sample's top classes and label.
    """

    def __init__(self, route: Route, scores: PairedScores) -> None:
        contests = Contests.of(scores.top_classes)
        leaves = route.leaves
        # A class that is not among a model's best few is infinitely far behind.
        farthest = max(_own_margins(scores, 0).max(), _own_margins(scores, 1).max(), 1e-6)
        margins = contests.margins[leaves].clip(-farthest, farthest)
        new_margins = contests.new_margins[leaves].clip(-farthest, farthest)
        # By how much the float model preferred its own class, wherever a draft chose another.
        self._margins_overruled = margins[contests.is_changed[leaves]]
        self._more_than_expected = (len(self._margins_overruled) + _TRUST_IN_RISKS) / (
            route.risks.sum() + _TRUST_IN_RISKS
        )
        typical = max(float(np.median(_own_margins(scores, 0))), 1e-6)
        self._sharpnesses, self._says = (axis.reshape(-1, 1) for axis in np.meshgrid(_SHARPNESSES / typical, _SAYS))
        leanings = self._advantages(margins, new_margins) * contests.outcomes[leaves]
        logs = np.stack([np.log1p((1 - 2 * noise) * leanings).sum(1) for noise in _LABEL_NOISES])
        likelihoods = np.exp(logs - logs.max()).sum(0)
        self._weights = likelihoods / likelihoods.sum()
        self._draft_margins = np.geomspace(typical / 100, farthest + typical, 40)
        self._costs = [self._cost_at(margin) for margin in self._draft_margins]

    @staticmethod
    def can_judge(route: Route, scores: PairedScores) -> bool:
        """Return whether these are a classifier's scores by its labels, with enough changed answers to learn from."""
        if scores.fault or len(scores.top_classes) != len(route.stages):
            return False
        is_changed = np.array([before.best != after.best for before, after in scores.top_classes])
        return int(np.count_nonzero(is_changed & route.leaves)) >= _LEAST_CHANGES

    def drop(self, route: Route, scores: PairedScores, of_base: float) -> float:
        """Return the expected drop of a cascade with this route and these scores, whose base alone loses `of_base`."""
        costs = np.interp(_own_margins(scores, 1), self._draft_margins, self._costs)
        margins = _own_margins(scores, 0)
        close_calls = margins <= np.quantile(margins, _CLOSE_CALLS)
        # The base makes none of its mistakes on the inputs that leave.
        left_to_base = 1 - route.leaves[close_calls].mean()
        return float(self._more_than_expected * (route.risks * costs).mean() + left_to_base * of_base)

    def _cost_at(self, draft_margin: float) -> float:
        """Return the mean loss of a changed answer, of which the draft is sure by this margin."""
        advantages = self._advantages(self._margins_overruled, np.array(-draft_margin))
        return max(float(self._weights @ advantages.mean(1)), _LEAST_COST)

    def _advantages(self, margins: Array, new_margins: Array) -> Array:
        """Return a row for each curve: how much likelier the float model's class is than its rival, at both margins."""
        return np.asarray(np.tanh(self._sharpnesses * ((1 - self._says) * margins + self._says * new_margins) / 2))


def _own_margins(scores: PairedScores, side: int) -> Array:
    """Return each sample's gap between its two best logits: under the float model for side 0, and else the cascade."""
    return np.array([pair[side].logits[0] - pair[side].logits[1] for pair in scores.top_classes])
