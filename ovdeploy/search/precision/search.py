"""Searches for INT8 graphs that the search samples accept: by other ways to calibrate, then by layers in float."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.calibration.fitting import Calibration
from ovdeploy.calibration.groups import CalibratedGraph, QuantizedGraph
from ovdeploy.calibration.planning import QuantizationScope, initial_config, normalised
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.compression.results import Trial
from ovdeploy.errors import InputError
from ovdeploy.evaluation.cost import graph_cost
from ovdeploy.evaluation.evaluator import Distance, Evaluator
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.graph.cost import GraphCost
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.runtime.onnx_session import OnnxSession

# After a miss, only luck would pass a graph with the same output error. The next must cut it to this share.
_AFTER_A_MISS = 0.85
# The same, after each miss on the held-out samples.
_AFTER_A_REJECTION = (0.7, 0.5, 0.25, 0.25)
# A repair is kept only if it cuts the output error to this share.
WORTH_KEEPING = 0.9
# After a miss, the next graph is to keep at least the first share of the output error, and at most the second.
_ERROR_KEPT = (0.3, 0.7)


class Search:
    """The back end for OpenVINO IR. It gives no verdict: the pass that runs it offers its graphs for one."""

    def __init__(self, evaluator: Evaluator, scope: QuantizationScope, limits: Limits, settings: Settings) -> None:
        self.evaluator, self.limits, self.settings = evaluator, limits, settings
        exported, manifest = evaluator.source.read_model(), evaluator.source.manifest
        self.model = self._prepared(exported)
        # The user names nodes as they were exported, and fusing adds new ones.
        tail = dataclasses.replace(scope, ignore=()).float_nodes(self.model, manifest)
        self.config = self._initial_config(scope.float_nodes(exported, manifest) | tail, scope.target_device)
        self.trials: list[Trial] = []
        # The graph with the smallest output error so far.
        self.closest: QuantizedGraph | None = None
        # Only a graph whose output error is below this is scored.
        self._ceiling = math.inf
        # The allowed drop as a share of the last one that missed.
        self._allowed_share = 1.0
        # The most drop that a unit of output error is taken to cause, from the first trial.
        self._drop_per_error = math.inf
        self._calibrations: dict[tuple[frozenset[str], bool], Calibration] = {}

    def first(self) -> QuantizedGraph:
        """Only the calibration samples have a part in it."""
        return self.calibrated("plain INT8", self.model, self.config)

    def calibrated(self, title: str, model: ov.Model, config: QuantizationConfig) -> QuantizedGraph:
        """The statistics of the search's own model are collected once."""
        samples, key = self.evaluator.calibration, (config.ignored, config.rare_classes)
        samples = samples.followed_by(self.evaluator.rare_samples) if config.rare_classes else samples
        if model is not self.model:
            calibration = Calibration(normalised(model), self.evaluator.signature, samples, config)
        elif (calibration := self._calibrations.get(key)) is None:  # type: ignore[assignment]
            calibration = self._calibrations[key] = Calibration(model, self.evaluator.signature, samples, config)
        return QuantizedGraph(title, calibration.fitted(config))

    def improve(self, first: QuantizedGraph) -> Iterator[QuantizedGraph]:
        """Accepted graphs, once `first` has had its trial. Repairs come first, as they cost no speed."""
        from ovdeploy.search.precision.mixed_precision import MixedPrecisionSearch
        from ovdeploy.search.precision.repairs import REPAIRS, Diagnosis

        best, best_trial, config = first, self.trials[0], self.config
        for propose in REPAIRS:
            harms_rare = bool(best_trial.faults and len(self.evaluator.rare_samples))
            if (repair := propose(Diagnosis(best.calibrated, config, best_trial.offset_share, harms_rare))) is None:
                continue
            self.check_limits()
            try:
                graph = self.calibrated(
                    f"{best.title.removeprefix('plain ')}, {repair.title}", self.model, repair.config
                )
            except InputError as error:
                journal.note(f"Skipping {repair.title}: {error}")
                continue
            trial = self.run(graph, ignore_limits=True)
            if trial.accepted:
                yield graph
            if trial.divergence < WORTH_KEEPING * best_trial.divergence:
                best, best_trial, config = graph, trial, repair.config
        yield from MixedPrecisionSearch(best, best.calibrated.noise(), self).graphs()

    def error_to_keep(self) -> float:
        """What the next graph should keep of the last miss's output error. A drop is roughly in step with that."""
        return min(max(self._allowed_share / 2, _ERROR_KEPT[0]), _ERROR_KEPT[1])

    def compile(self, graph: Any) -> Engine | OnnxSession:
        exact = exact_engine(graph, self.evaluator.signature, self.settings)
        return exact or Engine(graph, self.evaluator.signature, self.settings)

    def cost(self, calibrated: CalibratedGraph, *, in_float: bool) -> GraphCost:
        """Estimate the time of the graph with every group in float, or with none."""
        model = calibrated.source if in_float else calibrated.quantized
        return graph_cost(model, self.evaluator.feeds[0], self.settings.device)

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
        faults, is_whole = evaluator.budget.harm_to_avoid(scores), len(scores) == len(evaluator.search_samples)
        accepted = is_whole and not faults and self._is_safe(distance, scores)
        if not accepted:
            self.note_miss(distance, scores)
        return self.record(graph, distance, scores, faults, accepted=accepted)

    def _is_safe(self, distance: Distance, scores: PairedScores) -> bool:
        """A few close calls flip under any noise at all, and chasing those would put every layer in float.

        So a drop that is at most a standard error over the budget will do, if the output error is small enough for the
        budget and its margin. The held-out samples then decide.
        """
        budget = self.evaluator.budget
        aim = self.evaluator.aim(scores)
        is_near = scores.estimate <= budget.allowed(scores.baseline) + scores.standard_error
        return scores.estimate <= aim or (is_near and self._drop_per_error * distance.divergence <= aim)

    def note_miss(self, distance: Distance, scores: PairedScores) -> None:
        """`scores` are on search samples only, since they steer the search."""
        allowed = self._budget_for(scores)
        self._allowed_share = allowed / scores.estimate if scores.estimate > 0 else math.inf
        if not self.trials and distance.divergence > 0:
            self._drop_per_error = (max(scores.estimate, allowed) + scores.standard_error) / distance.divergence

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
            outcome = "not scored, as its output error is too close to that of an earlier trial that was not accepted"
        else:
            allowed, share = self._budget_for(scores), scores.metric.is_share
            outcome = f"drop {format_drop(scores.drop, share)} on {len(scores):,} samples, "
            outcome += "; ".join([f"budget {format_drop(allowed, share)}", *faults[:1]])
            if not accepted:
                self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_MISS)
        journal.note(f"Trial {len(self.trials)}, {graph.title}: {outcome}")
        return self.trials[-1]

    def note_rejection(self, distance: Distance, earlier_tests: int) -> None:
        """The held-out samples rejected a graph with this output error."""
        self._ceiling = min(self._ceiling, distance.divergence * _AFTER_A_REJECTION[earlier_tests])

    def _budget_for(self, scores: PairedScores) -> float:
        budget = self.evaluator.budget
        return budget.drop * (abs(scores.baseline) if budget.relative else 1)

    def _initial_config(self, ignored: frozenset[str], target: str | None) -> QuantizationConfig:
        return initial_config(self.model, ignored, self.settings.device, target)

    def _prepared(self, model: ov.Model) -> ov.Model:
        return normalised(model)
