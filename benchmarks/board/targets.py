"""The targets that the scoreboard holds each command to. Speeds are against Intel's INT8, unless they say otherwise."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from board.rows import ROWS
from board.summary import Figures, geometric_mean

# Any command.
PRINTED_SPEEDUP_TOLERANCE = 0.1

# Plain `quantize`.
LEAST_AGAINST_FASTER_PEER = 0.99
QUANTIZE_SPEEDUPS = {"sst2": 1.08}
# A second `quantize`, with --warm and another budget.
MOST_SHARE_OF_FIRST_TIME = {"resnet50": 1 / 3}

# `optimize --drop 0.01 --confidence 0.5 --timeout 900`, or with less time.
BUDGET, CONFIDENCE, TIMEOUT = 0.01, 0.5, 900
MOST_THIRD_SET_DROP = 1.25
NO_CASCADE_SPEEDUPS = {"sst2": 1.9, "ner": 1.6, "vit": 1.5, "reranker": 1.5, "xquad": 1.3, "yolox": 1.2}
NO_CASCADE_BATCH_SPEEDUPS = {"minilm": 1.4}
CASCADE_SPEEDUPS = {"sst2": 2.6, "reranker": 2.5, "ner": 2.2, "flowers": 2.2, "vit": 1.9, "resnet50": 1.5}
GEOMETRIC_MEAN = 2.0

# Any `optimize`; the last two where it may make a cascade.
MOST_PEAK_GB = 4.0
MOST_WORST_CASE = 1.4
LEAST_KEPT_IN_BATCHES = 0.85


@dataclass(frozen=True)
class Check:
    """A target, with the figure that was measured for it. `is_met` is None where there is no such figure."""

    row: str
    target: str
    figure: float | None
    is_met: bool | None


def checks_for(command: Sequence[str], rows: Mapping[str, Figures]) -> list[Check]:
    """Return the checks of each target that the command has, on the rows that were asked for."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--drop", type=float, default=BUDGET)
    parser.add_argument("--confidence", type=float)
    parser.add_argument("--timeout", type=float, default=float("inf"))
    parser.add_argument("--no-cascade", action="store_true")
    verb, *flags = command
    options, other_flags = parser.parse_known_args(flags)
    is_plain = not other_flags and (options.drop, options.confidence) == (BUDGET, None)
    has_speed_targets = (options.drop, options.confidence) == (BUDGET, CONFIDENCE) and options.timeout <= TIMEOUT

    checks = []
    for name, figures in rows.items():
        checks += _printed_speedup(name, figures)
        if verb == "quantize":
            checks += _second_run(name, figures)
            checks += _plain_quantize(name, figures) if is_plain else []
        else:
            checks += _any_optimize(name, figures, may_cascade=not options.no_cascade)
            checks += _optimize_speed(name, figures, may_cascade=not options.no_cascade) if has_speed_targets else []
    if verb == "optimize" and has_speed_targets and not options.no_cascade:
        mean, count = geometric_mean(rows)
        checks.append(_at_least("all nine", "geometric mean", mean if count == len(ROWS) else None, GEOMETRIC_MEAN))
    return checks


def _printed_speedup(name: str, figures: Figures) -> Iterator[Check]:
    measured = figures["speedups"] and figures["speedups_by_fold"][0]["bare_against_float"]
    error = measured and abs(figures["outcome"]["printed"]["speedup"] / measured - 1)
    yield _at_most(name, "relative error of the printed speed-up", error, PRINTED_SPEEDUP_TOLERANCE)


def _plain_quantize(name: str, figures: Figures) -> Iterator[Check]:
    against_intel, against_float = _speedup(figures, "single"), _speedup(figures, "single_against_float")
    speedup = against_intel and min(against_intel, against_float)
    check = _at_least(name, "speed against the faster peer", speedup, LEAST_AGAINST_FASTER_PEER)
    # It can only tell the user about the float model, so its words are true only if it does lose to that.
    if check.is_met is False and against_float < 1 and figures["outcome"]["printed"]["not_faster"]:
        check = Check(name, f"{check.target}, or says that it is not", speedup, is_met=True)
    yield check
    if name in QUANTIZE_SPEEDUPS:
        yield _at_least(name, "speed-up", against_intel, QUANTIZE_SPEEDUPS[name])


def _second_run(name: str, figures: Figures) -> Iterator[Check]:
    first = (figures["outcome"] or {}).get("cold_run")
    if first and first["verb"] == "quantize" and name in MOST_SHARE_OF_FIRST_TIME:
        share = figures["outcome"]["seconds"] / first["seconds"]
        yield _at_most(name, "share of the first run's time", share, MOST_SHARE_OF_FIRST_TIME[name])


def _any_optimize(name: str, figures: Figures, *, may_cascade: bool) -> Iterator[Check]:
    yield _at_most(name, "peak memory in GB", figures["outcome"] and figures["outcome"]["peak_gb"], MOST_PEAK_GB)
    if may_cascade:
        worst, single, batches = (_speedup(figures, way) for way in ("worst", "single", "batches"))
        yield _at_most(name, "worst-case latency against Intel's", worst and 1 / worst, MOST_WORST_CASE)
        if ROWS[name].batch:
            yield _at_least(
                name, "share of the gain kept in batches", batches and batches / single, LEAST_KEPT_IN_BATCHES
            )


def _optimize_speed(name: str, figures: Figures, *, may_cascade: bool) -> Iterator[Check]:
    speedups = CASCADE_SPEEDUPS if may_cascade else NO_CASCADE_SPEEDUPS
    if name in speedups:
        yield _at_least(name, "speed-up", _speedup(figures, "single"), speedups[name])
    if not may_cascade and name in NO_CASCADE_BATCH_SPEEDUPS:
        yield _at_least(name, "speed-up in batches", _speedup(figures, "batches"), NO_CASCADE_BATCH_SPEEDUPS[name])
    drop = figures["third_set"] and figures["third_set"]["drop"]
    yield _at_most(name, "drop on the third set", drop, MOST_THIRD_SET_DROP)


def _speedup(figures: Figures, way: str) -> float | None:
    return figures["speedups"] and figures["speedups"][way]


def _at_least(row: str, what: str, figure: float | None, limit: float) -> Check:
    return Check(row, f"{what} at least {limit:.3g}", figure, None if figure is None else figure >= limit)


def _at_most(row: str, what: str, figure: float | None, limit: float) -> Check:
    return Check(row, f"{what} at most {limit:.3g}", figure, None if figure is None else figure <= limit)
