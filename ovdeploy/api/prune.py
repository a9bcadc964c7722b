"""`prune`: a model with fewer channels, whose gain in speed is measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

from ovdeploy.bundle.folder import StrPath
from ovdeploy.compression.results import PruneResult
from ovdeploy.compression.select import select
from ovdeploy.compression.session import CompressionSession, Request
from ovdeploy.config.defaults import destination_for
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.errors import choose
from ovdeploy.evaluation.budget import DEFAULT_CONFIDENCE
from ovdeploy.pruning.iterative import IterativePruner, PruningSchedule
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.search.pruning import Pruning, Target, open_pruning_data, require_float
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.magnitude import GRANULARITIES
from ovdeploy.training.run_folder import RunFolder, archive_run, checkpoint_path, lock_run, run_path

_REMEDIES = ("a smaller target", "--train-data, or more of it")


def prune(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float = 0.01,
    relative: bool = False,
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Any = None,
    lower_is_better: bool = False,
    ratio: float | None = None,
    macs: float | None = None,
    speedup: float | None = None,
    sparsity: float | None = None,
    granularity: str = "element",
    thin: bool = False,
    rewind: StrPath | None = None,
    step: float = 0.1,
    step_epochs: int = 1,
    align: int | None = None,
    ignore: str | Sequence[str] = (),
    timeout: float | None = None,
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> PruneResult:
    """Remove a share of the channels (`ratio`) or multiply-adds (`macs`), or enough for a `speedup`.

    With no such target, remove as much as `drop` allows. A target is held to `drop` too, and a miss raises
    BudgetError. The arguments are the flags of `ovdeploy prune`: see docs/pruning.md.
    """
    target = Target(ratio, macs, speedup, sparsity, choose("granularity", granularity, GRANULARITIES), thin, rewind)
    request = Request.of(prune, locals())
    config, schedule = TrainingConfig(**request.training), PruningSchedule(step, step_epochs)
    if rewind is not None and config.batch_norm is None:
        # The trained model's statistics say nothing of earlier weights.
        config = dataclasses.replace(config, batch_norm="adapt")
    destination, patterns = destination_for(request.model, output, "pruned"), request.scope.patterns
    checkpoint_path(destination)
    with CompressionSession(request, destination) as session:
        trainable = require_float(session.open_trainable())
        setup = open_pruning_data(session, trainable, config, target)
        pruner = Pruner(trainable.module, trainable.example_call, patterns, align)
        iterative = IterativePruner(
            trainable, pruner, schedule, session.export, session.evaluator if session.has_data else None, setup
        )
        recipe = {"verb": "prune", **vars(target), **vars(schedule), "align": align, **config.described()}
        recipe["rewind"] = bool(rewind)
        if setup:
            iterative.folder = RunFolder(run_path(destination, config), recipe)
            session.enter_context(lock_run(iterative.folder.path))
            archive_run(iterative.folder.path)
        pruning = Pruning(iterative, target, patterns, config, recipe)
        outcome = select([pruning], session)
        return session.publish(outcome, pruning.conclude(session, outcome.best), _REMEDIES)
