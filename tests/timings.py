"""Timings that no machine's load can change."""

from ovdeploy.runtime.timing import Timing


def at_rates(*rates):
    return Timing(tuple(([1 / rate] * rate, 1.0) for rate in rates))
