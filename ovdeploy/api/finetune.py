"""`finetune`: train with quantizers in place until the exported model meets the budget."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.compression.results import TrainedResult
from ovdeploy.compression.select import select
from ovdeploy.compression.session import CompressionSession, Request
from ovdeploy.config.defaults import destination_for
from ovdeploy.config.options import TrainingModelOptions
from ovdeploy.errors import BudgetError, choose
from ovdeploy.evaluation.budget import DEFAULT_CONFIDENCE
from ovdeploy.search.qat import Training, open_training
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.launcher import Join, Launcher
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.resuming import find_resumed
from ovdeploy.training.run_folder import checkpoint_path, lock_run, run_path


@dataclass(frozen=True)
class _Job:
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
    drop: float = 0.01,
    relative: bool = False,
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Any = None,
    lower_is_better: bool = False,
    calibration_data: Any = None,
    precision: str = "int8",
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    timeout: float | None = None,
    resume: bool | StrPath = False,
    processes: int = 1,
    cores: str | Sequence[str | Sequence[int]] | None = None,
    launcher: str = "local",
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> TrainedResult:
    """Train on `train_data` until the compiled IR loses at most `drop` on `data`. Labels are not needed.

    On a miss this raises BudgetError and publishes nothing; the run's checkpoints stay for `resume`.
    The arguments are the flags of `ovdeploy finetune`, described in docs/fine-tuning.md.
    """
    request = Request.of(finetune, locals())
    config, is_int8 = TrainingConfig(**request.training), choose("precision", precision, ("int8", "fp32")) == "int8"
    if not is_int8 and (request.scope.patterns or request.scope.target_device):
        journal.warn("--ignore and --target-device do nothing with --precision fp32, which has no quantizers.")
    destination = destination_for(request.model, output, "int8" if is_int8 else "finetuned")
    checkpoint_path(destination)
    near = next(folder for folder in destination.resolve().parents if folder.exists())
    result = Launcher(processes, cores, launcher).run(_work, _Job(request, config, is_int8, resume, destination), near)
    if isinstance(result, BudgetError):
        raise result
    return cast(TrainedResult, result)


def _work(job: _Job, group: ProcessGroup, join: Join) -> TrainedResult | BudgetError | None:
    """What each process does. Only the main one has a result. A miss is returned, so that it can be broadcast."""
    request, folder = job.request, run_path(job.destination, job.config)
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
        result = session.conclude(outcome.best, TrainedResult, checkpoint=None, history=tuple(training.history))
        try:
            return session.publish(outcome, result)
        except BudgetError as miss:
            return miss
