"""Makes candidates and scores them on the search samples. Each process of a search has one."""

from __future__ import annotations

import dataclasses
import errno
import functools
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.judging import Shipped
from ovdeploy.calibration.planning import first_recipe
from ovdeploy.calibration.precisions import Precision
from ovdeploy.calibration.quantizer import Recipe, calibrate
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.calibration.trials import Limits
from ovdeploy.checkpoints.nncf_internals import is_wrapped
from ovdeploy.checkpoints.own_format import SUFFIX, write_checkpoint
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.exporting.attempts import without_paths
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.results import jsonable
from ovdeploy.runtime.kernels import float_layer_names
from ovdeploy.training.balancing import balance
from ovdeploy.training.plan import Plan
from ovdeploy.training.run import Run
from ovdeploy.training.run_folder import Epoch
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.defaults import find_data, is_compressed
from ovdeploy.workflows.finetune import CALIBRATION_BATCH, student_of
from ovdeploy.workflows.models import as_bundle, display_name
from ovdeploy.workflows.narrowing import Narrowing, Pace
from ovdeploy.workflows.optimizing.records import Candidate
from ovdeploy.workflows.optimizing.study import note, noted
from ovdeploy.workflows.quantize import left_in_float
from ovdeploy.workflows.request import Request
from ovdeploy.workflows.schooling import School
from ovdeploy.workflows.sources import open_trainee

BUNDLE, WEIGHTS = "model.ov", f"weights{SUFFIX}"
INT8 = Precision("int8", weights_only=False)
_RANGES = {"minmax": "MINMAX", "quantile": "MEAN_QUANTILE"}
# Less than this is not worth a step of pruning.
LEAST_MACS = 0.02
# Trials of unequal length are compared at the same tenths of their training.
_REPORTS = 10


@dataclass(frozen=True)
class Job:
    request: Request
    plan: Plan
    destination: Path
    # The user's own ranges.
    search: Mapping[str, Any]


@dataclass(frozen=True)
class Made:
    bundle: Bundle
    title: str
    trainee: Trainee | None = None
    history: tuple[Epoch, ...] = ()


