"""Gathers what has been measured of a row into its figures."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from board.attempts import VERDICTS, Attempt
from board.jobs import drop_and_error
from board.store import product_key

Figures = dict[str, Any]


def figures_of(attempts: Sequence[Attempt]) -> Figures:
    """Return a row's figures, as JSON data, from its attempt on each fold. What was not measured is None.

    The command's own figures and the milliseconds are those of the first fold. The drops are pooled over the folds,
    and so are the speed-ups, since each fold's search may end with another model.
    """
    first = attempts[0]
    row = first.workspace.row
    outcomes = [attempt.outcome for attempt in attempts if attempt.outcome]
    records = [record for attempt in attempts for record in (attempt.outcome, attempt.scores, attempt.timing) if record]
    ours = [attempt.scores and attempt.scores["records"] for attempt in attempts]
    intel = [attempt.workspace.intel_records(may_build=False) for attempt in attempts]
    by_fold = [speedups_of(attempt.timing) for attempt in attempts if attempt.timing]
    return {
        "title": row.title,
        "metric": row.job.metric,
        "is_stale": bool({record["source"] for record in records} - {product_key()}),
        "verdicts": [VERDICTS.get(one["status"], f"failed with status {one['status']}") for one in outcomes],
        "outcome": first.outcome,
        "third_set": _pooled_drop(attempts, ours),
        "intel_third_set": _pooled_drop(attempts, intel),
        "timing": first.timing,
        "speedups": first.timing and _pooled_speedups(by_fold),
        "speedups_by_fold": by_fold,
    }


def speedups_of(timing: Mapping[str, Any]) -> dict[str, float | None]:
    """Return how many times as fast as a peer our result is, in each way of calling it."""

    def against(peer: str, way: str) -> float | None:
        return timing[way] and timing[way][peer] / timing[way]["ours"]

    return {
        "single": against("intel", "single_ms"),
        "batches": against("intel", "batch_ms"),
        "worst": against("intel", "worst_ms"),
        "single_against_float": against("float", "single_ms"),
        "batches_against_float": against("float", "batch_ms"),
        "bare": against("intel", "bare_ms"),
        "bare_against_float": against("float", "bare_ms"),
    }


def geometric_mean(rows: Mapping[str, Figures]) -> tuple[float | None, int]:
    """Return the geometric mean of the timed rows' speed-ups against Intel's INT8, and how many they are."""
    speedups = [figures["speedups"]["single"] for figures in rows.values() if figures["speedups"]]
    return statistics.geometric_mean(speedups) if speedups else None, len(speedups)


def _pooled_speedups(by_fold: Sequence[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Return the geometric mean of each speed-up over the folds; but of the worst cases, the worst."""
    ways = {way: [fold[way] for fold in by_fold] for way in by_fold[0]}
    means = {way: statistics.geometric_mean(own) if all(own) else None for way, own in ways.items()}
    return means | {"worst": min(ways["worst"])}


def _pooled_drop(attempts: Sequence[Attempt], records_by_fold: Sequence[list[Any] | None]) -> Figures | None:
    """Return the drop over the third sets of all the folds that have records, each scored by its own fold's model."""
    scored = [(one.workspace, records) for one, records in zip(attempts, records_by_fold, strict=True) if records]
    if not scored:
        return None
    before = [record for workspace, _ in scored for record in workspace.float_records()]
    after = [record for _, records in scored for record in records]
    groups = [example.group for workspace, _ in scored for example in workspace.fold.third]
    row = attempts[0].workspace.row
    drop, error = drop_and_error(row.job.value, before, after, groups)
    return {
        "float_value": 100 * row.job.value(before),
        "drop": drop,
        "standard_error": error,
        "samples": len(after),
        "folds": len(scored),
        "all_folds": row.folds,
    }
