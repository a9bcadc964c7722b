"""Chooses which INT8 graphs to try: plain INT8, then other ways to calibrate, then layers in float."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ovdeploy import journal
from ovdeploy.calibration.backend import Backend
from ovdeploy.errors import InputError
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import Limits
from ovdeploy.search.precision.judge import Judge
from ovdeploy.search.precision.mixed_precision import MixedPrecisionSearch
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.repairs import REPAIRS, Diagnosis

# Later trials build on a repair only if it cuts the output error to this share.
_WORTH_KEEPING = 0.9


class PrecisionSearch:
    """Searches for an INT8 graph that the search samples accept, with any back end.

    Attributes:
        backend: Calibrates the model, and compiles its graphs.
        evaluator: Holds the samples and the budget.
        judge: Runs the trials within the limits, and keeps their record.
    """

    def __init__(self, backend: Backend[Any], evaluator: Evaluator, limits: Limits) -> None:
        self.backend = backend
        self.evaluator = evaluator
        self.judge = Judge(backend, evaluator, limits)

    def first(self) -> QuantizedGraph:
        """Calibrate and return plain INT8, which depends on the calibration samples alone."""
        return QuantizedGraph(self.backend.calibrate(self.backend.config))

    def improve(self, first: QuantizedGraph) -> Iterator[QuantizedGraph]:
        """Yield ever safer graphs that the search samples accept. Repairs come first, as they cost no speed.

        The judge must have recorded the trial of `first`. Raises `LimitReached` when the time or trials run out.
        """
        if not first.calibrated.groups:
            return
        best = first
        best_trial = self.judge.trials[0]
        config = self.backend.config
        for propose in REPAIRS:
            harms_rare_classes = bool(best_trial.faults and len(self.evaluator.rare_samples))
            repair = propose(Diagnosis(best.calibrated, config, best_trial.offset_share, harms_rare_classes))
            if repair is None:
                continue
            self.judge.check_limits()
            try:
                calibrated = self.backend.calibrate(repair.config)
            except InputError as error:
                journal.note(f"Skipping {repair.title}: {error}")
                continue
            graph = QuantizedGraph(calibrated, repairs=(*best.repairs, repair.title))
            trial = self.judge.run(graph, ignore_limits=True)
            if trial.accepted:
                yield graph
            if trial.divergence < _WORTH_KEEPING * best_trial.divergence:
                best = graph
                best_trial = trial
                config = repair.config
        self.judge.check_limits()
        yield from MixedPrecisionSearch(best, best.calibrated.noise(), self.judge).graphs()
