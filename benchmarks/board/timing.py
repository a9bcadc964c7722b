"""Times our result and the two peers on the third set's items, in alternating turns.

Ours and Intel's INT8 get every item, since a cascade's time depends on the data. The float model, the bare calls and
the batches would cost several times as much, so they get only some of the items, and `mean_of_part` scales their means
to all of them.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from board import peers
from board.jobs import Job
from board.rows import Row
from ovdeploy import Predictor

SIDES = ("ours", "intel", "float")
# A turn this long lets a small model's weights stay in the processor's cache, as they do in an application.
_TURN_SECONDS = 0.15
# One round in so many also times the float model and the bare calls.
_FULL_ROUND_EVERY = 5
# The shares of a row's time for the warm-up, for single items, and for batches.
_WARM_UP_SHARE, _SINGLE_SHARE, _BATCH_SHARE = 0.3, 0.55, 0.2
_WARM_UP_ITEMS = 8
# So many of the slowest items are timed again, at most.
_RETIMED_ITEMS = 5

# Seconds, by the item's index.
Times = dict[int, float]


def time_row(row: Row, items: list[Any], bundles: Mapping[str, Path], seconds: float) -> dict[str, Any]:
    """Return each side's milliseconds for an item, in each way of calling it. It takes about `seconds`, or more."""
    job = row.job
    items = job.timed_items(items)
    predictors = _predictors(bundles, batch=1)
    load = _OtherLoad()
    warm_up_items = _with_each_length(items, predictors["float"])
    item_seconds = _warm_up(job, predictors, warm_up_items, seconds * _WARM_UP_SHARE)
    per_turn = math.ceil(_TURN_SECONDS / item_seconds["intel"])
    least = max(job.least_timed_items, row.batch or 0)
    single, bare = _time_singly(job, predictors, items, per_turn, least, seconds * _SINGLE_SHARE)

    def means_ms(times: Mapping[str, Times]) -> dict[str, float]:
        # The float model's time varies from item to item as that of Intel's INT8 does.
        guides = {"ours": single["ours"], "intel": single["intel"], "float": single["intel"]}
        return {side: 1000 * mean_of_part(own, guides[side]) for side, own in times.items()}

    figures = {
        "items": len(single["ours"]),
        "single_ms": means_ms(single),
        "ratio_error": ratio_error(list(single["intel"].values()), list(single["ours"].values())),
        "bare_ms": means_ms(bare if job.is_one_call else single),
        "worst_ms": {side: 1000 * _worst(job, predictors[side], items, single[side]) for side in ("ours", "intel")},
        "arithmetic": {side: predictors[side].settings["inference_precision"] for side in SIDES},
        "batch_ms": None,
    }
    if row.batch:
        if row.compiled_batch > 1:
            predictors = _predictors(bundles, row.compiled_batch)
        timed_items = items[: len(single["ours"])]
        figures["batch_ms"] = means_ms(_time_batches(job, predictors, timed_items, row.batch, seconds * _BATCH_SHARE))
    return figures | {"other_load": load.share()}


def mean_of_part(part: Times, guide: Times) -> float:
    """Estimate a call's mean time over all of `guide`'s items, from its times on some of them.

    `guide` has the times of a call that finds the same items slow, so the ratio of the two holds for any items.
    """
    return statistics.fmean(guide.values()) * sum(part.values()) / sum(guide[index] for index in part)


