"""The kinds of evidence on a drop, and how their bounds narrow with more samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from ovdeploy.evaluation.paired_scores import PairedScores

BY_METRIC = "metric"
BY_MARGINS = "margins"
# More samples are not asked for beyond this multiple of those at hand: the drop is then at the budget's edge.
_MOST_TIMES_THE_SAMPLES = 100


@dataclass(frozen=True)
class Evidence:
    """An estimate of the true drop, with bounds that are each wrong at one error rate."""

    name: str
    estimate: float
    low: float
    high: float
    samples: int
    # The margin that would be left with no spread at all, for damage that is too rare to have been seen.
    room: float

    def margin_on(self, samples: int) -> float:
        """Return how far the upper bound would lie above the estimate, on so many samples like these."""
        room, variance = self._parts(self.high - self.estimate)
        times = samples / self.samples
        return room / times / 2 + math.sqrt((room / times / 2) ** 2 + variance / times)

    def samples_to_settle(self, allowed: float) -> int | None:
        """Return about how many samples would put the whole interval on one side of `allowed`."""
        gap = abs(allowed - self.estimate)
        room, variance = self._parts(
            self.high - self.estimate if self.estimate <= allowed else self.estimate - self.low
        )
        times = (variance + room * gap) / gap**2 if gap else math.inf
        return _round_up(self.samples * times) if 1 <= times <= _MOST_TIMES_THE_SAMPLES else None

    def _parts(self, margin: float) -> tuple[float, float]:
        """Split a margin into its room, which falls as 1/n, and the square of its spread, which does too."""
        room = min(self.room, margin)
        return room, margin * (margin - room)


def evidence_of(scores: PairedScores, tail: float) -> list[Evidence]:
    """Return the evidence of the metric itself, and then any that has less noise."""
    room = NormalDist().inv_cdf(1 - tail) ** 2 * scores.unseen_step if not scores.fault else math.nan
    found = [Evidence(BY_METRIC, scores.drop, *scores.interval(tail), len(scores), room)]
    if margins := scores.margins:
        low, high = margins.interval(tail)
        # An interval that left out the measured drop would claim more than the labels allow.
        low, high = min(low, scores.drop), max(high, scores.drop)
        found.append(Evidence(BY_MARGINS, margins.estimate, low, high, len(scores), room))
    return found


def best_evidence(kinds: Sequence[Evidence], allowed: float) -> Evidence:
    """Return the first kind that confirms the budget, or else the one that comes closest."""
    return next((kind for kind in kinds if kind.high <= allowed), None) or min(kinds, key=lambda kind: kind.high)


def _round_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)
