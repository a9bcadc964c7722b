"""Notices a score that says the data and the model do not belong together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ovdeploy.tasks.metrics import Metric

_MIN_SAMPLES = 20


def doubt_about(metric: Metric, records: Sequence[Any]) -> str | None:
    """A message if the score is no better than guessing, as far as these samples can tell."""
    chance, count = metric.chance, len(records)
    if chance is None or count < _MIN_SAMPLES:
        return None
    value = metric.value(records)
    luck = 2 * math.sqrt(chance * (1 - chance) / count)
    if value > chance + max(min(luck, 0.1), min(chance, 0.02), 1 / count):
        return None
    return (
        f"The model scores {value:.1%} {metric.name} on {count:,} samples, and guessing would score {chance:.1%}. "
        "Likely causes: the label order differs from the model's (export with --labels), the normalisation "
        "is wrong (--mean, --std), or the channel order is (--channel-order BGR)."
    )