def ratio_error(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """Return the standard error of the ratio of two mean times on the same items."""
    ratio = sum(theirs) / sum(ours)
    residuals = [their - ratio * our for their, our in zip(theirs, ours, strict=True)]
    return statistics.stdev(residuals) / math.sqrt(len(ours)) / statistics.fmean(ours)


def _predictors(bundles: Mapping[str, Path], batch: int) -> dict[str, Predictor]:
    theirs = {side: peers.with_default_settings(bundles[side], batch=batch) for side in ("intel", "float")}
    return {"ours": Predictor(bundles["ours"], batch=batch, cache=False), **theirs}


def _with_each_length(items: list[Any], predictor: Predictor) -> list[Any]:
    """Return a few items and, of texts or pairs of texts, one of each length, the commonest first.

    OpenVINO prepares kernels for each new length, which an application pays only once.
    """
    texts = [item for item in items if isinstance(item[-1] if isinstance(item, tuple) else item, str)]
    lengths = [next(iter(predictor.encode(text).values())).size for text in texts]
    of_length = dict(zip(lengths, texts, strict=True))
    return items[-_WARM_UP_ITEMS:] + [of_length[length] for length, _ in Counter(lengths).most_common()]


def _warm_up(job: Job, predictors: Mapping[str, Predictor], items: list[Any], seconds: float) -> dict[str, float]:
    """Let all sides answer the same items until the time is up, and return each side's median time for one.

    With a time of its own, a faster side would meet more lengths, and the others would prepare those while timed.
    """
    taken: dict[str, list[float]] = {side: [] for side in SIDES}
    end = time.perf_counter() + seconds
    for item in items:
        for side in SIDES:
            taken[side].append(_seconds_of(job.one, predictors[side], item))
        if time.perf_counter() > end:
            break
    return {side: statistics.median(times) for side, times in taken.items()}


def _time_singly(
    job: Job, predictors: Mapping[str, Predictor], items: list[Any], per_turn: int, least: int, seconds: float
) -> tuple[dict[str, Times], dict[str, Times]]:
    """Return each side's times from item to answer, and then from tensors to tensors."""
    single: dict[str, Times] = {side: {} for side in SIDES}
    bare: dict[str, Times] = {side: {} for side in SIDES}
    end = time.perf_counter() + seconds
    for number, start in enumerate(range(0, len(items), per_turn)):
        if start >= least and time.perf_counter() > end:
            break
        indices = range(start, min(start + per_turn, len(items)))
        is_full = number % _FULL_ROUND_EVERY == 0
        for side in _rotated(SIDES if is_full else SIDES[:2], number):
            single[side] |= {index: _seconds_of(job.one, predictors[side], items[index]) for index in indices}
        for side in _rotated(list(bare), number) if is_full and job.is_one_call else ():
            feeds = {index: predictors[side].encode(items[index]) for index in indices}
            bare[side] |= {index: _seconds_of(predictors[side].run, feed) for index, feed in feeds.items()}
    return single, bare


def _time_batches(
    job: Job, predictors: Mapping[str, Predictor], items: list[Any], size: int, seconds: float
) -> dict[str, Times]:
    """Return each side's times in batches, with each batch's time shared out among its items."""
    _warm_up_batches(job, predictors, items, size, seconds)
    times: dict[str, Times] = {side: {} for side in SIDES}
    end = time.perf_counter() + seconds
    for number, start in enumerate(range(0, len(items) - size + 1, size)):
        if number >= 2 and time.perf_counter() > end:
            break
        for side in _rotated(SIDES if number % _FULL_ROUND_EVERY == 0 else SIDES[:2], number):
            taken = _seconds_of(job.many, predictors[side], items[start : start + size])
            times[side] |= dict.fromkeys(range(start, start + size), taken / size)
    return times


def _warm_up_batches(
    job: Job, predictors: Mapping[str, Predictor], items: list[Any], size: int, seconds: float
) -> None:
    """Let all sides prepare their kernels, as a long job would have, on batches that differ from the timed ones."""
    mixed = random.Random(0).sample(items, len(items))
    end = time.perf_counter() + seconds
    for start in range(0, len(mixed), size):
        for predictor in predictors.values():
            job.many(predictor, mixed[start : start + size])
        if time.perf_counter() > end:
            break


def _worst(job: Job, predictor: Predictor, items: list[Any], times: Times) -> float:
    """Return the time of the slowest item. The slowest few are timed again, so that a hiccup is not taken for it."""
    count = min(_RETIMED_ITEMS, math.ceil(len(times) / 10))
    slowest = sorted(times, key=times.__getitem__)[-count:]
    return max(min(times[index], _seconds_of(job.one, predictor, items[index])) for index in slowest)


def _rotated(sides: Sequence[str], number: int) -> list[str]:
    first = number % len(sides)
    return [*sides[first:], *sides[:first]]


def _seconds_of(call: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


class _OtherLoad:
    """Measures how much of the machine other processes use from now on."""

    def __init__(self) -> None:
        self._start = self._counters()

    def share(self) -> float:
        total, idle, own = (now - start for now, start in zip(self._counters(), self._start, strict=True))
        return max(0.0, (total - idle - own) / total)

    @staticmethod
    def _counters() -> tuple[float, float, float]:
        machine = psutil.cpu_times()
        return sum(machine), machine.idle, time.process_time()
