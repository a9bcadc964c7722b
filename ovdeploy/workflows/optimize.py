"""`optimize`: the fastest model within the budget, by search over precision, pruning and training."""

from __future__ import annotations

import dataclasses
import importlib.util
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.calibration.judging import Judged
from ovdeploy.errors import BudgetError, InputError, choose
from ovdeploy.evaluation.budget import Budget
from ovdeploy.imports import import_extra
from ovdeploy.runtime.settings import MODES, Settings
from ovdeploy.runtime.timing import time_for_a_choice
from ovdeploy.training.plan import Plan
from ovdeploy.training.run_folder import Epoch, claimed, set_aside
from ovdeploy.workflows.assignment import Assignment, destination_for
from ovdeploy.workflows.benchmarking.results import Tuning
from ovdeploy.workflows.benchmarking.tuning import tune
from ovdeploy.workflows.defaults import beside
from ovdeploy.workflows.optimizing import space
from ovdeploy.workflows.optimizing.campaign import Campaign, Goals, speed_of
from ovdeploy.workflows.optimizing.finals import FINAL_SECONDS, winner_of
from ovdeploy.workflows.optimizing.records import OBJECTIVES, Candidate, OptimizeResult
from ovdeploy.workflows.optimizing.study import FILE, MODELS, SAMPLERS, Study, quiet_optuna
from ovdeploy.workflows.optimizing.workshop import WEIGHTS, Job, Workshop
from ovdeploy.workflows.options import TrainingModelOptions
from ovdeploy.workflows.quantize_result import Speed, explain_miss
from ovdeploy.workflows.reproducing import check_recipe_file, write_recipe_file
from ovdeploy.workflows.request import Request
from ovdeploy.workflows.resuming import identity_of, require_same
from ovdeploy.workflows.schooling import checkpoint_path, publish_with_weights
from ovdeploy.workflows.workers import LAUNCHERS


def optimize(
    model: Any = None,
    data: Any = None,
    *,
    train_data: Any = None,
    drop: float = 0.01,
    relative: bool = False,
    confidence: float | None = None,
    metric: Any = None,
    lower_is_better: bool = False,
    timeout: float | None = None,
    max_trials: int | None = None,
    mode: str = "latency",
    objective: str = "speed",
    sampler: str = "tpe",
    search: Mapping[str, Any] | None = None,
    study: StrPath | None = None,
    resume: bool = False,
    parallel: int = 1,
    launcher: str = "local",
    baseline: str | None = None,
    calibration_data: Any = None,
    ignore: str | Sequence[str] = (),
    quantize_postprocessing: bool = False,
    target_device: str | None = None,
    device: str = "CPU",
    output: StrPath | None = None,
    **options: Unpack[TrainingModelOptions],
) -> OptimizeResult:
    """Search for the fastest model that loses at most `drop`, and publish it after a verdict on held-out samples.

    With `train_data` the search includes pruning, distillation and quantization-aware training. `candidates` in the
    result sums up all that was tried. The arguments are the flags of `ovdeploy optimize`: see docs/optimize.md.
    """
    request = Request.of(optimize, locals(), Budget(drop, relative, confidence))
    plan, own = Plan(**request.training), space.checked(search, trains=train_data is not None)
    mode, objective = choose("mode", mode, MODES), choose("objective", objective, OBJECTIVES)
    peer = baseline is not None and bool(choose("baseline", baseline, ["onnxruntime"]))
    goals = Goals(mode, objective, max_trials, parallel, choose("launcher", launcher, LAUNCHERS), peer)
    choose("sampler", sampler, SAMPLERS)
    _check(goals, request.training, trains=train_data is not None)
    destination = destination_for(request.model, output, "optimized")
    folder = beside(destination, ".study") if study is None else Path(study)
    checkpoint_path(destination)
    check_recipe_file(beside(destination, ".toml"))
    with Assignment(request.terms, destination) as assignment, quiet_optuna():
        assignment.enter_context(claimed(folder))
        if resume and not (folder / FILE).exists():
            raise InputError(f"There is no search to resume: {folder / FILE} does not exist. Leave out --resume.")
        # The other processes work inside this one's folder, which goes when it ends.
        shop = Workshop(Job(request, plan, assignment.stage.root / "trial.ov", own), assignment)
        if not resume:
            set_aside(folder, (FILE, MODELS))
        memory = Study(folder, sampler, plan.seed)
        aims = {"mode": mode, "objective": objective, "device": assignment.settings.device}
        identity = identity_of(assignment, shop.school, **vars(request.terms.budget), **vars(request.placement), **aims)
        require_same(folder, memory.identity, identity)
        memory.begin(identity)
        campaign = Campaign(shop, memory, goals)
        campaign.run()
        return _publish(campaign, *winner_of(campaign))


