"""Whether one model is faster than another, as far as their timings can tell."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import numpy as np

from ovdeploy.runtime.timing import Timing, time_for_a_choice

_TRIES = 3


def speedup_of(timing: Timing, reference: Timing, scale: float = 1.0) -> tuple[float, tuple[float, float]]:
    """Return how many times as fast `timing` is as `reference`, with a 95% interval from their rounds."""
    from scipy.special import stdtrit

    estimate = timing.calls_per_second / reference.calls_per_second * scale
    logs = np.log(np.divide(timing.rates, reference.rates) * scale).tolist()
    margin = float(stdtrit(len(logs) - 1, 0.975)) * statistics.stdev(logs) / len(logs) ** 0.5
    low, high = np.exp(statistics.mean(logs) + np.array([-margin, margin])).tolist()
    return estimate, (min(low, estimate), max(high, estimate))


def are_told_apart(timing: Timing, reference: Timing, speedup: float = 1.0) -> bool:
    low, high = speedup_of(timing, reference)[1]
    return not low <= speedup <= high


def speedup_reaches(measure: Callable[[], list[Timing]], wanted: float) -> tuple[float, bool | None]:
    """Time two models by calling `measure`, and return the second's speed-up and whether that exceeds `wanted`.

    While the confidence interval includes `wanted`, it measures again, up to three times in all. The second value is
    None if the interval still includes it, or if the machine is busy.
    """
    pair = [Timing(())] * 2
    for _ in range(_TRIES):
        timings, is_steady = time_for_a_choice(measure)
        pair = [Timing(old.rounds + new.rounds) for old, new in zip(pair, timings, strict=True)]
        speedup = speedup_of(pair[1], pair[0])[0]
        if not is_steady or are_told_apart(pair[1], pair[0], wanted):
            return speedup, speedup > wanted if is_steady else None
    return speedup, None
