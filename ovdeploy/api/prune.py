"""`prune`: a model with fewer channels, heads or blocks, whose gain in speed is measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.compression.publishing import publish
from ovdeploy.compression.request import Request
from ovdeploy.compression.results import PruneResult
from ovdeploy.compression.select import select
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import destination_for
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.pruning.iterative import IterativePruner
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.search.pruning import Pruning, open_pruning_data, require_float
from ovdeploy.settings.budget import BudgetSettings, Scoring
from ovdeploy.settings.data import DataSources
from ovdeploy.settings.pruning import ChannelSettings, PruningSchedule, Target
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.run_folder import RunFolder, archive_run, checkpoint_path, lock_run, run_path

_REMEDIES = ("a smaller target", "--train-data, or more of it")


def prune(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float = BudgetSettings.drop,
    relative: bool = False,
    confidence: float = BudgetSettings.confidence,
    metric: Any = None,
    lower_is_better: bool = False,
    ratio: float | None = None,
    macs: float | None = None,
    speedup: float | None = None,
    blocks: int | None = None,
    sparsity: float | None = None,
    granularity: str = Target.granularity,
    thin: bool = False,
    rewind: StrPath | None = None,
    step: float = PruningSchedule.step,
    step_epochs: int = PruningSchedule.step_epochs,
    align: int | None = None,
    ignore: str | Sequence[str] = (),
    timeout: float | None = None,
    device: str = RuntimeSettings.device,
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> PruneResult:
    """Remove channels, heads, blocks or weights from a model, train it to recover, and publish it.

    Give at most one of `ratio`, `macs`, `speedup`, `blocks` and `sparsity`. With none, as much is removed as `drop`
    allows. A target is held to `drop` too. See docs/pruning.md.

    Args:
        model: A torch module, a checkpoint, or a bundle that was exported from one. By default, the only float bundle
            in the working folder.
        data: Validation samples, as a path or in memory. By default, the data that the bundle recorded, or ./data.
        train_data: Training samples. They need no labels.
        drop: The most that the metric may drop. The default, 0.01, is one point.
        relative: Take `drop` as a share of the original model's score.
        confidence: How sure "met" must be. At 0.5, the measured drop alone decides.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        ratio: The share of the channels to remove.
        macs: The share of the multiply-adds to remove.
        speedup: Prune until the exported model is this many times as fast.
        blocks: The number of whole blocks to remove.
        sparsity: The share of the weights to set to zero. All shapes stay as they are.
        granularity: What `sparsity` sets to zero: each "element", "filter" or "channel".
        thin: Remove the channels that are already masked, which leaves the outputs unchanged.
        rewind: A checkpoint, or "untrained", to reset the remaining weights to before training again.
        step: The share that one step removes. 1 prunes all at once.
        step_epochs: The epochs of training between steps.
        align: Keep channel counts at multiples of this. By default 8, or 16 above 64 channels.
        ignore: Modules or globs not to prune.
        timeout: The seconds after which to stop, and use the best result so far.
        device: The OpenVINO device to run on.
        output: Where to write the bundle. By default it is named after the model.
        **options: The flags for training, such as `epochs` and `lr` (docs/fine-tuning.md), for exporting the model
            (docs/export.md) and for reading the data (docs/data.md). `original` names the model that the budget counts
            from.

    Returns:
        The verdict, the speed-up, the bundle, the pruned weights and what was removed.

    Raises:
        BudgetError: The budget or the `speedup` is missed, and nothing was published.
    """
    target = Target(
        ratio=ratio,
        macs=macs,
        speedup=speedup,
        blocks=blocks,
        sparsity=sparsity,
        granularity=granularity,
        thin=thin,
        rewind=rewind,
    )
    schedule = PruningSchedule(step=step, step_epochs=step_epochs)
    request = Request.of(
        prune,
        model,
        sources=DataSources(data=data, train_data=train_data),
        budget=Budget(drop=drop, relative=relative, confidence=confidence),
        scoring=Scoring(metric=metric, lower_is_better=lower_is_better),
        limits=Limits(timeout=timeout),
        scope=QuantizationScope(ignore=ignore),
        device=device,
        output=output,
        own=[target, schedule, ChannelSettings(align=align)],
        options=options,
    )
    config = TrainingConfig(**request.training)
    if rewind is not None and config.batch_norm is None:
        # The trained model's statistics say nothing of earlier weights.
        config = dataclasses.replace(config, batch_norm="adapt")
    destination = destination_for(request.model, output, "pruned")
    patterns = request.scope.patterns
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
        return publish(session, outcome, pruning.conclude(session, outcome.best), _REMEDIES)
