"""Finds the classes or columns that lose much more than the metric shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ovdeploy.evaluation.paired_scores import PairedScores, with_room
from ovdeploy.signature import Array
from ovdeploy.tasks.metrics import Parts

# The share of a class's samples that chance is taken to flip, where it has too few for an interval.
_CHANCE_OF_A_FLIP = 0.1


@dataclass(frozen=True)
class Harm:
    description: str
    loss: float
    is_clear: bool


def find_harm(scores: PairedScores, tolerance: float) -> list[Harm]:
    """Return the classes or columns that lose more than `tolerance` of their score, worst first.

    Each is tested at a level divided by their number, so that many classes do not mean many false alarms.
    """
    found = []
    for check, records in zip(scores.metric.checks, scores.checked, strict=False):
        sides = [check.parts(side) for side in records]
        size = max(int(side.part.max(initial=0)) for side in sides) + 1
        sums = [
            [np.bincount(side.part, values, size) for values in (side.numerator, side.denominator)] for side in sides
        ]
        with np.errstate(all="ignore"):
            before, after = (np.where(wholes > 0, parts / wholes, 0) for parts, wholes in sums)
        count = np.count_nonzero(sums[0][1])
        for part in np.flatnonzero((before - after > tolerance) & (sums[0][1] > 0)).tolist():
            old, new = (_by_group(side, part, scores) for side in sides)
            by_flips = _chance_of_flips(old[0], new[0]) * count if check.is_of_classes else 1.0
            is_clear = by_flips < 0.002 or _least_loss(old, new, 0.025 / count) > tolerance
            if is_clear or by_flips < 0.02:
                samples = len(np.unique(sides[0].sample[sides[0].part == part]))
                told = (
                    f"the {check.score_name} of {check.part_name(part)} falls from {before[part]:.0%} to "
                    f"{max(after[part], 0):.0%}"
                )
                found.append(Harm(f"{told}, on {samples:,} samples", before[part] - after[part], is_clear))
    return sorted(found, key=lambda harm: -harm.loss)


def _by_group(side: Parts, part: int, scores: PairedScores) -> Array:
    """Return the numerators and denominators of one class's or column's score, summed over each group of samples."""
    rows = side.part == part
    groups = scores.group_index[side.sample[rows]]
    return np.stack(
        [np.bincount(groups, values[rows], scores.group_count) for values in (side.numerator, side.denominator)]
    )


def _least_loss(old: Array, new: Array, tail: float) -> float:
    """Return a lower confidence bound on how far a class's or column's score has fallen, by the delta method.

    `old` and `new` are the two models' sums from `_by_group`, and `tail` is the probability that the bound is wrong.
    """
    from scipy.special import stdtrit

    loss = 0.0
    influence = np.zeros(old.shape[1])
    for sign, (parts, wholes) in ((1, old), (-1, new)):
        if total := wholes.sum():
            loss += sign * parts.sum() / total
            influence += sign * (parts - wholes * parts.sum() / total) / total
    if (count := np.count_nonzero(old[1] + new[1])) < 2:
        return -math.inf
    margin = math.sqrt(float(influence @ influence) * count / (count - 1)) * float(stdtrit(count - 1, 1 - tail))
    return loss - with_room(margin, NormalDist().inv_cdf(1 - tail), 1 / np.count_nonzero(old[1]))


def _chance_of_flips(old_hits: Array, new_hits: Array) -> float:
    """Return the p-value of a class's lost right answers: the probability that chance alone would lose as many.

    The arguments hold the class's right answers in each group of samples, under the float model and the candidate.
    """
    from scipy.special import bdtrc

    flips = np.count_nonzero(new_hits < old_hits / 2) - np.count_nonzero(old_hits < new_hits / 2)
    return float(bdtrc(flips - 1, np.count_nonzero(old_hits), _CHANCE_OF_A_FLIP)) if flips > 0 else 1.0


def summary_of(harms: Sequence[Harm]) -> tuple[str, ...]:
    """Describe the three worst harms, and count the rest."""
    told = [harm.description for harm in harms[:3]]
    if len(harms) > 3:
        told.append(f"{len(harms) - 3} more classes or columns are harmed")
    return tuple(told)
