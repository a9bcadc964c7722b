"""Timings that no machine's load can change."""

from ovdeploy.runtime.timing import Timing


def at_rates(*rates):
    return Timing(tuple(([1 / rate] * rate, 1.0) for rate in rates))


def steadied(timing):
    """As if every call had taken the mean time."""
    seconds = timing.mean_ms / 1000
    return Timing((([seconds], seconds),) * 2)
