"""What the verbs that train share: their opened data, the policies by name, and the checkpoints they leave."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ovdeploy import journal
from ovdeploy.bundle.folder import file_hash
from ovdeploy.calibration.judging import Judged
from ovdeploy.checkpoints.own_format import SUFFIX, write_checkpoint
from ovdeploy.checkpoints.reading import was_written_by_a_verb
from ovdeploy.data.options import DataOptions
from ovdeploy.data.splits import fingerprint
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.imports import import_named
from ovdeploy.pruning.gradual import MagnitudePruning
from ovdeploy.training.loop import Loop
from ovdeploy.training.plan import Plan
from ovdeploy.training.policies import FrozenBatchNorm, Policy, Quantization
from ovdeploy.training.run import Examiner, Run
from ovdeploy.training.run_folder import Epoch, RunFolder
from ovdeploy.training.seeding import seeded
from ovdeploy.training.syllabus import Syllabus
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.defaults import beside
from ovdeploy.workflows.options import Material
from ovdeploy.workflows.quantize_result import TrainedResult
from ovdeploy.workflows.training_data import divided

R = TypeVar("R", bound=TrainedResult)

_BUILT_IN = {"quantization": Quantization, "frozen-batch-norm": FrozenBatchNorm, "magnitude": MagnitudePruning}


@dataclass(frozen=True)
class School:
    assignment: Assignment
    # The model as it came, which is never trained itself.
    trainee: Trainee
    plan: Plan
    syllabus: Syllabus

    @classmethod
    def open(
        cls, assignment: Assignment, trainee: Trainee, plan: Plan, material: Material, options: DataOptions, team: Team
    ) -> School:
        """Opens the assignment's evidence too. Calibration draws on the training data, unless it has its own."""
        assignment.source = trainee.source
        check_outputs(assignment.destination, plan, trainee.model.path)
        # A loader that shuffles must give every process, and a resumed run, the same order.
        with seeded(plan.seed):
            data, lessons = divided(assignment, material, plan, options)
            calibration_data = lessons if material.calibration_data is None else material.calibration_data
            assignment.take_evidence(data, calibration_data, options)
        referee = assignment.trials.referee
        syllabus = Syllabus.of(trainee, plan, lessons, referee, team)
        syllabus.batches.forbidden = frozenset(
            map(fingerprint, referee.data.subset(assignment.trials.split.outside_calibration))
        )
        return cls(assignment, trainee, plan, syllabus)

    @property
    def run_path(self) -> Path:
        return run_path(self.assignment.destination, self.plan)

    def following(self, plan: Plan) -> School:
        """The same data and teacher, under another plan."""
        return dataclasses.replace(self, plan=plan, syllabus=self.syllabus.following(self.trainee, self.plan, plan))

    def policies(self, trainee: Trainee) -> list[Policy]:
        return [self._policy(given, trainee) for given in self.plan.policies]

    def start(
        self,
        trainee: Trainee,
        policies: list[Policy],
        folder: RunFolder | None,
        *,
        recovering: bool,
        earlier: Sequence[Epoch] = (),
    ) -> Run:
        course = self.syllabus.course(trainee, self.plan, policies, recovering=recovering)
        for policy in course.policies:
            if policy.epochs_needed > self.plan.epochs:
                raise InputError(
                    f"{type(policy).__name__} needs {policy.epochs_needed} epochs, and --epochs is {self.plan.epochs}."
                )
        return Run(
            Loop(trainee, course), Examiner(self.assignment.trials, self.assignment.stage.new_folder), folder, earlier
        )

    def remark(self) -> None:
        if twins := len(self.syllabus.batches.twins):
            journal.warn(f"{twins} training sample(s) are also among those that judge the model, and were left out.")

    def _policy(self, given: Any, trainee: Trainee) -> Policy:
        if isinstance(given, Policy):
            return given
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
            raise InputError(f"A policy is a Policy object, or a table with its name and settings; got {given!r}.")
        settings = {str(key).replace("-", "_"): value for key, value in given.items()}
        name = settings.pop("name")
        name = name if ":" in name else choose("policy", name.replace("_", "-"), (*_BUILT_IN, "distillation"))
        try:
            if name == "distillation":
                return self.syllabus.distillation(trainee, self.plan, **settings)
            policy = (_BUILT_IN.get(name) or import_named(name))(**settings)
        except OvdeployError:
            raise
        except Exception as error:
            raise InputError(f"The policy {name} cannot be made from {settings}: {gist(error)}.") from error
        if not isinstance(policy, Policy):
            raise InputError(f"{name} must give a subclass of ovdeploy.training.Policy.")
        return policy


def run_path(destination: Path, plan: Plan) -> Path:
    return Path(plan.checkpoints) if plan.checkpoints else beside(destination, ".training")


def checkpoint_path(destination: Path) -> Path:
    """Where the result's torch weights go. It is checked before any long work."""
    path = beside(destination, SUFFIX)
    _require_replaceable(path)
    return path


def check_outputs(destination: Path, plan: Plan, *inputs: Any) -> None:
    """No checkpoint that is written may take the place of one that is read."""
    read = {Path(given).resolve() for given in (*inputs, plan.teacher) if isinstance(given, str | os.PathLike)}
    for path in (checkpoint_path(destination), *([Path(plan.save_initial)] if plan.save_initial else [])):
        _require_replaceable(path)
        if path.resolve() in read:
            raise InputError(f"This run reads {path}, and would replace it. Choose another output.")


def _require_replaceable(path: Path) -> None:
    if path.exists() and not was_written_by_a_verb(path):
        raise InputError(f"{path} exists, and ovdeploy did not write it. Move it, or choose another output.")


def publish_trained(
    assignment: Assignment, judged: Judged, result: R, trainee: Trainee, recipe: Mapping[str, Any]
) -> R:
    """The bundle, and beside it the checkpoint that it was exported from."""
    draft = write_checkpoint(assignment.stage.root / f"weights{SUFFIX}", trainee.model, recipe)
    return publish_with_weights(assignment, judged, result, draft, recipe["verb"])


def publish_with_weights(assignment: Assignment, judged: Judged, result: R, draft: Path, verb: str) -> R:
    path, architecture = checkpoint_path(assignment.destination), assignment.source.manifest.source.get("architecture")
    weights = {"architecture": architecture, "path": assignment.stage.relative(path), "sha256": file_hash(draft)}
    result = assignment.publish(judged, dataclasses.replace(result, checkpoint=path), verb, weights)
    draft.replace(path)
    return result
