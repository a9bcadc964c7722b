"""Makes a study's candidates by their recipes, and scores them on the search samples."""

from __future__ import annotations

import dataclasses
import errno
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.checkpoints.own_format import SUFFIX, write_checkpoint
from ovdeploy.compression.request import Request
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import find_data
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.evaluation.limits import LimitReached, Limits
from ovdeploy.exporting.attempts import without_paths
from ovdeploy.results import jsonable
from ovdeploy.runtime.kernels import float_layer_names
from ovdeploy.runtime.sequences import Runner
from ovdeploy.search.qat import open_float_training
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.storage import record_of, save_record
from ovdeploy.search.study.supervisor import TrialSupervisor
from ovdeploy.training.config import TrainingConfig
from ovdeploy.transforms.base import Context, Recipe, Transform
from ovdeploy.transforms.coverage import warn_of_gap
from ovdeploy.transforms.fitting_data import FittingData
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.model import Model, Removal, TorchForm
from ovdeploy.transforms.registry import recipe_for, registered

# A candidate's files in the study's folder.
BUNDLE = "model.ov"
WEIGHTS = f"weights{SUFFIX}"
# Limits must have a timeout above zero.
LEAST_SECONDS = 1e-3


@dataclass(frozen=True)
class Job:
    """All that another process needs to run a study's trials.

    Attributes:
        request: The verb's arguments.
        config: The training options.
        destination: The path beside which that process makes its work folder.
        search: The user's own ranges.
        allow_resize: Whether a trial may change the tensor that the model takes.
        specialize: Whether a trial may lose classes or scripts that the data lacks.
        transforms: The registered transforms, some of which that process may not have seen.
    """

    request: Request
    config: TrainingConfig
    destination: Path
    search: Mapping[str, Any]
    allow_resize: bool = False
    specialize: bool = False
    transforms: list[type[Transform]] = field(default_factory=registered)


@dataclass(frozen=True)
class TrialModel:
    """A model that was made for a study, before it is scored.

    Attributes:
        bundle: The model, in the work folder.
        title: How it was made, in words for the user.
        torch: The torch weights that it was exported from, and their training.
        is_source: Whether it is the float model itself, whose scores are known.
        work: The share of the estimated time in INT8 that its rewrites leave.
        removed: The heads and neurons that it lacks.
    """

    bundle: Bundle
    title: str
    torch: TorchForm | None = None
    is_source: bool = False
    work: float = 1.0
    removed: Removal | None = None


