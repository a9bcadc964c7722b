"""`finetune`: train with quantizers in place until the exported model meets the budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.judging import Judged
from ovdeploy.checkpoints.nncf_internals import is_wrapped, use_plain_kernels
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.checkpoints.reading import Checkpoint
from ovdeploy.checkpoints.restoring import fill
from ovdeploy.errors import BudgetError, InputError, choose
from ovdeploy.evaluation.budget import Budget
from ovdeploy.pruning.gradual import MagnitudePruning
from ovdeploy.training.plan import Plan
from ovdeploy.training.run import Run
from ovdeploy.training.run_folder import RunFolder, claimed, set_aside
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.training.wrapping import unwrap, wrap
from ovdeploy.workflows.assignment import Assignment, destination_for
from ovdeploy.workflows.crews import Crew, Join
from ovdeploy.workflows.options import Placement, TrainingModelOptions
from ovdeploy.workflows.quantize_result import TrainedResult, explain_miss
from ovdeploy.workflows.request import Request
from ovdeploy.workflows.resuming import find_resumed, identity_of, require_same
from ovdeploy.workflows.schooling import School, checkpoint_path, publish_trained, run_path
from ovdeploy.workflows.sources import open_trainee

# A range is the mean of each batch's extremes.
CALIBRATION_BATCH = 8


@dataclass(frozen=True)
class _Job:
    request: Request
    plan: Plan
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
    confidence: float | None = None,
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
    request = Request.of(finetune, locals(), Budget(drop, relative, confidence))
    plan, is_int8 = Plan(**request.training), choose("precision", precision, ("int8", "fp32")) == "int8"
    destination = destination_for(request.model, output, "int8" if is_int8 else "finetuned")
    checkpoint_path(destination)
    job = _Job(request, plan, is_int8, resume, destination)
    near = next(folder for folder in destination.resolve().parents if folder.exists())
    result, stopped = Crew(processes, cores, launcher).run(_work, job, near)
    if not result.met:
        raise BudgetError(explain_miss(result, stopped), result)
    return cast(TrainedResult, result)


def _work(job: _Job, team: Team, join: Join) -> tuple[TrainedResult, str] | None:
    """What each process does. Only the leader has a result."""
    request = job.request
    with Assignment(request.terms, job.destination) as assignment:
        folder = run_path(job.destination, job.plan)
        if team.leads:
            assignment.enter_context(claimed(folder))
        resumed = find_resumed(job.resume, folder, request.model) if job.resume else None
        trainee = open_trainee(request.model, request.options, assignment)
        school = School.open(assignment, trainee, job.plan, request.material, request.options, team)
        lesson = Lesson(school, request.placement if job.is_int8 else None, resumed)
        with join():
            run, judged = lesson.learn()
        if judged is None:
            return None
        result = assignment.conclude(judged, TrainedResult, checkpoint=None, history=tuple(run.history))
        if result.met:
            result = publish_trained(assignment, judged, result, run.best_trainee(), lesson.recipe)
        return result, run.stopped


class Lesson:
    """One run of training, up to its verdict."""

    def __init__(self, school: School, placement: Placement | None, resumed: Checkpoint | None = None) -> None:
        """Without a `placement`, it trains in float."""
        self._school, self._placement, self._resumed = school, placement, resumed
        how = {"verb": "finetune", "precision": "int8" if placement else "fp32", "processes": school.syllabus.team.size}
        self.recipe = identity_of(school.assignment, school, **how, **vars(placement or Placement()))
        if resumed and resumed.own:
            require_same(resumed.path, resumed.own.recipe, self.recipe)
        if resumed:
            self._student = _restored(_aimed(school, school.trainee, placement), resumed)
        else:
            self._student = student_of(school, school.trainee, placement)

    def learn(self) -> tuple[Run, Judged | None]:
        school, student, resumed = self._school, self._student, self._resumed
        policies = school.policies(student)
        is_pruned = any(isinstance(policy, MagnitudePruning) for policy in policies)
        run = school.start(student, policies, RunFolder(school.run_path, self.recipe), recovering=is_pruned)
        if resumed and resumed.own:
            run.load_state_dict(resumed.own.training)
            journal.note(f"Resuming after epoch {run.history[-1].epoch}, from {resumed.path}")
        if school.syllabus.team.leads:
            if not resumed or resumed.path.parent.resolve() != school.run_path.resolve():
                set_aside(school.run_path)
            if school.plan.save_initial and not resumed:
                write_checkpoint(school.plan.save_initial, school.trainee.model, self.recipe)
            journal.note(f"Checkpoints and history go to {school.run_path}")
        judged = run.until_met("INT8" if self._placement else "FP32")
        school.remark()
        return run, judged


def student_of(school: School, trainee: Trainee, placement: Placement | None) -> Trainee:
    """A copy to train, with quantizers where they are wanted."""
    if placement is None:
        return trainee.with_module(unwrap(trainee.module))
    trainee = _aimed(school, trainee, placement)
    if not is_wrapped(trainee.module):
        calls = trainee.calls(school.assignment.trials.split.calibration, CALIBRATION_BATCH)
        return trainee.with_module(wrap(trainee.module, calls, **vars(placement)))
    if placement.patterns or placement.quantize_postprocessing or placement.target_device:
        raise InputError("The model has its quantizers already, so --ignore and the like cannot move them.")
    return trainee.copy()


def _aimed(school: School, trainee: Trainee, placement: Placement | None) -> Trainee:
    target = placement.target_device if placement else None
    return dataclasses.replace(trainee, aimed_at=(school.assignment.settings.device, target))


def _restored(trainee: Trainee, resumed: Checkpoint) -> Trainee:
    assert resumed.own is not None
    module = unwrap(trainee.module)
    fill(module, resumed.own, resumed.choose()[1], trainee.model.architecture)
    if is_wrapped(module):
        use_plain_kernels()
    return trainee.with_module(module.eval())
