"""Measures what the mean time of a cascade does not show: where its inputs leave, and how long the hardest take."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ovdeploy.runtime.lengths import FewLengths
from ovdeploy.runtime.several_graphs import CascadeEngine, stage_shares
from ovdeploy.runtime.timing import item_by_item
from ovdeploy.signature import Tensors

# The worst case does not depend on the inputs' values, so it is timed on a few, whose sizes are spread as all are.
_TIMED_FEEDS = 16
_ROUNDS = 3


@dataclass(frozen=True)
class CascadeSpeed:
    """How the speed of a cascade depends on its inputs, on real samples.

    Attributes:
        shares: The share of the samples that each stage answered, by the stage's name.
        worst_case_ms: The mean time of a call if no input leaves early, in milliseconds.
    """

    shares: Mapping[str, float]
    worst_case_ms: float

    @classmethod
    def measure(cls, model: FewLengths, feeds: Sequence[Tensors]) -> CascadeSpeed | None:
        """Run the cascade once on each feed, and time a few of them through every stage; None for another model."""
        if not isinstance(model.engine, CascadeEngine):
            return None
        counting = model.engine.counting_anew()
        for _ in counting.map(feeds):
            pass
        shares = stage_shares(counting.answered)
        by_size = sorted(feeds, key=lambda feed: sum(array.size for array in feed.values()))
        step = max(len(by_size) // _TIMED_FEEDS, 1)
        turn = item_by_item(model.with_each_engine(CascadeEngine.without_shortcuts), by_size[step // 2 :: step])
        return cls(shares, 1000 * statistics.median(statistics.fmean(turn(0)[0]) for _ in range(_ROUNDS)))


def shares_in_words(shares: Mapping[str, float]) -> str:
    """Return where a cascade's inputs leave, as in "exit_1 62%, full 38%"."""
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
