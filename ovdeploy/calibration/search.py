"""Searches for INT8 graphs that the search samples accept: by other ways to calibrate, then by layers in float."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.calibration.equalising import equalised, find_channel_outliers
from ovdeploy.calibration.groups import CalibratedGraph, QuantizedGraph
from ovdeploy.calibration.mixed_precision import MixedPrecisionSearch
from ovdeploy.calibration.noise import group_scores, measure_noise
from ovdeploy.calibration.planning import QuantizationScope, initial_config
from ovdeploy.calibration.quantizer import QuantizationConfig, calibrate
from ovdeploy.calibration.repairs import REPAIRS, Diagnosis
from ovdeploy.data.dataset import stack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import LimitReached, Limits, PairedScores, format_drop
from ovdeploy.evaluation.evaluator import Distance, Evaluator
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import KernelTime, profile
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.runtime.onnx_session import OnnxSession

# After a miss, only luck would pass a graph with the same output error. The next must cut it to this share.
_AFTER_A_MISS = 0.85
# The same, after each miss on the held-out samples.
_AFTER_A_REJECTION = (0.7, 0.5, 0.25, 0.25)
# A repair is kept only if it cuts the output error to this share.
WORTH_KEEPING = 0.9
_OUTLIER_SAMPLES = 8


@dataclass(frozen=True)
class Trial:
    """One candidate's record. `drop` is on search samples, and is None if it was not worth scoring."""

    title: str
    divergence: float
    offset_share: float
    drop: float | None
    samples: int
    accepted: bool
    # Why it is not accepted whatever its drop.
    faults: tuple[str, ...] = ()


