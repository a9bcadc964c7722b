"""`prune`: a model with fewer channels, whose gain in speed is measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.checkpoints.nncf_internals import is_wrapped
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.budget import Budget, NoBudget
from ovdeploy.pruning.magnitude import GRANULARITIES
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.training.plan import Plan
from ovdeploy.training.run_folder import RunFolder, claimed, set_aside
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.assignment import Assignment, destination_for
from ovdeploy.workflows.defaults import find_data
from ovdeploy.workflows.narrowing import Narrowing, Pace
from ovdeploy.workflows.options import TrainingModelOptions
from ovdeploy.workflows.prune_result import PruneResult
from ovdeploy.workflows.pruning_run import Pruning, Target
from ovdeploy.workflows.request import Request
from ovdeploy.workflows.schooling import School, check_outputs, checkpoint_path
from ovdeploy.workflows.sources import open_trainee
from ovdeploy.workflows.training_data import has_training_split


def prune(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float | None = None,
    relative: bool = False,
    confidence: float | None = None,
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

    With no such target, remove as much as `drop` allows, which is then one point by default. With a target, `drop`
    is optional, and a miss raises BudgetError. The arguments are the flags of `ovdeploy prune`: see docs/pruning.md.
    """
    target = Target(ratio, macs, speedup, sparsity, choose("granularity", granularity, GRANULARITIES), thin, rewind)
    has_budget = drop is not None or not target.is_fixed
    budget = Budget(0.01 if drop is None else drop, relative, confidence) if has_budget else NoBudget()
    request = Request.of(prune, locals(), budget)
    plan, pace = Plan(**request.training), Pace(step, step_epochs)
    if rewind is not None and plan.batch_norm is None:
        # The trained model's statistics say nothing of earlier weights.
        plan = dataclasses.replace(plan, batch_norm="adapt")
    plan = plan if has_budget else dataclasses.replace(plan, min_epochs=plan.epochs)
    destination, patterns = destination_for(request.model, output, "pruned"), request.placement.patterns
    checkpoint_path(destination)
    with Assignment(request.terms, destination) as assignment:
        trainee = _plain(open_trainee(request.model, request.options, assignment))
        school = _open_data(assignment, trainee, plan, request, target)
        pruner = Pruner(trainee.module, trainee.example_call, patterns, align)
        narrowing = Narrowing(assignment, trainee, school, pruner, pace)
        recipe = {"verb": "prune", **vars(target), **vars(pace), "align": align, **plan.described()}
        recipe["rewind"] = bool(rewind)
        if school:
            assignment.enter_context(claimed(school.run_path))
            set_aside(school.run_path)
            narrowing.folder = RunFolder(school.run_path, recipe)
        pruning = Pruning(narrowing, target, patterns)
        return pruning.publish(*pruning.run(plan), recipe)


def _plain(trainee: Trainee) -> Trainee:
    if is_wrapped(trainee.module):
        raise InputError("The model is quantized already. Prune its float weights (--float-weights), then quantize.")
    return trainee


def _open_data(assignment: Assignment, trainee: Trainee, plan: Plan, request: Request, target: Target) -> School | None:
    material, options = request.material, request.options
    check_outputs(assignment.destination, plan, trainee.model.path, target.rewind)
    is_lossless = target.thin and not target.sparsity
    data = find_data(trainee.source) if material.data is None else material.data
    if material.train_data is not None or (not is_lossless and has_training_split(data, trainee.source)):
        return School.open(assignment, trainee, plan, dataclasses.replace(material, data=data), options, Team())
    assignment.source = trainee.source
    if data is None and not isinstance(assignment.terms.budget, NoBudget):
        raise InputError(
            "A budget needs samples to judge by. Pass --data, or a target without --drop, such as --macs 0.3."
        )
    if target.rewind is not None:
        raise InputError("--rewind trains the pruned model again from earlier weights, so it needs --train-data.")
    if data is not None:
        assignment.take_evidence(data, None, options, calibrates=False)
    elif not is_lossless:
        journal.warn(
            "There is no data, so channels are chosen by their weights alone, and the accuracy is not measured."
        )
    if not is_lossless:
        journal.warn("There is no --train-data, so the model cannot recover: its accuracy will fall, often to chance.")
    return None