def is_disk_failure(error: Exception) -> bool:
    """Return whether an error is that of a full or failing disk, which would fail every trial alike."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO)


class TrialRunner:
    """Opens the job's model and data, and then makes and scores candidates. Each process of a search has one."""

    def __init__(self, job: Job, session: CompressionSession) -> None:
        self.job = job
        self.session = session
        session.fits_transforms = True
        sources = job.request.sources
        self.setup = None if sources.train_data is None else open_float_training(session, job.config)
        if self.setup is None:
            session.open_source()
            data = find_data(session.source) if sources.data is None else sources.data
            if data is None:
                raise InputError("optimize needs real samples to evaluate on. Pass --data, or put them in ./data.")
            session.open_data(data, sources.calibration_data)
        self.context = Context(
            session, job.request.scope, job.request.limits, self.setup, may_specialize=job.specialize
        )

    def used_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return a trial's parameters without those, such as a drawn `lr`, that only apply to training after pruning.

        All are kept if the trial does prune, and so is any that the user named in --search.
        """
        if recipe_for(parameters).recovers:
            return dict(parameters)
        unused = {name for kind in registered() for name in kind.only_for_recovery} - self.job.search.keys()
        return {name: value for name, value in parameters.items() if name not in unused}

    def recipe_of(self, parameters: Mapping[str, Any]) -> Recipe:
        """Return the recipe that makes the trial with these parameters from this run's model."""
        return recipe_for(self.used_parameters(parameters)).without_idle(self.context)

    def searched(self, trial: optuna.Trial, seconds: float) -> TrialModel:
        """Make a trial's model by applying its recipe to the float model. Training must end within `seconds`."""
        parameters = record_of(trial).parameters
        recipe = self.recipe_of(parameters)
        limits = Limits(timeout=max(seconds, LEAST_SECONDS))
        context = dataclasses.replace(
            self.context, limits=limits, supervisor=TrialSupervisor(trial, recipe.title, limits)
        )
        warn_of_gap(recipe, context)
        torch = TorchForm(self.setup.trainable) if self.setup and not recipe.base.only_rewrites else None
        model = Model.of(self.session.source, torch)
        work = 1.0
        removed = None
        for step, made in recipe.results(model, context):
            model = made
            removed = made.removed or removed
            if step is next(reversed(recipe.rewrites.steps), None):
                work = context.once(Yardstick).work_of(model)
        title = recipe.title
        for transform in recipe:
            title = transform.retitle(title)
        if model.torch and model.torch.timed_out:
            # The recipe would train for longer.
            title += ", cut short"
        return TrialModel(context.bundle_of(model), title, model.torch, work=work, removed=removed)

    def attempt(self, trial: optuna.Trial, folder: Path, make: Callable[[], TrialModel]) -> StudyTrial:
        """Call `make` to build the trial's model, score it, copy its files to `folder`, and return its record.

        An error gives a record whose state is "failed" or "stopped". Only a full or failing disk is raised.
        """
        started = time.monotonic()
        try:
            made = make()
            record = self._scored(record_of(trial), made)
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(made.bundle.path, folder / BUNDLE)
            if made.torch:
                write_checkpoint(
                    folder / WEIGHTS, made.torch.trainable.model, {"verb": "optimize", **record.parameters}
                )
        except (optuna.TrialPruned, LimitReached) as reason:
            record = record_of(trial, state="stopped", error=str(reason))
        except Exception as error:
            if is_disk_failure(error):
                raise
            journal.log.info("Candidate %d failed", trial.number, exc_info=True)
            told = gist(error) if isinstance(error, OvdeployError) else f"{type(error).__name__}: {gist(error)}"
            record = record_of(trial, state="failed", error=without_paths(told))
        return save_record(trial, dataclasses.replace(record, seconds=round(time.monotonic() - started, 1)))

    def _scored(self, record: StudyTrial, made: TrialModel) -> StudyTrial:
        """Return a candidate's record, completed with its model's score on the search samples."""
        loaded = self.session.load(made.bundle)
        evaluator = self.session.evaluator_for(made.bundle)
        engine = evaluator.reference if made.is_source else loaded.engine
        is_fitted = any(transform.is_fitted for transform in recipe_for(record.parameters))
        scores = evaluator.search_scores(
            engine, without_spare=is_fitted and self.context.once(FittingData).uses_spare_samples
        )
        faults = evaluator.budget.harm_to_avoid(scores)
        # No search tuned a fixed candidate, so its held-out test decides, as in `quantize`.
        is_inside = (
            not evaluator.is_hopeless(scores) if record.kind == "fixed" else scores.drop <= evaluator.aim(scores)
        )
        return dataclasses.replace(
            record,
            title=made.title,
            state="complete",
            achieved=scores.achieved,
            drop=scores.drop,
            accepted=is_inside and not faults,
            borderline=not is_inside and scores.drop <= evaluator.allowed_drop and not faults,
            error="; ".join(faults) or None,
            size_bytes=made.bundle.size_bytes,
            float_layers=float_layer_names(loaded.layers),
            history=jsonable(made.torch.history if made.torch else ()),
            work=round(made.work, 3),
            removed=jsonable(made.removed),
            distance=0.0 if made.is_source else self._distance(engine, made.bundle),
            estimate=scores.tightest.estimate,
            standard_error=scores.tightest.error_of_estimate,
            margin=evaluator.margin(scores.tightest),
        )

    def _distance(self, engine: Runner, bundle: Bundle) -> float:
        """Return a candidate's output error. It only steers the search, so it is NaN if it cannot be measured."""
        try:
            return self.context.once(Yardstick).error_of(engine, bundle.manifest)
        except Exception:
            journal.log.info("Measuring the output error failed", exc_info=True)
            return math.nan