class Search:
    """The back end for OpenVINO IR. It gives no verdict: the pass that runs it offers its graphs for one."""

    def __init__(self, evaluator: Evaluator, scope: QuantizationScope, limits: Limits, settings: Settings) -> None:
        self.evaluator, self.limits, self.settings = evaluator, limits, settings
        self.model = evaluator.source.read_model()
        self.config = self._initial_config(
            scope.float_nodes(self.model, evaluator.source.manifest), scope.target_device
        )
        self.trials: list[Trial] = []
        # The graph with the smallest output error so far.
        self.closest: QuantizedGraph | None = None
        # Only a graph whose output error is below this is scored.
        self._ceiling = math.inf

    def first(self) -> QuantizedGraph:
        """Plain INT8, unless outlier channels rule it out. Only calibration samples decide that."""
        model, signature = self.model, self.evaluator.signature
        samples = itertools.islice(self.evaluator.calibration, _OUTLIER_SAMPLES)
        feeds = [stack([sample], signature.fixed_batch) for sample in samples]
        repair = equalised(model, self.config, find_channel_outliers(model, signature, feeds, self.config))
        if repair is None:
            return self.calibrated("plain INT8", model, self.config)
        journal.note("A few channels are far larger than the rest, so they are equalised before calibrating")
        self.config = repair[1]
        return self.calibrated("INT8, equalised channels", *repair)

    def calibrated(self, title: str, model: ov.Model, config: QuantizationConfig) -> QuantizedGraph:
        samples = self.evaluator.calibration
        samples = samples.followed_by(self.evaluator.rare_samples) if config.rare_classes else samples
        quantized = calibrate(model, self.evaluator.signature, samples, config)
        return QuantizedGraph(title, CalibratedGraph(model, quantized, pointwise=config.pointwise))

    def improve(self, first: QuantizedGraph) -> Iterator[QuantizedGraph]:
        """Accepted graphs, once `first` has had its trial. Repairs come first, as they cost no speed."""
        best, best_trial = first, self.trials[0]
        diagnosis = self._diagnose(best, self.config, best_trial)
        for propose in REPAIRS:
            if (repair := propose(diagnosis)) is None:
                continue
            self.check_limits()
            try:
                title = f"{best.title.removeprefix('plain ')}, {repair.title}{' again' * (repair.title in best.title)}"
                graph = self.calibrated(title, repair.model, repair.config)
            except InputError as error:
                journal.note(f"Skipping {repair.title}: {error}")
                continue
            trial = self.run(graph, ignore_limits=True)
            if trial.accepted:
                yield graph
            if trial.divergence < WORTH_KEEPING * best_trial.divergence:
                best, best_trial = graph, trial
                diagnosis = self._diagnose(best, repair.config, trial)
        yield from MixedPrecisionSearch(best, group_scores(best.calibrated, diagnosis.noise), self).graphs()

    def compile(self, graph: Any) -> Engine | OnnxSession:
        exact = exact_engine(graph, self.evaluator.signature, self.settings)
        return exact or Engine(graph, self.evaluator.signature, self.settings)

    def layer_times(self, calibrated: CalibratedGraph, *, in_float: bool) -> list[KernelTime]:
        model = calibrated.source if in_float else calibrated.build()
        return profile(model, self.evaluator.signature, self.evaluator.feeds[0], self.settings)

    def check_limits(self) -> None:
        if self.limits.max_trials and len(self.trials) >= self.limits.max_trials:
            raise LimitReached(f"--max-trials {self.limits.max_trials} was reached")
        if time.monotonic() >= self.limits.deadline:
            raise LimitReached(f"--timeout {self.limits.timeout:g} was reached")

    def run(self, graph: QuantizedGraph, *, ignore_limits: bool = False) -> Trial:
        """One trial. `ignore_limits` is for a graph whose calibration may just have used up the time."""
        if not ignore_limits:
            self.check_limits()
        evaluator, engine = self.evaluator, self.compile(graph.build())
        distance = evaluator.distance(engine)
        if distance.divergence > self._ceiling:
            return self.record(graph, distance, None, accepted=False)
        scores = evaluator.screen(engine, graph.title)
        faults, is_whole = evaluator.budget.concerns(scores), len(scores) == len(evaluator.search_samples)
        accepted = is_whole and not faults and scores.drop <= evaluator.budget.aim(scores)
        return self.record(graph, distance, scores, faults, accepted=accepted)

    def record(
        self,
        graph: QuantizedGraph,
        distance: Distance,
        scores: PairedScores | None,
        faults: tuple[str, ...] = (),
        *,
        accepted: bool,
    ) -> Trial:
        if all(distance.divergence < trial.divergence for trial in self.trials):
            self.closest = graph
        self.trials.append(
            Trial(
                graph.title,
                distance.divergence,
                distance.offset_share,
                scores.drop if scores else None,
                len(scores or ()),
                accepted,
                faults,
            )
        )
        if scores is None:
            outcome = "not scored, as its output error is too close to that of a trial that missed"
        else:
            budget, share = self.evaluator.budget, scores.metric.is_share
            allowed = budget.drop * (abs(scores.baseline) if budget.relative else 1)
            outcome = f"drop {format_drop(scores.drop, share)} on {len(scores):,} samples, "
            outcome += "; ".join([f"budget {format_drop(allowed, share)}", *faults[:1]])
            if not accepted:
                self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_MISS)
        journal.note(f"Trial {len(self.trials)}, {graph.title}: {outcome}")
        return self.trials[-1]

    def note_rejection(self, distance: Distance, earlier_tests: int) -> None:
        """The held-out samples rejected a graph with this output error."""
        self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_REJECTION[earlier_tests])

    def _initial_config(self, ignored: frozenset[str], target: str | None) -> QuantizationConfig:
        return initial_config(self.model, ignored, self.settings.device, target)

    def _diagnose(self, graph: QuantizedGraph, config: QuantizationConfig, trial: Trial) -> Diagnosis:
        self.check_limits()
        noise = measure_noise(graph.calibrated, self.evaluator.signature, self.evaluator.feeds)
        return Diagnosis(
            graph.calibrated, config, noise, trial.offset_share, bool(trial.faults and len(self.evaluator.rare_samples))
        )
