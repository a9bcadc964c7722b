"""Finds the fastest INT8 model within a budget. Only samples that chose nothing give a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.noise import measure_noise
from ovdeploy.calibration.quantizer import Recipe, calibrate
from ovdeploy.calibration.reverting import Reverter
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.calibration.trials import Candidate, OutOfTrials, Trials
from ovdeploy.evaluation.budget import LOOK_SHARES, Verdict, format_drop
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import Layer, layer_precisions

# After the held-out samples reject a pick, the next must be this much closer to the float outputs.
_AFTER_A_REJECTION = (0.7, 0.5, 0.25, 0.25)


@dataclass(frozen=True)
class Judged:
    """A candidate as saved and reloaded, with its verdict."""

    title: str
    bundle: Bundle
    layers: list[Layer]
    verdict: Verdict

    @property
    def has_int8(self) -> bool:
        return any(layer.precision == "int8" for layer in self.layers)


class Search:
    def __init__(self, trials: Trials, save: Callable[[ov.Model], Bundle]) -> None:
        self._trials, self._save = trials, save
        self._judged: dict[Candidate, Judged] = {}
        self.stopped: str | None = None

    def run(self, model: ov.Model, recipe: Recipe) -> Judged:
        """The first candidate that meets the budget, or else the one that came closest."""
        trials = self._trials
        quantized = calibrate(model, trials.signature, trials.split.calibration, recipe)
        first = Candidate("plain INT8", Calibrated(model, quantized))
        judged = self._judge_first(first)
        if judged and (judged.verdict.met or not judged.has_int8):
            return judged
        try:
            for pick in self._picks(first):
                judged = self._judge(pick)
                if judged.verdict.met and judged.has_int8:
                    return judged
                if len(self._judged) == len(LOOK_SHARES):
                    self.stopped = f"the held-out samples rejected {len(LOOK_SHARES)} candidates"
                    break
        except OutOfTrials as limit:
            self.stopped = str(limit)
        assert trials.closest is not None
        closest = trials.closest[1]
        if closest not in self._judged and len(self._judged) < len(LOOK_SHARES):
            self._judge(closest, unchosen=closest is first and len(trials.history) == 1)
        return min(self._judged.values(), key=_rank)

    def _picks(self, first: Candidate) -> Iterator[Candidate]:
        trials = self._trials
        trials.check_limits()
        noise = measure_noise(first.calibrated, trials.signature, trials.probe_feeds)
        yield from Reverter(first, {name: channels.score for name, channels in noise.items()}, trials).picks()

    def _judge_first(self, first: Candidate) -> Judged | None:
        """No search chose this one, so all samples outside calibration may judge it."""
        trials, records = self._trials, dict[int, Any]()
        bundle, engine = self._ship(first)
        divergence = trials.divergence(engine)
        scores = trials.screen(engine, records, first.title)
        judged = None
        if not trials.is_hopeless(scores):
            scores = trials.referee.compare(engine, trials.split.outside_calibration, records, "Judging plain INT8")
            judged = self._record(first, bundle, engine, trials.budget.judge(scores))
        trials.record(first, divergence, scores, accepted=bool(judged and judged.verdict.met))
        return judged

    def _judge(self, candidate: Candidate, *, unchosen: bool = False) -> Judged:
        trials, look = self._trials, len(self._judged)
        indices: Sequence[int] = trials.split.outside_calibration if unchosen else trials.split.held_out
        bundle, engine = self._ship(candidate)
        scores = trials.referee.compare(engine, indices, {}, "Judging on held-out samples")
        verdict = trials.budget.judge(scores, look)
        if not verdict.met:
            trials.ceiling = min(trials.ceiling, trials.divergence(engine) * _AFTER_A_REJECTION[look])
            drop = format_drop(verdict.drop, verdict.is_share)
            journal.note(f"The held-out samples reject {candidate.title}: drop {drop} on {verdict.samples:,}")
        return self._record(candidate, bundle, engine, verdict)

    def _ship(self, candidate: Candidate) -> tuple[Bundle, Engine]:
        bundle = self._save(candidate.build())
        return bundle, Engine(bundle.read_model(), bundle.signature, self._trials.settings)

    def _record(self, candidate: Candidate, bundle: Bundle, engine: Engine, verdict: Verdict) -> Judged:
        layers = layer_precisions(bundle.read_model(), engine.compiled, bundle.manifest.modules)
        self._judged[candidate] = Judged(candidate.title, bundle, layers, verdict)
        return self._judged[candidate]


def _rank(judged: Judged) -> tuple[bool, bool, float]:
    drop = judged.verdict.drop
    return not judged.has_int8, not judged.verdict.met, drop if drop == drop else float("inf")
