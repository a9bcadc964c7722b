"""Times callables in alternating rounds, so that a machine's changing load falls on all of them alike."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy import journal
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.signature import Tensors

# A turn runs for about the given seconds, and returns each call's duration and the turn's own.
Turn = Callable[[float], tuple[list[float], float]]

# A timing shows the machine's load more than the model if its rounds' speeds spread by more than this share...
_NOISY_SPREAD = 0.15
# ...or if the usual call takes this much longer than the quick ones.
_NOISY_DELAY = 0.25
NOISY = "Timings vary too much to be trusted, as on a busy machine. Close other programs, and run it again."


@dataclass(frozen=True)
class Latency:
    """The duration of a call in milliseconds.

    Attributes:
        p50: The median.
        p90: The duration that nine calls in ten stay within.
        p99: The duration that 99 calls in a hundred stay within.
    """

    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Timing:
    """The measured calls of one model.

    Attributes:
        rounds: For each round, the seconds of each call and of the whole round.
        items: The number of different inputs that each round went through, always in the same order.
    """

    rounds: tuple[tuple[list[float], float], ...]
    items: int = 1

    @property
    def durations(self) -> list[float]:
        return [duration for calls, _ in self.rounds for duration in calls]

    @property
    def latency_ms(self) -> Latency:
        return Latency(*(np.percentile(self.durations, [50, 90, 99]) * 1000).tolist())

    @property
    def mean_ms(self) -> float:
        """The mean duration of a call in the median round, in milliseconds."""
        return statistics.median(statistics.fmean(calls) for calls, _ in self.rounds) * 1000

    @property
    def rates(self) -> list[float]:
        """The number of calls a second in each round."""
        return [len(calls) / elapsed for calls, elapsed in self.rounds]

    @property
    def calls_per_second(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> float:
        """The standard deviation of the rounds' speeds, as a share of their mean."""
        return statistics.stdev(self.rates) / statistics.mean(self.rates)

    def is_noisy(self, *, calls_are_alike: bool) -> bool:
        """Return whether other load on the machine disturbed the timing too much to trust it.

        That is so if the rounds' speeds vary widely. If `calls_are_alike`, so that every call on one input should take
        equally long, it is also so if the median call on an input is much slower than the quickest tenth.
        """
        by_item = np.reshape(self.durations, (-1, self.items))
        quick, usual = np.percentile(by_item, [10, 50], axis=0).sum(axis=1).tolist()
        return self.spread > _NOISY_SPREAD or (calls_are_alike and usual > (1 + _NOISY_DELAY) * quick)


def one_at_a_time(call: Callable[[], object]) -> Turn:
    """Return a timing function that calls `call` again and again, one call after another, for a given number of
    seconds.

    That function (a `Turn`) returns the duration of each call and the total time.
    """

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


def item_by_item(run: Callable[[Tensors], object], feeds: Sequence[Tensors]) -> Turn:
    """Return a timing function (a `Turn`) that calls `run` on each of `feeds` in order, for a given number of seconds.

    It always finishes the list, so that every round does the same mix of work.
    """

    def turn(seconds: float) -> tuple[list[float], float]:
        # This call lets the threads and cached weights of the model that was timed before die away.
        run(feeds[-1])
        durations: list[float] = []
        started = last = time.perf_counter()
        while not durations or last - started < seconds:
            for feed in feeds:
                run(feed)
                now = time.perf_counter()
                durations.append(now - last)
                last = now
        return durations, last - started

    return turn


def pipelined(engine: ModelEngine, feeds: Iterator[Tensors]) -> Turn:
    """Return a timing function that runs `engine` on `feeds`, many calls at once, for a given number of seconds.

    That function (a `Turn`) keeps every stream of the device busy, and returns the duration of each call and the total
    time. A call's duration includes its wait for a stream.
    """

    def turn(seconds: float) -> tuple[list[float], float]:
        sent: deque[float] = deque()
        started = time.perf_counter()

        def sending() -> Iterator[Tensors]:
            # In whole waves, so that no stream idles through the last call.
            while True:
                for feed in itertools.islice(feeds, engine.parallel_requests):
                    sent.append(time.perf_counter())
                    yield feed
                if time.perf_counter() - started > seconds:
                    return

        durations = [time.perf_counter() - sent.popleft() for _ in engine.map(sending())]
        return durations, time.perf_counter() - started

    return turn


def turn_for(
    engine: ModelEngine, feeds: Sequence[Tensors], mode: str, single_calls: Callable[[Tensors], object] | None = None
) -> Turn:
    """Return a timing function (a `Turn`) that runs `engine` on the inputs in `feeds`, over and over, for a given time.

    If `mode` is "latency" it makes one call at a time, through `single_calls` if that is given. Otherwise it makes
    as many at once as the device can run.
    """
    endless = itertools.cycle(feeds)
    run = single_calls or engine
    return one_at_a_time(lambda: run(next(endless))) if mode == "latency" else pipelined(engine, endless)


def settled(turn: Turn) -> Turn:
    """Return a timing function that runs `turn` briefly as a warm-up, drops that result, and then runs it in full.

    The warm-up lets the threads and cached weights of the model that was timed just before it die away.
    """

    def after_settling(seconds: float) -> tuple[list[float], float]:
        turn(min(seconds / 8, 0.05))
        return turn(seconds)

    return after_settling


def time_in_turns(turns: Sequence[Turn], seconds: float, rounds: int = 8) -> list[Timing]:
    """Time several models against each other, and return a `Timing` for each.

    Each of `turns` is a function that times one model for a given number of seconds. They run alternately, for one
    warm-up round and then `rounds` measured ones, which add up to `seconds` for each model.
    """
    measured: list[list[tuple[list[float], float]]] = [[] for _ in turns]
    for index in journal.track(range(rounds + 1), "Timing"):
        order = list(zip(turns, measured, strict=True))
        for turn, results in order if index % 2 else reversed(order):
            results.append(turn(seconds / rounds))
    return [Timing(tuple(results[1:])) for results in measured]


def check_steady(timings: Sequence[Timing], *, calls_are_alike: bool) -> bool:
    """Return whether the timings can be trusted, and warn the user if not."""
    is_noisy = any(timing.is_noisy(calls_are_alike=calls_are_alike) for timing in timings)
    if is_noisy:
        journal.warn(NOISY)
    return not is_noisy


def time_for_a_choice(measure: Callable[[], list[Timing]], mode: str = "latency") -> tuple[list[Timing], bool]:
    """Call `measure`, and return its timings with whether they are steady enough to base a choice on.

    If they are noisy it calls `measure` a second time and uses those, with a warning if they are noisy too.
    """
    timings = measure()
    alike = mode == "latency"
    if any(timing.is_noisy(calls_are_alike=alike) for timing in timings):
        timings = measure()
    return timings, check_steady(timings, calls_are_alike=alike)
