"""Orders a layer's heads or neurons by how well the others can stand in for them.

This is the optimal brain surgeon (Hassibi and Stork, 1993) for groups of inputs, with each error weighed by its effect
on the model's answers, in Kronecker-factored form (Martens and Grosse, 2015).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ovdeploy.signature import Array

# The large matrices are updated about so many times. In between, units are chosen among a few candidates.
_ROUNDS = 10
# Among those, the scores are worked out anew about so many times.
_STEPS_PER_ROUND = 12


@dataclass(frozen=True)
class UnitOrder:
    """The order in which a layer's units go, and what their loss is expected to cost.

    Attributes:
        units: The units' numbers, the first to go first.
        errors: The divergence of the answers when the first 0, 1, 2 and more of them are gone, up to all.
    """

    units: Array
    errors: Array

    def kept(self, count: int) -> list[int]:
        """Return the numbers of the `count` units that go last, in rising order."""
        return sorted(self.units[len(self.units) - count :].tolist())


def order_units(covariance: Tensor, effects: Tensor, width: int, emphasis: Tensor) -> UnitOrder:
    """Remove the cheapest unit again and again, correcting the others' weights each time, and return that order.

    Args:
        covariance: The covariance of the layer's inputs, damped so that it can be inverted.
        effects: The layer's weights, with a row for each input, scaled so that a squared output is a divergence.
        width: How many neighbouring inputs make one unit.
        emphasis: A factor on each unit's error.
    """
    spreads = covariance.diagonal().sqrt()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance / spreads / spreads[:, None]))
    effects = effects * spreads[:, None]
    left = torch.arange(len(emphasis))
    per_round = max(len(left) // _ROUNDS, 1)
    units = []
    errors = []
    while len(left):
        scores = _scores(inverse, effects, width) * emphasis[left]
        candidates = scores.argsort(stable=True)[: 2 * per_round]
        rows = _rows_of(candidates, width)
        among = inverse.index_select(0, rows).index_select(1, rows)
        chosen, costs = _cheapest(among, effects[rows], width, emphasis[left[candidates]], per_round)
        gone = candidates[chosen]
        units.append(left[gone])
        errors.append(costs)
        inverse, effects, stay = _without(inverse, effects, gone, width)
        left = left[stay]
    return UnitOrder(torch.cat(units).numpy(), np.r_[0.0, torch.cat(errors).clamp(min=0).cumsum(0).numpy()])


def _cheapest(inverse: Tensor, effects: Tensor, width: int, emphasis: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Remove `count` of these units, a few at a time, and return their places and the error that each added."""
    left = torch.arange(len(emphasis))
    per_step = max(count // _STEPS_PER_ROUND, 1)
    last = max(len(left) - count, 0)
    places = []
    errors = []
    while len(left) > last:
        scores = _scores(inverse, effects, width) * emphasis[left]
        gone = scores.argsort(stable=True)[: min(per_step, len(left) - last)]
        places.append(left[gone])
        errors.append(scores[gone])
        inverse, effects, stay = _without(inverse, effects, gone, width)
        left = left[stay]
    return torch.cat(places), torch.cat(errors)


def _scores(inverse: Tensor, effects: Tensor, width: int) -> Tensor:
    """Return the error that removing each unit alone would add, once the other weights are corrected."""
    if width == 1:
        return effects.square().sum(1) / inverse.diagonal()
    count = len(inverse) // width
    blocks = inverse.reshape(count, width, count, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    own = effects.reshape(count, width, -1)
    scores: Tensor = (own * torch.linalg.solve(blocks, own)).sum((1, 2))
    return scores


def _without(inverse: Tensor, effects: Tensor, gone: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inverse covariance and the corrected weights without the units `gone`, and the places of the rest."""
    stays = torch.ones(len(inverse) // width, dtype=torch.bool)
    stays[gone] = False
    stay = stays.nonzero()[:, 0]
    gone_rows = _rows_of(gone, width)
    rows = _rows_of(stay, width)
    of_gone = inverse.index_select(0, gone_rows)
    with_rest = of_gone.index_select(1, rows)
    shares = with_rest.T @ torch.linalg.inv(of_gone.index_select(1, gone_rows))
    smaller = inverse.index_select(0, rows).index_select(1, rows).addmm_(shares, with_rest, alpha=-1)
    return smaller, effects.index_select(0, rows).addmm_(shares, effects[gone_rows], alpha=-1), stay


def _rows_of(units: Tensor, width: int) -> Tensor:
    return (units[:, None] * width + torch.arange(width)).reshape(-1)
