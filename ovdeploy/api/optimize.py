"""`optimize`: the fastest model within the budget, by search over precision, reductions, pruning and training."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from ovdeploy.bundle.folder import Bundle, StrPath, is_bundle, is_graph
from ovdeploy.bundle.output_files import require_replaceable
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.compression.publishing import publish
from ovdeploy.compression.request import Request
from ovdeploy.compression.select import select
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import beside, destination_for
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.config.recipes import write_recipe_file
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.imports import import_extra
from ovdeploy.search.study import space
from ovdeploy.search.study.loop import SearchLoop
from ovdeploy.search.study.options import SearchOptions
from ovdeploy.search.study.records import OptimizeResult
from ovdeploy.search.study.selection import StudySearch, conclude_study, ready_to_run
from ovdeploy.search.study.storage import FILE, MODELS, Study, quiet_optuna
from ovdeploy.search.study.trial_runner import Job, TrialRunner
from ovdeploy.settings.budget import BudgetSettings, Scoring
from ovdeploy.settings.data import DataSources
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.settings.search import SearchSettings
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.resuming import identity_of, require_same
from ovdeploy.training.run_folder import archive_run, checkpoint_path, lock_run


def optimize(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float = BudgetSettings.drop,
    relative: bool = False,
    confidence: float = BudgetSettings.confidence,
    metric: Any = None,
    lower_is_better: bool = False,
    timeout: float | None = None,
    max_trials: int | None = None,
    mode: str = SearchSettings.mode,
    objective: str = SearchSettings.objective,
    allow_resize: bool = False,
    specialize: bool = False,
    cascade: bool = SearchSettings.cascade,
    sampler: str = SearchSettings.sampler,
    search: Mapping[str, Any] | None = None,
    study: StrPath | None = None,
    resume: bool = False,
    parallel: int = SearchSettings.parallel,
    launcher: str = SearchSettings.launcher,
    baseline: str | None = None,
    calibration_data: Any = None,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    device: str = RuntimeSettings.device,
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> OptimizeResult:
    """Search for the fastest model that loses at most `drop`, and publish it after a verdict on held-out samples.

    It first does what `quantize` does. It then tries to remove a transformer's heads, neurons and tokens, which needs
    no labels and no training. See docs/optimize.md.

    Args:
        model: A bundle, or any model that `export` takes. By default, the only float bundle in the working folder.
        data: Validation samples, as a path or in memory. By default, the data that the bundle recorded, or ./data.
        train_data: Training samples, which add pruning, distillation and quantization-aware training to the search.
        drop: The most that the metric may drop. The default, 0.01, is one point.
        relative: Take `drop` as a share of the original model's score.
        confidence: How sure "met" must be. At 0.5, the measured drop alone decides.
        metric: A metric's name, a function, or "file.py:function". By default, the usual one for the task.
        lower_is_better: Whether lower values of your own metric are better.
        timeout: The seconds after which to stop, and use the best result so far.
        max_trials: How many trials to run after the fixed candidates.
        mode: Whether speed means "latency" or "throughput".
        objective: What to make best within the budget: "speed", "size" or "accuracy".
        allow_resize: Also try smaller inputs. The bundle's preprocessing follows.
        specialize: Prune even where the model could lose classes or scripts that the data lacks.
        cascade: Let easy inputs leave early. With False, every input takes the same work.
        sampler: Optuna's sampler: "tpe", "random", "gp" or "qmc".
        search: Your own search ranges by name. Each is a value, a list of choices, or a dict of low, high and log.
        study: The folder that keeps the study. By default, beside the output.
        resume: Continue the study, without repeating its finished trials.
        parallel: How many trials run at a time.
        launcher: How other processes are started: "local" or "ray".
        baseline: "onnxruntime" also shows ONNX Runtime's own INT8 result.
        calibration_data: Unlabelled samples to calibrate on and to fit pruned layers to, so that all of `data` is kept
            for validation.
        ignore: Modules, globs or operator types to keep in float.
        quantize_postprocessing: Also quantize a detector's box decoding and NMS.
        target_device: Where the model will run. "any" (the default), "cpu" and "avx2" get 7-bit weights, which are safe
            on every x86 CPU; "vnni", "gpu" and "npu" get all 8 bits.
        device: The OpenVINO device to run on.
        output: Where to write the bundle. By default it is named after the model.
        **options: The flags for training, such as `epochs` and `lr` (docs/fine-tuning.md), for exporting the model
            (docs/export.md) and for reading the data (docs/data.md). `original` names the model that the budget counts
            from.

    Returns:
        The winner's verdict, speed-up and bundle, with a record of every candidate that was tried.

    Raises:
        BudgetError: No model met the budget, and nothing was published. Its `result` has the best numbers reached.
    """
    asked = SearchSettings(
        mode=mode,
        objective=objective,
        allow_resize=allow_resize,
        specialize=specialize,
        cascade=cascade,
        max_trials=max_trials,
        sampler=sampler,
        search=search,
        study=study,
        resume=resume,
        parallel=parallel,
        launcher=launcher,
        baseline=baseline,
    )
    request = Request.of(
        optimize,
        model,
        sources=DataSources(data=data, train_data=train_data, calibration_data=calibration_data),
        budget=Budget(drop=drop, relative=relative, confidence=confidence),
        scoring=Scoring(metric=metric, lower_is_better=lower_is_better),
        limits=Limits(timeout=timeout),
        scope=QuantizationScope(
            ignore=ignore, quantize_postprocessing=quantize_postprocessing, target_device=target_device
        ),
        device=device,
        output=output,
        own=[asked],
        options=options,
    )
    config = TrainingConfig(**request.training)
    own = space.checked(search, trains=train_data is not None, resizes=allow_resize)
    wanted = SearchOptions(
        mode=asked.mode,
        objective=asked.objective,
        max_trials=asked.max_trials,
        parallel=asked.parallel,
        launcher=asked.launcher,
        shows_onnx_runtime=asked.baseline is not None,
        cascade=asked.cascade,
    )
    if own.get("exit_risk") and not asked.cascade:
        raise InputError("Searching 'exit-risk' makes a cascade, which --no-cascade forbids. Leave out one of them.")
    _check(wanted, request.training, trains=train_data is not None)
    if wanted.shows_onnx_runtime and is_graph(request.model) and is_bundle(request.model):
        Bundle(request.model).require_one_graph("--baseline")
    destination = destination_for(request.model, output, "optimized")
    folder = beside(destination, ".study") if study is None else Path(study)
    checkpoint_path(destination)
    require_replaceable(beside(destination, ".toml"))
    with CompressionSession(request, destination) as session, quiet_optuna():
        session.enter_context(lock_run(folder))
        if resume and not (folder / FILE).exists():
            raise InputError(f"There is no search to resume: {folder / FILE} does not exist. Leave out --resume.")
        # The other processes work inside this one's folder, which goes when it ends.
        runner = TrialRunner(
            Job(request, config, session.stage.root / "trial.ov", own, allow_resize, specialize=specialize), session
        )
        if not resume:
            archive_run(folder, (FILE, MODELS))
        storage = Study(folder, asked.sampler, config.seed)
        aims = {"mode": asked.mode, "objective": asked.objective, "device": session.settings.device}
        # Only the verdict depends on the confidence, so a study may be resumed with another.
        budget = {"drop": request.budget.drop, "relative": request.budget.relative}
        identity = identity_of(session.evaluator, runner.setup, **budget, **vars(request.scope), **aims)
        # A study may go on to smaller inputs, but one that holds some must not publish them unasked.
        require_same(folder, storage.identity, identity | {"allow_resize": allow_resize, "specialize": specialize})
        if allow_resize:
            identity["allow_resize"] = True
        if specialize:
            identity["specialize"] = True
        storage.begin(identity)
        loop = SearchLoop(runner, storage, wanted)
        outcome = select([StudySearch(loop)], session, lambda model: loop.standings.cost(model.details))
        outcome = dataclasses.replace(outcome, best=ready_to_run(loop, outcome.best))
        result = publish(session, outcome, conclude_study(loop, outcome.best))
        file = write_recipe_file(beside(destination, ".toml"), "optimize", result.recipe, destination)
        return dataclasses.replace(result, recipe_file=file)


def _check(options: SearchOptions, given: Collection[str], *, trains: bool) -> None:
    """Refuse a launcher that is not installed, and training options that the search would not use."""
    if options.launcher == "ray" and importlib.util.find_spec("ray") is None:
        import_extra("ray", "ray", "The Ray launcher")
    for name in given:
        if name in ("min_epochs", "checkpoints", "save_initial"):
            raise InputError(f"--{name.replace('_', '-')} applies to a single training run, not to a search.")
    unused = [name for name in given if name != "seed"]
    if unused and not trains:
        raise InputError(f"--{unused[0].replace('_', '-')} is for training; add --train-data.")
