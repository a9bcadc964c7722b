"""Records a study's candidates as they end, and ranks them.

Candidates are ranked by their estimated cost. Their timings are only reported, and are taken when no trial runs.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.session import CompressionSession
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.search.study.cascade_planner import is_cascade
from ovdeploy.search.study.fixed import FLOAT, ONNX_BASELINE
from ovdeploy.search.study.options import SearchOptions
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.storage import Study
from ovdeploy.search.study.trial_runner import BUNDLE

# How long each candidate is timed for.
TIMING_SECONDS = 0.5
# Any candidate outside the budget is worth less than any inside it.
_OUTSIDE = -1e4


class Standings:
    """The candidates of a study, in the order of the search's objective."""

    def __init__(self, session: CompressionSession, study: Study, options: SearchOptions) -> None:
        self._session = session
        self._study = study
        self._options = options
        # Each candidate's estimated speed-up, by its number.
        self._estimates: dict[int, float] = {}

    def add(self, candidate: StudyTrial) -> None:
        """Time a judged candidate if it is complete, store it in the study, and tell the user how it went."""
        value = math.nan
        told = f"{candidate.state} ({candidate.error})" if candidate.error else candidate.state
        if candidate.state == "complete":
            candidate = self._timed(candidate)
            drop = math.inf if math.isnan(candidate.drop) else candidate.drop
            value = self.score(candidate) if candidate.accepted else _OUTSIDE - min(drop, -_OUTSIDE)
            told = self._outcome_of(candidate)
        self._study.tell(candidate, value)
        release_memory()
        best = next((one for one in self.ranked() if one.accepted), None)
        if best and best.number == candidate.number:
            told += ", the best so far"
        journal.note(f"Candidate {candidate.number}, {candidate.title}: {told}")

    def bundle_of(self, candidate: StudyTrial) -> Bundle:
        """Return a candidate's model, from the study's folder."""
        return Bundle(self._study.models_of(candidate.number) / BUNDLE)

    def ranked(self) -> list[StudyTrial]:
        """Return the candidates that are inside the budget on the search samples, best first by the objective.

        Of equals, a fixed candidate comes first, and then the earliest. The ONNX Runtime comparison is left out.
        """
        inside = [one for one in self._study.candidates if one.accepted or one.borderline]
        can_win = [one for one in inside if one.fixed_name != ONNX_BASELINE]
        # A resumed study may hold cascades that this run must not publish.
        can_win = [one for one in can_win if self._options.cascade or not is_cascade(one)]
        return sorted(can_win, key=lambda one: (-self.score(one), one.kind != "fixed", one.number))

    def score(self, candidate: StudyTrial) -> float:
        """Return a candidate's value for the objective: its estimated speed-up, or its negated size or drop."""
        if self._options.objective == "speed":
            return self.estimated_speedup(candidate)
        return candidate.score(self._options.objective)

    def cost(self, candidate: StudyTrial) -> float:
        """Return a number that is lower for the candidate that the objective prefers."""
        score = self.score(candidate)
        return 1 / max(score, 1e-9) if self._options.objective == "speed" else -score

    def estimated_speedup(self, candidate: StudyTrial) -> float:
        if candidate.fixed_name == FLOAT:
            # It counts as FP32 on every CPU, so that BF16 ranks above it and gets a held-out test of its own.
            return 1.0
        if candidate.number not in self._estimates:
            cost = self._session.cost_of(self.bundle_of(candidate))
            # Rounded, so that a gain too small to measure is a tie, which the simpler candidate wins.
            self._estimates[candidate.number] = round(self._float_cost / cost, 2)
        return self._estimates[candidate.number]

    @functools.cached_property
    def _float_cost(self) -> float:
        session = self._session
        return bundle_cost(session.source, session.feed, session.settings.device)

    def _timed(self, candidate: StudyTrial) -> StudyTrial:
        """Return the candidate with its speed, measured in turns with the float model's."""
        bundle = self.bundle_of(candidate)
        speed, timing, _ = self._session.speed_of(bundle, TIMING_SECONDS, self._options.mode)
        is_reference = candidate.fixed_name == FLOAT and speed.float_precision == "FP32"
        return dataclasses.replace(
            candidate,
            speedup=1.0 if is_reference else speed.speedup,
            latency_ms=speed.latency_ms,
            throughput=timing.calls_per_second,
        )

    def _outcome_of(self, candidate: StudyTrial) -> str:
        """Return a complete candidate's drop and speed-up, in words for the user."""
        is_share = self._session.evaluator.metric.is_share
        lost = format_drop(candidate.drop, is_share)
        if not math.isnan(candidate.expected_drop):
            lost += f" (expected {format_drop(candidate.expected_drop, is_share)})"
        where = "inside" if candidate.accepted else "not safely inside"
        return f"drop {lost}, {where} the budget; {candidate.speedup:.2f}×"
