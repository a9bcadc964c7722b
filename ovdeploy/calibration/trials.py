"""Tries candidates on the search samples, as cheaply as their case allows."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.judging import Compiled, Judged, Screening, Shipped
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.data.batching import stack, unstack
from ovdeploy.data.splits import Split
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import LOOK_SHARES, Budget, format_drop
from ovdeploy.evaluation.drops import PairedScores, value_on_part
from ovdeploy.evaluation.parity import TOLERANCES, Parity, compare_outputs
from ovdeploy.evaluation.referee import Referee
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Tensors
from ovdeploy.tasks.metrics import first_output, gaps, unexplained

_PROBE_SAMPLES = 16
_FIRST_SCREEN = 64
# A candidate is dropped early only if chance would make it look so bad once in a thousand times.
_HOPELESS_TAIL = 0.001
# Another candidate as far from the float outputs as one that failed would only be a second roll of the dice.
_AFTER_A_MISS = 0.85


class OutOfTrials(Exception):
    """The limit on trials or on time is reached."""


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    max_trials: int | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name, limit in (("timeout", self.timeout), ("max-trials", self.max_trials)):
            if limit is not None and not limit > 0:
                raise InputError(f"--{name} is {limit}; it must be above zero.")

    @property
    def deadline(self) -> float:
        return self.started + (self.timeout or math.inf)


@dataclass(frozen=True)
class Candidate:
    title: str
    calibrated: Calibrated
    reverted: frozenset[str] = frozenset()

    def build(self) -> ov.Model:
        return self.calibrated.build(self.reverted)


@dataclass(frozen=True)
class Probe:
    """The error in the outputs on a few samples: far less noisy than a metric on many."""

    divergence: float
    offset_share: float


@dataclass(frozen=True)
class Trial:
    """One candidate's record. `drop` is on search samples, and is None if it was not worth scoring."""

    title: str
    divergence: float
    offset_share: float
    drop: float | None
    samples: int
    accepted: bool


