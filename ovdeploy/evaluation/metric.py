"""What a metric is: a small record for each sample, and a value for any set of records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.bundle.signature import Tensors
from ovdeploy.data.dataset import Sample


def mean(records: Sequence[Any]) -> float:
    return float(np.mean(records))


@dataclass(frozen=True)
class Metric:
    """Records are kept by sample so that two models can be compared on the same samples, and on subsets."""

    name: str
    record: Callable[[Tensors, Sample], Any]
    value: Callable[[Sequence[Any]], float] = mean
    higher_is_better: bool = True
    # The value lies in 0–1, and is shown as a percentage.
    is_share: bool = True
    # Set for agreement: makes a sample's target from the float model's outputs.
    imitate: Callable[[Tensors, Sample], Any] | None = None
    # The most that one of these samples can move the value, where that is not its even share.
    step: Callable[[Sequence[Any]], float] | None = None
    # What guessing would score, where that is known.
    chance: float | None = None
