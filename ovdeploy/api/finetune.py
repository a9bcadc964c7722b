"""`finetune`: train with quantizers in place until the exported model meets the budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.publishing import publish
from ovdeploy.compression.request import Request
from ovdeploy.compression.results import TrainedResult
from ovdeploy.compression.select import select
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import destination_for
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.errors import BudgetError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.search.qat import Training, open_training
from ovdeploy.settings.budget import BudgetSettings, Scoring
from ovdeploy.settings.data import DataSources
from ovdeploy.settings.runtime import RuntimeSettings
from ovdeploy.settings.training import FinetuneSettings
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.launcher import Join, Launcher
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.resuming import find_resumed
from ovdeploy.training.run_folder import checkpoint_path, lock_run, run_path


@dataclass(frozen=True)
class _Job:
    """The settings of one `finetune` run, which are sent to each of its training processes."""

    request: Request
    config: TrainingConfig
    is_int8: bool
    resume: bool | StrPath
    destination: Path


def finetune(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float = BudgetSettings.drop,
    relative: bool = False,
    confidence: float = BudgetSettings.confidence,
    metric: Any = None,
    lower_is_better: bool = False,
    calibration_data: Any = None,
    precision: str = FinetuneSettings.precision,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    timeout: float | None = None,
    resume: bool | StrPath = False,
    processes: int = FinetuneSettings.processes,
    cores: str | Sequence[str | Sequence[int]] | None = None,
    launcher: str = FinetuneSettings.launcher,
    device: str = RuntimeSettings.device,
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> TrainedResult:
    """Train a model with quantizers in place until its compiled form loses at most `drop`, and publish it.

    See docs/fine-tuning.md.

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
        calibration_data: Samples to calibrate on, so that all of `data` is kept for validation.
        precision: "int8", or "fp32" to train without quantizers.
        ignore: Modules, globs or operator types to keep in float.
        quantize_postprocessing: Also quantize a detector's box decoding and NMS.
        target_device: Where the model will run. "any" (the default), "cpu" and "avx2" get 7-bit weights, which are safe
            on every x86 CPU; "vnni", "gpu" and "npu" get all 8 bits.
        timeout: The seconds after which to stop, and use the best result so far.
        resume: True continues the last run with this output. A path continues the run that is there.
        processes: How many processes train together, with DDP.
        cores: The CPU cores of each process, such as "0-3,4-7". By default they are shared evenly.
        launcher: How other processes are started: "local" or "ray".
        device: The OpenVINO device to run on.
        output: Where to write the bundle. By default it is named after the model.
        **options: The flags for training, such as `epochs` and `lr` (docs/fine-tuning.md), for exporting the model
            (docs/export.md) and for reading the data (docs/data.md). `original` names the model that the budget counts
            from.

    Returns:
        The verdict, the speed-up, the bundle, the trained weights and the history of the epochs.

    Raises:
        BudgetError: The budget is missed, and nothing was published. The run's checkpoints stay for `resume`.
    """
    asked = FinetuneSettings(precision=precision, resume=resume, processes=processes, cores=cores, launcher=launcher)
    request = Request.of(
        finetune,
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
    is_int8 = asked.precision == "int8"
    if not is_int8 and (request.scope.patterns or request.scope.target_device):
        journal.warn("--ignore and --target-device do nothing with --precision fp32, which has no quantizers.")
    destination = destination_for(request.model, output, "int8" if is_int8 else "finetuned")
    checkpoint_path(destination)
    near = next(folder for folder in destination.resolve().parents if folder.exists())
    job = _Job(request=request, config=config, is_int8=is_int8, resume=asked.resume, destination=destination)
    result = Launcher(asked.processes, asked.cores, asked.launcher).run(_work, job, near)
    if isinstance(result, BudgetError):
        raise result
    return cast(TrainedResult, result)


def _work(job: _Job, group: ProcessGroup, join: Join) -> TrainedResult | BudgetError | None:
    """Do one process's part of a `finetune` run. The main process publishes the model and returns the result.

    The others return None. `join` is called to connect to the other processes, once the model and the data are open. A
    missed budget is returned and not raised, so that it can be sent to the other processes.
    """
    request = job.request
    folder = run_path(job.destination, job.config)
    with CompressionSession(request, job.destination) as session:
        if group.is_main:
            session.enter_context(lock_run(folder))
        resumed = find_resumed(job.resume, folder, request.model) if job.resume else None
        setup = open_training(session, session.open_trainable(), job.config, group)
        training = Training(session, setup, request.scope if job.is_int8 else None, resumed)
        with join():
            if not group.is_main:
                next(training.candidates(session, None), None)
                return None
            outcome = select([training], session)
        result = conclude(session, outcome.best, TrainedResult, checkpoint=None, history=tuple(training.history))
        try:
            return publish(session, outcome, result)
        except BudgetError as miss:
            return miss