class Workshop:
    def __init__(self, job: Job, assignment: Assignment) -> None:
        self.job, self.assignment, self.placement = job, assignment, job.request.placement
        model, material, options = job.request.model, job.request.material, job.request.options
        self.school: School | None = None
        if material.train_data is not None:
            trainee = open_trainee(model, options, assignment)
            is_quantized = is_wrapped(trainee.module)
            self.school = School.open(assignment, trainee, job.plan, material, options, Team())
        else:
            assignment.source = assignment.enter_context(as_bundle(model, options))
            is_quantized = is_compressed(assignment.source)
            if (data := find_data(assignment.source) if material.data is None else material.data) is None:
                raise InputError("optimize needs real samples to judge by. Pass --data, or put them in ./data.")
            assignment.take_evidence(data, material.calibration_data, options)
        if is_quantized:
            raise InputError(f"{display_name(model)} is quantized already. Start from its float model.")

    @functools.cached_property
    def recipe(self) -> Recipe:
        """How `quantize` would begin."""
        source, placement = self.assignment.source, self.placement
        graph = source.read_model()
        ignored = left_in_float(graph, source, placement, calibrates=True)
        return first_recipe(graph, ignored, self.assignment.settings.device, placement.target_device)

    @functools.cached_property
    def pruner(self) -> Pruner | None:
        assert self.school is not None
        trainee = self.school.trainee
        try:
            return Pruner(trainee.module, trainee.example_call)
        except InputError as error:
            journal.note(f"Passing over pruning: {error}")
            return None

    def narrowing(self, school: School) -> Narrowing | None:
        if self.pruner is None:
            return None
        # A trial's time is best spent in one long run at the end.
        return Narrowing(self.assignment, school.trainee, school, self.pruner, Pace(step_epochs=0))

    def attempt(self, trial: optuna.Trial, folder: Path, make: Callable[[], Made]) -> Candidate:
        """Whatever goes wrong becomes the candidate's record. Its files end up in `folder`."""
        started, trials = time.monotonic(), self.assignment.trials
        outcome: dict[str, Any]
        try:
            made = make()
            shipped = Shipped.load(made.bundle, self.assignment.settings)
            screening = trials.screening(shipped.engine)
            # No search tuned a fixed candidate, so its margin lies on the other side: the verdict may yet pass it.
            allowed = trials.budget.allowed(screening.baseline)
            lenient = 2 * allowed - screening.aim
            is_inside = screening.drop <= (lenient if noted(trial).kind == "fixed" else screening.aim)
            outcome = {
                "title": made.title,
                "state": "complete",
                "achieved": screening.achieved,
                "drop": screening.drop,
                "accepted": is_inside,
                "borderline": not is_inside and screening.drop <= allowed,
                "size_bytes": made.bundle.size_bytes,
                "float_layers": float_layer_names(shipped.layers),
                "history": jsonable(made.history),
            }
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(made.bundle.path, folder / BUNDLE)
            if made.trainee:
                write_checkpoint(folder / WEIGHTS, made.trainee.model, {"verb": "optimize", **noted(trial).parameters})
        except optuna.TrialPruned as reason:
            outcome = {"state": "stopped", "error": str(reason)}
        except Exception as error:
            # A full disk would fail every trial alike.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO):
                raise
            journal.log.info("Candidate %d failed", trial.number, exc_info=True)
            told = gist(error) if isinstance(error, OvdeployError) else f"{type(error).__name__}: {gist(error)}"
            outcome = {"state": "failed", "error": without_paths(told)}
        return note(trial, noted(trial, seconds=round(time.monotonic() - started, 1), **outcome))

    def calibrated(self, source: Bundle, parameters: Mapping[str, Any]) -> Bundle:
        graph, usual, trials = source.read_model(), self.recipe, self.assignment.trials
        activations = parameters.get("activations", "auto")
        recipe = dataclasses.replace(
            usual,
            ignored=left_in_float(graph, source, self.placement, calibrates=True),
            ranges=_RANGES.get(parameters.get("ranges", ""), usual.ranges),
            asymmetric=usual.asymmetric if activations == "auto" else activations == "asymmetric",
            full_bias_correction=parameters.get("bias_correction") == "full",
            smoothing=parameters.get("smoothing", usual.smoothing),
        )
        quantized = calibrate(graph, source.signature, trials.split.calibration, recipe)
        return self.assignment.save(Calibrated(graph, quantized, pointwise=recipe.pointwise).build(), INT8, source)

    def searched(self, trial: optuna.Trial, seconds: float) -> Made:
        """Prune, train and quantize as the trial's parameters say; training must end within `seconds`."""
        parameters, trials = noted(trial).parameters, self.assignment.trials
        how, title = parameters.get("quantization", "calibrate"), title_of(parameters)
        if self.school is None:
            return Made(self.calibrated(self.assignment.source, parameters), title)
        changes = {name: value for name, value in parameters.items() if name in Plan.__dataclass_fields__}
        plan = dataclasses.replace(self.job.plan, min_epochs=0, **changes)
        school, history = self.school.following(plan), list[Epoch]()
        trainee, narrowing = school.trainee.copy(), self.narrowing(school)
        trials.limits = Limits(max(seconds, 1e-3))
        if is_pruned := bool(narrowing and parameters["macs"] >= LEAST_MACS):
            assert narrowing is not None
            run = narrowing.start(narrowing.to_share(parameters["macs"]))
            trainee, history = self._train(run, trial, plan.epochs), run.whole_history
            title += _cut(run)
        if how == "train":
            # The usual range of rates is for recovering from pruning, and far too high for this.
            rate = plan.lr if "lr" in self.job.search and not is_pruned else self.job.plan.lr
            gentle = dataclasses.replace(plan, epochs=quantized_epochs(plan.epochs, is_pruned=is_pruned), lr=rate)
            school = self.school.following(gentle)
            student = student_of(school, trainee, self.placement)
            run = school.start(
                student, [] if is_pruned else school.policies(student), None, recovering=False, earlier=history
            )
            any(run.may_stop for _ in run.epochs())
            return Made(run.best_shipped().bundle, title + _cut(run), run.best_trainee(), tuple(run.whole_history))
        if how == "calibrate":
            balance(trainee.module, list(trainee.calls(trials.split.calibration, CALIBRATION_BATCH)))
        bundle = trainee.export(self.assignment.stage.new_folder())
        return Made(
            self.calibrated(bundle, parameters) if how == "calibrate" else bundle, title, trainee, tuple(history)
        )

    def _train(self, run: Run, trial: optuna.Trial, epochs: int) -> Trainee:
        reported = 0
        for epoch in run.epochs():
            for tenth in range(reported + 1, _REPORTS * epoch.epoch // max(epochs, 1) + 1):
                trial.report(-epoch.drop, reported := tenth)
            # Worse than the others says little of one that is smaller than they are, and safe.
            if run.best and not run.best.is_safe and 0 < reported < _REPORTS and trial.should_prune():
                raise optuna.TrialPruned(f"behind the earlier trials after {epoch.epoch} of {epochs} epochs")
        return run.best_trainee()


def _cut(run: Run) -> str:
    """Its recipe, run again, would train for longer."""
    return ", cut short" * run.stopped.startswith("--timeout")


def quantized_epochs(epochs: int, *, is_pruned: bool) -> int:
    return -(-epochs // 4) if is_pruned else epochs


def title_of(parameters: Mapping[str, Any]) -> str:
    how = parameters.get("quantization", "calibrate")
    parts = [f"{parameters['macs']:.0%} pruned"] if parameters.get("macs", 0) >= LEAST_MACS else []
    parts.append({"calibrate": "INT8", "train": "INT8 by training", "none": "FP32"}[how])
    chosen = [
        name for name in ("ranges", "activations") if how == "calibrate" and parameters.get(name, "auto") != "auto"
    ]
    return ", ".join([*parts, *(f"{parameters[name]} {name}" for name in chosen)])