def _check(goals: Goals, given: Collection[str], *, trains: bool) -> None:
    if goals.parallel < 1 or (goals.max_trials or 0) < 0:
        raise InputError(
            f"--parallel is {goals.parallel} and --max-trials {goals.max_trials}; use 1 or more, and 0 or more."
        )
    if goals.launcher == "ray" and importlib.util.find_spec("ray") is None:
        import_extra("ray", "ray", "The Ray launcher")
    for name in set(given) & {"min_epochs", "checkpoints", "save_initial"}:
        raise InputError(f"--{name.replace('_', '-')} is for one run of training, and has no part in a search.")
    for name in set(given) - {"seed"} if not trains else ():
        raise InputError(f"--{name.replace('_', '-')} is for training; add --train-data.")


def _publish(campaign: Campaign, winner: Candidate, judged: Judged) -> OptimizeResult:
    assignment, goals, study = campaign.shop.assignment, campaign.goals, campaign.study
    bundles, mode = [assignment.source, judged.bundle], goals.mode
    (before, after), is_steady = time_for_a_choice(lambda: assignment.timings(bundles, FINAL_SECONDS, mode), mode)
    tuning = _tuned(campaign, judged.bundle) if judged.verdict.met and is_steady else None
    # One trial with nothing left to choose, or none at all.
    pinned = {"search": dict(winner.parameters), "max_trials": 1} if winner.kind == "searched" else {"max_trials": 0}
    searching = ("timeout", "search", "sampler", "parallel", "launcher", "study", "baseline")
    result = assignment.conclude(
        judged,
        OptimizeResult,
        Speed(speed_of(after, before, goals.mode)["speedup"], after.latency_ms.p50, before.latency_ms.p50),
        throughput=after.calls_per_second,
        recipe=assignment.recipe(dict.fromkeys(searching) | pinned),
        checkpoint=None,
        history=tuple(map(Epoch.from_json, winner.history)),
        mode=goals.mode,
        objective=goals.objective,
        winner=winner.number,
        candidates=tuple(study.candidates),
        tuning=tuning,
        study=study.folder,
        recipe_file=None,
    )
    if not result.met:
        raise BudgetError(explain_miss(result, None), result)
    weights = study.models_of(winner.number) / WEIGHTS
    if weights.exists() and campaign.shop.school:
        draft = Path(shutil.copy(weights, assignment.stage.root))
        result = publish_with_weights(assignment, judged, result, draft, "optimize")
    else:
        result = assignment.publish(judged, result, "optimize")
    file = write_recipe_file(beside(assignment.destination, ".toml"), "optimize", result.recipe, assignment.destination)
    return dataclasses.replace(result, recipe_file=file)


def _tuned(campaign: Campaign, bundle: Bundle) -> Tuning | None:
    assignment = campaign.shop.assignment
    if assignment.terms.limits.deadline - time.monotonic() < 12 * FINAL_SECONDS:
        journal.note("No time is left to tune the runtime settings; 'ovdeploy benchmark --tune' does it")
        return None
    settings = Settings(assignment.settings.device, campaign.goals.mode, bundle.manifest.inference_precision)
    try:
        tuning = tune(bundle, settings, [assignment.feed], seconds=FINAL_SECONDS)
    except (InputError, OSError) as error:
        journal.note(f"The runtime settings were not tuned: {error}")
        return None
    return dataclasses.replace(tuning, model=str(assignment.destination))
