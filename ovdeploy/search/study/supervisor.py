"""Watches over a trial while its recipe is applied: stops it early where it is lost, and repairs its INT8."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.calibration.backend import Backend
from ovdeploy.evaluation.distance import Distance
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.search.precision.search import PrecisionSearch
from ovdeploy.search.study.storage import secured_in
from ovdeploy.training.trainer import Trainer
from ovdeploy.transforms.base import Graphs, Supervisor

# Trials of unequal length are compared at the same tenths of their training.
_REPORTS = 10
# A rewritten model that needs more repairs than this is slower than a milder rewrite.
_REPAIR_TRIALS = 5


class TrialSupervisor(Supervisor):
    """The supervisor of one Optuna trial. It stops the trial by raising `optuna.TrialPruned`."""

    def __init__(self, trial: optuna.Trial, title: str, limits: Limits) -> None:
        self._trial = trial
        self._title = title
        self._limits = limits

    def run_epochs(self, trainer: Trainer) -> None:
        """Run the trainer's epochs, and stop the trial if it is over the budget and behind the earlier trials."""
        epochs = trainer.setup.config.epochs
        reported = 0
        for epoch in trainer.epochs():
            while reported < _REPORTS * epoch.epoch // max(epochs, 1):
                reported += 1
                self._trial.report(-epoch.drop, reported)
            # A trial inside the budget is never stopped: it may trail the others only because it is smaller.
            is_outside = trainer.best is not None and not trainer.best.is_safe
            if is_outside and 0 < reported < _REPORTS and self._trial.should_prune():
                raise optuna.TrialPruned(f"behind the earlier trials after {epoch.epoch} of {epochs} epochs")

    def check_in_float(self, evaluator: Evaluator) -> None:
        """Stop the trial if its rewritten model is far over the budget before it is quantized."""
        if evaluator.is_clearly_lost(evaluator.reference, self._title):
            raise optuna.TrialPruned("far over the budget even in float")

    def calibrate(self, backend: Backend[Any], evaluator: Evaluator, *, repairs: bool = False) -> Graphs:
        """Calibrate the model to INT8, and return its graphs.

        Where the float model needed more than plain INT8, this one may too. A short precision search then runs if
        plain INT8 is not accepted although the model is inside the budget in float. With `repairs` it runs in any
        case, as it does after a miss on the held-out samples.
        """
        secured = secured_in(self._trial.study)
        if secured and secured.is_unsearched and not repairs:
            return super().calibrate(backend, evaluator)
        search = PrecisionSearch(backend, evaluator, dataclasses.replace(self._limits, max_trials=_REPAIR_TRIALS))
        graph = search.first()
        with contextlib.suppress(LimitReached), journal.muted():
            plain = search.judge.run(graph)
            if repairs:
                search.judge.note_rejection(Distance(plain.divergence, plain.offset_share), 0)
            if repairs or (not plain.accepted and evaluator.validate(evaluator.reference).is_safe):
                graph = next(search.improve(graph), graph)
        graphs: Graphs = graph.build()
        return graphs
