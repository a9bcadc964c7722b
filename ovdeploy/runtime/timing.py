"""Times callables in alternating rounds, so that a machine's changing load falls on all of them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy import journal

# A turn runs for about the given seconds, and returns each call's duration and the turn's own.
Turn = Callable[[float], tuple[list[float], float]]


@dataclass(frozen=True)
class Latency:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Timing:
    rounds: tuple[tuple[list[float], float], ...]

    @property
    def latency_ms(self) -> Latency:
        durations = [duration for calls, _ in self.rounds for duration in calls]
        return Latency(*(np.percentile(durations, [50, 90, 99]) * 1000).tolist())

    @property
    def calls_per_second(self) -> float:
        return statistics.median(len(calls) / elapsed for calls, elapsed in self.rounds)


def one_at_a_time(call: Callable[[], object]) -> Turn:
    def turn(seconds: float) -> tuple[list[float], float]:
        durations: list[float] = []
        started = last = time.perf_counter()
        while not durations or last - started < seconds:
            call()
            now = time.perf_counter()
            durations.append(now - last)
            last = now
        return durations, last - started

    return turn


def time_in_turns(turns: Sequence[Turn], seconds: float, rounds: int = 8) -> list[Timing]:
    """Give each turn `seconds` in all, after one round of warm-up."""
    measured: list[list[tuple[list[float], float]]] = [[] for _ in turns]
    for index in journal.track(range(rounds + 1), "Timing"):
        order = list(zip(turns, measured, strict=True))
        for turn, results in order if index % 2 else reversed(order):
            results.append(turn(seconds / rounds))
    return [Timing(tuple(results[1:])) for results in measured]
