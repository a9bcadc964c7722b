"""`prune`: a model with fewer channels, whose gain in speed is measured."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack, cast

import numpy as np
import torch
from torch import nn

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.judging import Judged
from ovdeploy.calibration.trials import Limits
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.nncf_internals import is_wrapped
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.errors import BudgetError, InputError, ParityError, choose
from ovdeploy.evaluation.budget import Budget, NoBudget, Verdict
from ovdeploy.exporting.flattening import as_torch
from ovdeploy.pruning import thinning
from ovdeploy.pruning.gradual import MagnitudePruning
from ovdeploy.pruning.magnitude import GRANULARITIES
from ovdeploy.pruning.pruner import Pruned, Pruner
from ovdeploy.runtime.examples import made_up
from ovdeploy.training.layers import feeding_no_layer, is_named, layers_of
from ovdeploy.training.plan import Plan
from ovdeploy.training.run_folder import RunFolder, claimed, set_aside
from ovdeploy.training.saving import load_checkpoint
from ovdeploy.training.team import Team
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.assignment import Assignment, Terms, destination_for
from ovdeploy.workflows.defaults import find_data, only_float_bundle
from ovdeploy.workflows.models import ModelOptions
from ovdeploy.workflows.narrowing import Narrowing, Pace
from ovdeploy.workflows.options import TrainingModelOptions
from ovdeploy.workflows.prune_result import PruneResult, differences, unmasked
from ovdeploy.workflows.quantize_result import explain_miss
from ovdeploy.workflows.reproducing import arguments_of
from ovdeploy.workflows.schooling import (
    Material,
    School,
    check_outputs,
    checkpoint_path,
    has_training_split,
    publish_trained,
)
from ovdeploy.workflows.sources import open_trainee

UNTRAINED = "untrained"
_SCATTERED = (
    "Scattered zeros bring no speed and no smaller file: the IR stores and multiplies them like any other number. "
    "Only removed channels do, as with --macs, or --granularity filter with --thin."
)


@dataclass(frozen=True)
class _Target:
    ratio: float | None
    macs: float | None
    speedup: float | None
    sparsity: float | None
    granularity: str
    thin: bool
    rewind: StrPath | None

    def __post_init__(self) -> None:
        named = [f"--{name}" for name in ("ratio", "macs", "speedup", "sparsity") if getattr(self, name) is not None]
        if len(named) > 1 or (self.thin and named and self.sparsity is None):
            raise InputError(f"{' and '.join([*named, '--thin'][:2])} are different targets; give one.")
        for name in ("ratio", "macs", "sparsity"):
            if (share := getattr(self, name)) is not None and not 0 < share < 1:
                raise InputError(f"--{name} is {share}; it is the share to remove, between 0 and 1, such as 0.3.")
        if self.speedup is not None and not 1 < self.speedup < math.inf:
            raise InputError(f"--speedup is {self.speedup}; it must be above 1, such as 1.5.")
        if self.rewind is not None and not named:
            raise InputError("--rewind needs a fixed target: --sparsity, --ratio, --macs or --speedup.")

    @property
    def is_fixed(self) -> bool:
        return bool(self.ratio or self.macs or self.speedup or self.sparsity or self.thin)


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
    model = only_float_bundle() if model is None else model
    asked = arguments_of(prune, locals())
    target = _Target(ratio, macs, speedup, sparsity, choose("granularity", granularity, GRANULARITIES), thin, rewind)
    has_budget, rest = drop is not None or not target.is_fixed, dict(options)
    budget = Budget(0.01 if drop is None else drop, relative, confidence) if has_budget else NoBudget()
    plan, pace = Plan.take_from(rest), Pace(step, step_epochs)
    if rewind is not None and plan.batch_norm is None:
        # The trained model's statistics say nothing of earlier weights.
        plan = dataclasses.replace(plan, batch_norm="adapt")
    plan = plan if has_budget else dataclasses.replace(plan, min_epochs=plan.epochs)
    destination, patterns = destination_for(model, output, "pruned"), [ignore] if isinstance(ignore, str) else ignore
    checkpoint_path(destination)
    with Assignment(Terms(budget, Limits(timeout), metric, lower_is_better, device, asked), destination) as assignment:
        trainee = _plain(open_trainee(model, cast(ModelOptions, rest), assignment))
        school = _open_data(assignment, trainee, plan, Material(data, train_data), cast(ModelOptions, rest), target)
        pruning = _Pruning(assignment, trainee, school, target, patterns)
        narrowing = Narrowing(
            assignment, trainee, school, Pruner(trainee.module, trainee.example_call, patterns, align), pace
        )
        recipe = {"verb": "prune", **vars(target), **vars(pace), "align": align, **plan.described()} | {
            "rewind": bool(rewind)
        }
        if school:
            assignment.enter_context(claimed(school.run_path))
            set_aside(school.run_path)
            narrowing.folder = RunFolder(school.run_path, recipe)
        pruned, judged = pruning.run(narrowing, plan)
        return pruning.publish(narrowing, pruned, judged, recipe)


def _plain(trainee: Trainee) -> Trainee:
    if is_wrapped(trainee.module):
        raise InputError("The model is quantized already. Prune its float weights (--float-weights), then quantize.")
    return trainee


def _open_data(
    assignment: Assignment, trainee: Trainee, plan: Plan, material: Material, options: ModelOptions, target: _Target
) -> School | None:
    check_outputs(assignment.destination, plan, trainee.model.path, target.rewind)
    is_lossless = target.thin and not target.sparsity
    data = find_data(trainee.source) if material.data is None else material.data
    if material.train_data is not None or (not is_lossless and has_training_split(data, trainee.source)):
        return School.open(assignment, trainee, plan, Material(data, material.train_data), options, Team())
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


@dataclass
class _Pruning:
    assignment: Assignment
    trainee: Trainee
    school: School | None
    target: _Target
    ignore: Sequence[str]
    stopped: str | None = None

    def run(self, narrowing: Narrowing, plan: Plan) -> tuple[Pruned, Judged]:
        target, rewound = self.target, self._rewound(plan.seed)
        if plan.save_initial:
            write_checkpoint(
                plan.save_initial, self.trainee.with_module(rewound or self.trainee.module).model, {"verb": "prune"}
            )
        if not target.is_fixed:
            return self._smallest_that_passes(narrowing)
        pruned, policy = Pruned(self.trainee.module), None
        if target.sparsity:
            pruned, policy = self._masked(rewound, plan)
        elif target.speedup:
            pruned = narrowing.to_speedup(target.speedup)
        elif share := target.ratio or target.macs:
            pruned = narrowing.to_share(share, in_channels=bool(target.ratio))
        pruned = pruned.applied_to(rewound) if rewound and not policy else pruned
        if self.school and (policy or pruned.steps):
            run = narrowing.start(pruned, more=[policy] if policy else [])
            judged = run.until_met(self._method)
            assert judged is not None
            pruned, self.stopped = narrowing.finished(run, pruned), run.stopped
            if not target.thin:
                return pruned, judged
            # The thinned model computes the same, so judging it is no new look.
            self.assignment.trials.looks -= 1
        pruned = self._thinned(narrowing, pruned) if target.thin else pruned
        return pruned, self._judge(narrowing, pruned)

    @property
    def _method(self) -> str:
        target = self.target
        masks = [f"{target.sparsity:.0%} masked by {target.granularity}"] if target.sparsity else []
        return ", ".join([*masks, *["thinned"] * target.thin]) or "pruned"

    def _smallest_that_passes(self, narrowing: Narrowing) -> tuple[Pruned, Judged]:
        trials = self.assignment.trials
        for pruned in narrowing.within_budget()[::-1][: trials.looks_left]:
            judged = self._judge(narrowing, pruned)
            if judged.verdict.met:
                break
        return pruned, judged

    def _judge(self, narrowing: Narrowing, pruned: Pruned) -> Judged:
        shipped = narrowing.ship(pruned)
        if self.assignment.evidence:
            return self.assignment.trials.verdict(self._method, shipped)
        return Judged(self._method, shipped.bundle, shipped.layers, Verdict.unjudged())

    def _masked(self, rewound: nn.Module | None, plan: Plan) -> tuple[Pruned, MagnitudePruning]:
        target, module = self.target, self.trainee.module
        layers = layers_of(module)
        ends = {"filter": feeding_no_layer(module, layers, self.trainee.example_call), "channel": list(layers)[:1]}
        names = [n for n in layers if n not in ends.get(target.granularity, ()) and not is_named(n, self.ignore)]
        if not names or not target.sparsity:
            raise InputError(f"The model has no layer that can be masked by {target.granularity}.")
        # The last third of the epochs is for recovering at the final sparsity.
        ramp = max(plan.epochs * 2 // 3, 1)
        policy = MagnitudePruning(target.sparsity, granularity=target.granularity, layers=names, end_epoch=ramp)
        if self.school and plan.epochs and not rewound:
            return Pruned(module), policy
        policy.hold_masks_of(module)
        masked = copy_module(rewound or module)
        policy.apply(masked)
        return Pruned(masked), policy

    def _thinned(self, narrowing: Narrowing, pruned: Pruned) -> Pruned:
        trainee, random = self.trainee, np.random.default_rng(0)
        other = {s.name: made_up(s, trainee.example[s.name].shape, random) for s in trainee.source.signature.inputs}
        other = {name: other[name] if a.dtype.kind == "f" else a for name, a in trainee.example.items()}
        calls = [trainee.example_call, trainee.call.filled(as_torch(other))]
        thinned = thinning.thin(pruned.module, narrowing.pruner.groups, calls)
        if not thinned.channels_removed:
            journal.warn("No whole channel is masked in all the layers that share it, so none could be removed.")
        return thinned

    def _rewound(self, seed: int) -> nn.Module | None:
        if self.target.rewind is None:
            return None
        if self.target.rewind != UNTRAINED:
            module = load_checkpoint(self.trainee.module, self.target.rewind)[0]
            if [p.shape for p in module.parameters()] != [p.shape for p in self.trainee.module.parameters()]:
                raise InputError(
                    f"{self.target.rewind} is pruned or quantized; rewind to weights of the model's own shapes."
                )
            return module
        module = copy_module(self.trainee.module)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for part in module.modules():
                getattr(part, "reset_parameters", lambda: None)()
            pairs = zip(module.named_parameters(), self.trainee.module.parameters(), strict=True)
            # Attention's own projections, tokens and positions have no such method.
            for (_, weight), trained in pairs:
                if weight.ndim > 1 and torch.equal(weight, trained):
                    nn.init.trunc_normal_(weight, std=0.02)
        return module

    def publish(self, narrowing: Narrowing, pruned: Pruned, judged: Judged, recipe: dict[str, Any]) -> PruneResult:
        assignment, final, wanted = self.assignment, self.trainee.with_module(pruned.module), self.target.speedup
        if not (parity := final.parity_with(judged.bundle)).passed:
            raise ParityError(
                f"The pruned model's IR answers differently, so nothing was written: {parity.worst}.", parity
            )
        facts = differences(self.trainee, final)
        if self.school:
            self.school.remark()
        if facts["sparsity"] > 0.05 and (self.target.sparsity or self.target.thin):
            journal.warn(_SCATTERED)
        result = assignment.conclude(
            judged,
            PruneResult,
            checkpoint=None,
            history=tuple(narrowing.history),
            ratio=narrowing.share_of(pruned, in_channels=True),
            left_alone=narrowing.pruner.left_alone | (unmasked(final) if self.target.sparsity else {}),
            **facts,
        )
        if wanted and not narrowing.speedup_reached:
            raise BudgetError(
                f"With all that can be removed gone, the model is {result.speedup:.2f}× as fast, not {wanted:g}×, so "
                "nothing was written. Ask for less, or quantize the result as well.",
                dataclasses.replace(result, met=False),
            )
        if wanted and result.speedup < wanted:
            result = dataclasses.replace(result, warnings=(*result.warnings, _slower(result.speedup, wanted)))
        if result.met is False:
            raise BudgetError(
                explain_miss(result, self.stopped, ["a smaller target", "--train-data, or more of it"]), result
            )
        return publish_trained(assignment, judged, result, final, recipe)


def _slower(measured: float, wanted: float) -> str:
    message = f"The model reached {wanted:g}× when it was chosen, and {measured:.2f}× when timed again: timings vary."
    journal.warn(message)
    return message
