"""Finds the fastest INT8 model within a budget. Only samples that chose nothing give a verdict."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.imbalance import ruinous_imbalances
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.calibration.noise import measure_noise
from ovdeploy.calibration.quantizer import Recipe, calibrate
from ovdeploy.calibration.repairs import REPAIRS, Diagnosis, equalised
from ovdeploy.calibration.reverting import Reverter
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.calibration.trials import Candidate, OutOfTrials, Trial, Trials
from ovdeploy.calibration.weight_noise import site_scores
from ovdeploy.data.batching import stack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import LOOK_SHARES, Verdict
from ovdeploy.evaluation.drops import PairedScores

# After the held-out samples reject a pick, the next must be this much closer to the float outputs.
_AFTER_A_REJECTION = (0.7, 0.5, 0.25, 0.25)
# A repair is built upon only if it brings the outputs this much closer.
WORTH_KEEPING = 0.9
_GLANCE_SAMPLES = 8


class Search:
    def __init__(self, trials: Trials, save: Callable[[ov.Model], Bundle], looks: int = len(LOOK_SHARES)) -> None:
        """`looks` is fewer than all where a later stage needs some."""
        self._trials, self._save, self._looks = trials, save, looks
        # The first candidate, with every layer in INT8 that can be.
        self.first: Shipped | None = None
        self._judged: dict[Candidate, Judged] = {}
        self.stopped: str | None = None

    def run(self, model: ov.Model, recipe: Recipe) -> Judged:
        """The first candidate that meets the budget, or else the one that came closest."""
        trials = self._trials
        first, recipe = self._first(model, recipe)
        judged = self._judge_first(first)
        if judged and (judged.verdict.met or not judged.is_compressed or self._lacks_samples(judged.verdict)):
            return judged
        try:
            for pick in self._picks(first, recipe):
                judged = self._judge(pick, trials.split.held_out)
                if judged.verdict.met and judged.is_compressed:
                    return judged
                if len(self._judged) == self._looks:
                    self.stopped = f"the held-out samples rejected {self._looks} candidates"
                    break
        except OutOfTrials as limit:
            self.stopped = str(limit)
        assert trials.closest is not None
        closest = trials.closest[1]
        if closest not in self._judged and len(self._judged) < self._looks:
            is_unchosen = len(trials.history) == 1
            self._judge(closest, trials.split.outside_calibration if is_unchosen else trials.split.held_out)
        return min(self._judged.values(), key=_rank)

    def begin(self, model: ov.Model, recipe: Recipe) -> Candidate:
        return self._calibrated("plain INT8", model, recipe)

    def propose(self, first: Candidate, recipe: Recipe) -> Candidate | None:
        """The first repair of `first` that the search samples accept, without any verdict."""
        self._trials.run(first, is_paid_for=True)
        try:
            return next(self._picks(first, recipe), None)
        except OutOfTrials:
            self.stopped = "the time ran out"
            return None

    def _first(self, model: ov.Model, recipe: Recipe) -> tuple[Candidate, Recipe]:
        """Plain INT8, unless outsized channels rule it out. Only calibration samples have a say in that."""
        signature, samples = self._trials.signature, self._trials.split.calibration
        feeds = [stack([sample], signature.fixed_batch) for sample in itertools.islice(samples, _GLANCE_SAMPLES)]
        repair = equalised(model, recipe, ruinous_imbalances(model, signature, feeds, recipe))
        if repair is None:
            return self.begin(model, recipe), recipe
        journal.note("A few channels dwarf the rest, so they are evened out before calibrating")
        return self._calibrated(f"INT8, {repair.title}", repair.model, repair.recipe), repair.recipe

    def _lacks_samples(self, verdict: Verdict) -> bool:
        """Whether --confidence would turn down even the float model itself on the held-out samples."""
        trials = self._trials
        if not trials.budget.confidence or verdict.drop > verdict.allowed_drop:
            return False
        records = trials.referee.baseline(trials.split.held_out)
        if trials.budget.judge(PairedScores(trials.referee.metric, records, records), look=1).met:
            return False
        self.stopped = "no model could pass on so few samples"
        return True

    def _calibrated(self, title: str, model: ov.Model, recipe: Recipe) -> Candidate:
        quantized = calibrate(model, self._trials.signature, self._trials.split.calibration, recipe)
        return Candidate(title, Calibrated(model, quantized, pointwise=recipe.pointwise))

    def _picks(self, first: Candidate, recipe: Recipe) -> Iterator[Candidate]:
        """Candidates that the search samples accept: repairs first, since they cost no speed."""
        trials = self._trials
        best, best_trial = first, trials.history[0]
        diagnosis = self._diagnose(best, recipe, best_trial)
        for propose in REPAIRS:
            if (repair := propose(diagnosis)) is None:
                continue
            trials.check_limits()
            try:
                again = " again" * (repair.title in best.title)
                title = f"{best.title.removeprefix('plain ')}, {repair.title}{again}"
                candidate = self._calibrated(title, repair.model, repair.recipe)
            except InputError as error:
                journal.note(f"Passing over {repair.title}: {error}")
                continue
            trial = trials.run(candidate, is_paid_for=True)
            if trial.accepted:
                yield candidate
            if trial.divergence < WORTH_KEEPING * best_trial.divergence:
                best, best_trial = candidate, trial
                diagnosis = self._diagnose(best, repair.recipe, trial)
        yield from Reverter(best, site_scores(best.calibrated, diagnosis.noise), trials).picks()

    def _diagnose(self, candidate: Candidate, recipe: Recipe, trial: Trial) -> Diagnosis:
        self._trials.check_limits()
        noise = measure_noise(candidate.calibrated, self._trials.signature, self._trials.probe_feeds)
        return Diagnosis(candidate.calibrated, recipe, noise, trial.offset_share)

    def _judge_first(self, first: Candidate) -> Judged | None:
        """No search chose this one, so all samples outside calibration may judge it."""
        trials, records = self._trials, dict[int, Any]()
        shipped = self.first = Shipped.of(first.build(), self._save, trials.settings)
        scores, judged = trials.screen(shipped.engine, records, first.title), None
        if not trials.is_hopeless(scores):
            everything = trials.split.outside_calibration
            scores = trials.referee.compare(shipped.engine, everything, records, f"Judging {first.title}")
            judged = self._judged[first] = trials.verdict(first.title, shipped, scores)
        trials.record(first, trials.probe(shipped.engine), scores, accepted=bool(judged and judged.verdict.met))
        return judged

    def _judge(self, candidate: Candidate, indices: list[int]) -> Judged:
        trials, look = self._trials, len(self._judged)
        shipped = Shipped.of(candidate.build(), self._save, trials.settings)
        scores = trials.referee.compare(shipped.engine, indices, {}, "Judging on held-out samples")
        judged = self._judged[candidate] = trials.verdict(candidate.title, shipped, scores)
        if not judged.verdict.met:
            trials.ceiling = min(trials.ceiling, trials.probe(shipped.engine).divergence * _AFTER_A_REJECTION[look])
        return judged


def _rank(judged: Judged) -> tuple[bool, bool, float]:
    drop = judged.verdict.drop
    return not judged.is_compressed, not judged.verdict.met, math.inf if math.isnan(drop) else drop