class Trials:
    def __init__(self, referee: Referee, split: Split, budget: Budget, limits: Limits, settings: Settings) -> None:
        self.referee, self.split, self.budget, self.limits, self.settings = (referee, split, budget, limits, settings)
        self.signature = referee.reference.signature
        self.history: list[Trial] = []
        # How often the held-out samples have been looked at, whichever stage did it.
        self.looks = 0
        self._judged: list[Bundle] = []
        self.closest: tuple[float, Candidate] | None = None
        # Only a candidate whose outputs are closer than this to the float model's is scored.
        self.ceiling = math.inf
        self._probe = [referee.data[index] for index in split.search[:_PROBE_SAMPLES]]
        self._float_outputs = outputs_in_order(referee.reference, self._probe)

    @property
    def probe_feeds(self) -> list[Tensors]:
        return [stack([sample], self.signature.fixed_batch) for sample in self._probe]

    @property
    def looks_left(self) -> int:
        return len(LOOK_SHARES) - self.looks

    def has_judged(self, bundle: Bundle) -> bool:
        return bundle in self._judged

    def screening(self, engine: Compiled) -> Screening:
        scores = self.referee.compare(engine, self.split.search, {}, "Scoring on the search samples")
        return Screening(
            scores.baseline, scores.achieved, scores.drop, self.budget.aim(scores), self.probe(engine).divergence
        )

    def verdict(self, title: str, shipped: Shipped, scores: PairedScores | None = None) -> Judged:
        """One look at the held-out samples. `scores` is for a candidate that no search chose, so more may judge."""
        if scores is None:
            scores = self.referee.compare(shipped.engine, self.split.held_out, {}, "Judging on held-out samples")
        verdict = self.budget.judge(scores, self.looks)
        self.looks += 1
        self._judged.append(shipped.bundle)
        if verdict.met is False and len(scores) == len(self.split.held_out):
            drop = format_drop(verdict.drop, verdict.is_share)
            journal.note(f"The held-out samples reject it: drop {drop} on {verdict.samples:,}")
        if verdict.met and not self.batches_soundly(shipped.engine):
            journal.warn(f"Turned down {title}: a sample's outputs change with the batch that it is in.")
            verdict = dataclasses.replace(verdict, met=False)
        return Judged(title, shipped.bundle, shipped.layers, verdict, scores)

    def check_limits(self) -> None:
        if self.limits.max_trials and len(self.history) >= self.limits.max_trials:
            raise OutOfTrials(f"--max-trials {self.limits.max_trials} was reached")
        if time.monotonic() >= self.limits.deadline:
            raise OutOfTrials(f"--timeout {self.limits.timeout:g} was reached")

    def compile(self, calibrated: Calibrated, reverted: Collection[str]) -> Compiled:
        graph = calibrated.build(reverted)
        # A QDQ graph is built as the content of its ONNX file.
        if isinstance(graph, bytes):
            return OnnxSession(graph, self.signature)
        return Engine(graph, self.signature, self.settings)

    def probe(self, engine: Compiled) -> Probe:
        pairs = list(zip(self._float_outputs, outputs_in_order(engine, self._probe), strict=True))
        divergence = unexplained([gaps(reference, outputs) for reference, outputs in pairs])
        firsts = [(first_output(reference), first_output(outputs)) for reference, outputs in pairs]
        if len({array.shape for pair in firsts for array in pair}) > 1:
            return Probe(divergence, 0.0)
        errors = np.nan_to_num([got.astype(np.float64) - wanted for wanted, got in firsts])
        return Probe(divergence, float(np.square(errors.mean(0)).sum() / max(np.square(errors).mean(0).sum(), 1e-30)))

    def batches_soundly(self, engine: Compiled) -> bool:
        """OpenVINO has compiled partly quantized graphs that were right only for a batch's first sample."""
        if not self.signature.batched or self.signature.fixed_batch:
            return True
        shapes = [[array.shape for array in sample.inputs.values()] for sample in self._probe]
        alike = [sample for sample, own in zip(self._probe, shapes, strict=True) if own == shapes[0]][:3]
        samples = alike if len(alike) > 1 else alike * 2
        together = unstack(engine(stack(samples)), self.signature, len(samples))
        apart = [engine(sample.inputs) for sample in samples]
        cases = [compare_outputs(*pair, "", TOLERANCES["int8"]) for pair in zip(apart, together, strict=True)]
        floats = [spec.dtype.startswith("float") for spec in self.signature.outputs]
        return Parity.of([list(itertools.compress(case, floats)) or case for case in cases]).passed

    def run(self, candidate: Candidate, *, is_paid_for: bool = False) -> Trial:
        """`is_paid_for` lets a candidate through whose calibration has just used up the time."""
        if not is_paid_for:
            self.check_limits()
        engine = self.compile(candidate.calibrated, candidate.reverted)
        probe = self.probe(engine)
        if probe.divergence > self.ceiling:
            return self.record(candidate, probe, None, accepted=False)
        scores = self.screen(engine, {}, candidate.title)
        accepted = len(scores) == len(self.split.search) and scores.drop <= self.budget.aim(scores)
        return self.record(candidate, probe, scores, accepted=accepted)

    def screen(self, engine: Compiled, records: dict[int, Any], title: str) -> PairedScores:
        """Score on more and more of the search samples, and stop once the candidate is hopeless."""
        indices, count = self.split.search, _FIRST_SCREEN
        while True:
            scores = self.referee.compare(engine, indices[:count], records, f"Trying {title}")
            if count >= len(indices) or self.is_hopeless(scores):
                return scores
            count *= 3

    def is_hopeless(self, scores: PairedScores) -> bool:
        # A few samples may have no baseline, or one of zero, where the whole data has.
        baseline = value_on_part(scores.metric, scores.before)
        if math.isnan(baseline) or (self.budget.relative and baseline == 0):
            return False
        return not scores.interval(_HOPELESS_TAIL)[0] <= self.budget.allowed(scores.baseline)

    def record(self, candidate: Candidate, probe: Probe, scores: PairedScores | None, *, accepted: bool) -> Trial:
        divergence = probe.divergence
        trial = Trial(
            candidate.title,
            divergence,
            probe.offset_share,
            scores.drop if scores else None,
            len(scores or ()),
            accepted,
        )
        self.history.append(trial)
        if self.closest is None or divergence < self.closest[0]:
            self.closest = divergence, candidate
        if scores is None:
            outcome = "outputs no closer than a candidate that missed"
        else:
            share = scores.metric.is_share
            allowed = self.budget.drop * (abs(scores.baseline) if self.budget.relative else 1)
            drop, budget = format_drop(scores.drop, share), format_drop(allowed, share)
            outcome = f"drop {drop} on {len(scores):,} samples, budget {budget}"
            if not accepted:
                self.ceiling = min(self.ceiling, divergence * _AFTER_A_MISS)
        journal.note(f"Trial {len(self.history)}, {candidate.title}: {outcome}")
        return trial
