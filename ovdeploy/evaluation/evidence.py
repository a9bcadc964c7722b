"""The kinds of evidence on a drop, and how their bounds narrow with more samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from ovdeploy.evaluation.paired_scores import PairedScores

BY_METRIC = "metric"
BY_MARGINS = "margins"
# No more samples are asked for than this number, or this multiple of those at hand. Few users could find more.
_MOST_SAMPLES = 20_000
_MOST_TIMES_THE_SAMPLES = 10


@dataclass(frozen=True)
class Evidence:
    """An estimate of a model's true drop with its confidence interval, by the metric or by a classifier's margins."""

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
        """Return about how many samples would put the whole interval above or below the allowed drop.

        Return None if it is so already, or if that would take more samples than are worth asking for.
        """
        gap = abs(allowed - self.estimate)
        room, variance = self._parts(
            self.high - self.estimate if self.estimate <= allowed else self.estimate - self.low
        )
        times = (variance + room * gap) / gap**2 if gap else math.inf
        most_times = max(_MOST_TIMES_THE_SAMPLES, _MOST_SAMPLES / self.samples)
        return _round_up(self.samples * times) if 1 <= times <= most_times else None

    def _parts(self, margin: float) -> tuple[float, float]:
        """Split an interval's half-width into an allowance for unseen damage and a squared spread; both fall as 1/n."""
        room = min(self.room, margin)
        return room, margin * (margin - room)


def evidence_of(scores: PairedScores, tail: float) -> list[Evidence]:
    """Return the estimates of the drop with their intervals: by the metric, then by a classifier's margins if usable.

    `tail` is the probability that each bound is wrong.
    """
    room = NormalDist().inv_cdf(1 - tail) ** 2 * scores.unseen_step if not scores.fault else math.nan
    found = [Evidence(BY_METRIC, scores.drop, *scores.interval(tail), len(scores), room)]
    if margins := scores.margins:
        low, high = margins.interval(tail)
        # An interval that left out the measured drop would claim more than the labels allow.
        low, high = min(low, scores.drop), max(high, scores.drop)
        found.append(Evidence(BY_MARGINS, margins.estimate, low, high, len(scores), room))
    return found


def best_evidence(kinds: Sequence[Evidence], allowed: float) -> Evidence:
    """Return the first estimate whose upper bound is within `allowed`, or else the one with the lowest upper bound."""
    return next((kind for kind in kinds if kind.high <= allowed), None) or min(kinds, key=lambda kind: kind.high)


def _round_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)
