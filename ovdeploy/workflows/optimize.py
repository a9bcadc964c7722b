"""`optimize`: the fastest model within the budget, by search over precision, pruning and training."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.calibration.trials import Limits
from ovdeploy.errors import BudgetError, InputError, choose
from ovdeploy.evaluation.budget import Budget
from ovdeploy.imports import import_extra
from ovdeploy.runtime.settings import MODES, Settings
from ovdeploy.training.plan import Plan
from ovdeploy.training.run_folder import Epoch, claimed, set_aside
from ovdeploy.workflows.assignment import Assignment, Terms, destination_for
from ovdeploy.workflows.benchmarking.results import Tuning
from ovdeploy.workflows.benchmarking.tuning import tune
from ovdeploy.workflows.defaults import only_float_bundle
from ovdeploy.workflows.models import ModelOptions
from ovdeploy.workflows.optimizing import space
from ovdeploy.workflows.optimizing.campaign import Campaign, Goals, speed_of
from ovdeploy.workflows.optimizing.fixed import FLOAT
from ovdeploy.workflows.optimizing.records import OBJECTIVES, Candidate, OptimizeResult
from ovdeploy.workflows.optimizing.study import FILE, MODELS, SAMPLERS, Study, quiet_optuna
from ovdeploy.workflows.optimizing.workshop import WEIGHTS, Job, Workshop
from ovdeploy.workflows.options import Placement, TrainingModelOptions
from ovdeploy.workflows.quantize_result import Speed, explain_miss
from ovdeploy.workflows.reproducing import arguments_of, check_recipe_file, write_recipe_file
from ovdeploy.workflows.resuming import identity_of, require_same
from ovdeploy.workflows.schooling import Material, beside, checkpoint_path, publish_with_weights
from ovdeploy.workflows.workers import LAUNCHERS

_FINALISTS, _FINAL_SECONDS = 4, 1.0
# A later, more elaborate candidate must be this much faster, since timings are no more exact.
_CLEARLY = 1.02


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
    model = only_float_bundle() if model is None else model
    asked, rest = arguments_of(optimize, locals()), dict(options)
    terms = Terms(Budget(drop, relative, confidence), Limits(timeout), metric, lower_is_better, device, asked)
    plan, own = Plan.take_from(rest), space.checked(search, trains=train_data is not None)
    mode, objective = choose("mode", mode, MODES), choose("objective", objective, OBJECTIVES)
    peer = baseline is not None and bool(choose("baseline", baseline, ["onnxruntime"]))
    given = sorted(options.keys() - rest.keys())
    goals = Goals(mode, objective, max_trials, parallel, choose("launcher", launcher, LAUNCHERS), peer)
    choose("sampler", sampler, SAMPLERS)
    _check(goals, given, trains=train_data is not None)
    destination = destination_for(model, output, "optimized")
    folder = beside(destination, ".study") if study is None else Path(study)
    checkpoint_path(destination)
    check_recipe_file(beside(destination, ".toml"))
    material, placement = (
        Material(data, train_data, calibration_data),
        Placement(ignore, quantize_postprocessing, target_device),
    )
    with Assignment(terms, destination) as assignment, quiet_optuna():
        assignment.enter_context(claimed(folder))
        if resume and not (folder / FILE).exists():
            raise InputError(f"There is no search to resume: {folder / FILE} does not exist. Leave out --resume.")
        # The other processes work inside this one's folder, which goes when it ends.
        job = Job(
            model,
            material,
            terms,
            plan,
            placement,
            cast(ModelOptions, rest),
            assignment.stage.root / "trial.ov",
            own,
            given,
        )
        shop = Workshop(job, assignment)
        if not resume:
            set_aside(folder, (FILE, MODELS))
        memory = Study(folder, sampler, plan.seed)
        aims = {"mode": mode, "objective": objective, "device": assignment.settings.device}
        identity = identity_of(assignment, shop.school, **vars(terms.budget), **vars(placement), **aims)
        require_same(folder, memory.identity, identity)
        memory.begin(identity)
        campaign = Campaign(shop, memory, goals)
        campaign.run()
        return _publish(campaign, *_winner(campaign))


def _check(goals: Goals, given: Sequence[str], *, trains: bool) -> None:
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


def _winner(campaign: Campaign) -> tuple[Candidate, Judged]:
    """The best candidate that the held-out samples pass. The float model is always among them, and comes last."""
    assignment, goals = campaign.shop.assignment, campaign.goals
    ranked, trials = campaign.ranked(), assignment.trials
    fallback = next((c for c in ranked if c.title == FLOAT and c.kind == "fixed"), None)
    if fallback is None:
        problem = next((c.error for c in campaign.study.candidates if c.title == FLOAT), None)
        raise InputError(f"Even the float model could not be scored: {problem or 'its metric is not a number'}.")
    cheap = [candidate for candidate in ranked if candidate.kind == "fixed"][:2]
    finalists = [candidate for rank, candidate in enumerate(ranked) if rank < _FINALISTS or candidate in cheap]
    if goals.objective == "speed" and len(finalists) > 1:
        # Their first timings were taken minutes apart.
        bundles = [assignment.source, *map(campaign.bundle_of, finalists)]
        reference, *timings = assignment.timings(bundles, _FINAL_SECONDS, goals.mode)
        timed = [
            dataclasses.replace(c, **speed_of(t, reference, goals.mode))
            for c, t in zip(finalists, timings, strict=True)
        ]
        finalists = sorted(timed, key=lambda c: -c.speedup * (_CLEARLY if c.kind == "fixed" else 1))
    better = list(itertools.takewhile(lambda c: c.number != fallback.number, finalists))
    rejected = math.inf
    for candidate in [*better, fallback]:
        # Trials like one that was rejected would only be more rolls of the dice, and use up the cheap ones' looks.
        is_spare = trials.looks_left > 2 and candidate.drop < rejected
        if candidate is not fallback and not (trials.looks_left > 1 if candidate.kind == "fixed" else is_spare):
            continue
        rejected = candidate.drop
        folder = assignment.stage.new_folder() / "winner"
        bundle = Bundle(shutil.copytree(campaign.bundle_of(candidate).path, folder))
        judged = trials.verdict(candidate.title, Shipped.load(bundle, assignment.settings))
        if judged.verdict.met and candidate.has_margin(judged.verdict, len(trials.split.search)):
            break
        if judged.verdict.met:
            journal.note(f"Passing over candidate {candidate.number}: it is too near the budget's edge")
    if candidate is fallback and goals.objective != "accuracy":
        journal.warn(
            "Nothing better than the float model came safely inside the budget. Try --train-data, or a larger --drop."
        )
    return candidate, judged


def _publish(campaign: Campaign, winner: Candidate, judged: Judged) -> OptimizeResult:
    assignment, goals, study = campaign.shop.assignment, campaign.goals, campaign.study
    tuning = _tuned(campaign, judged.bundle) if judged.verdict.met else None
    before, after = assignment.timings([assignment.source, judged.bundle], _FINAL_SECONDS, goals.mode)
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
    if assignment.terms.limits.deadline - time.monotonic() < 12 * _FINAL_SECONDS:
        journal.note("No time is left to tune the runtime settings; 'ovdeploy benchmark --tune' does it")
        return None
    settings = Settings(assignment.settings.device, campaign.goals.mode, bundle.manifest.inference_precision)
    try:
        tuning = tune(bundle, settings, [assignment.feed], seconds=_FINAL_SECONDS)
    except (InputError, OSError) as error:
        journal.note(f"The runtime settings were not tuned: {error}")
        return None
    return dataclasses.replace(tuning, model=str(assignment.destination))
