"""Carries out one target of `prune`, and publishes what comes of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.calibration.judging import Judged
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.errors import BudgetError, InputError, ParityError
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.exporting.flattening import as_torch
from ovdeploy.pruning import thinning
from ovdeploy.pruning.gradual import MagnitudePruning
from ovdeploy.pruning.pruner import Pruned
from ovdeploy.runtime.examples import made_up
from ovdeploy.training.layers import feeding_no_layer, is_named, layers_of
from ovdeploy.training.plan import Plan
from ovdeploy.training.saving import load_checkpoint
from ovdeploy.workflows.narrowing import Narrowing
from ovdeploy.workflows.prune_result import PruneResult, differences, unmasked
from ovdeploy.workflows.quantize_result import explain_miss
from ovdeploy.workflows.schooling import publish_trained

UNTRAINED = "untrained"
_SCATTERED = (
    "Scattered zeros bring no speed and no smaller file: the IR stores and multiplies them like any other number. "
    "Only removed channels do, as with --macs, or --granularity filter with --thin."
)


@dataclass(frozen=True)
class Target:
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


class Pruning:
    def __init__(self, narrowing: Narrowing, target: Target, ignore: Sequence[str]) -> None:
        self.narrowing, self.target, self.ignore = narrowing, target, ignore
        self.assignment, self.trainee, self.school = narrowing.assignment, narrowing.trainee, narrowing.school
        self.stopped: str | None = None

    def run(self, plan: Plan) -> tuple[Pruned, Judged]:
        target, rewound = self.target, self._rewound(plan.seed)
        if plan.save_initial:
            write_checkpoint(
                plan.save_initial, self.trainee.with_module(rewound or self.trainee.module).model, {"verb": "prune"}
            )
        if not target.is_fixed:
            return self._smallest_that_passes()
        pruned, policy = Pruned(self.trainee.module), None
        if target.sparsity:
            pruned, policy = self._masked(rewound, plan)
        elif target.speedup:
            pruned = self.narrowing.to_speedup(target.speedup)
        elif share := target.ratio or target.macs:
            pruned = self.narrowing.to_share(share, in_channels=bool(target.ratio))
        pruned = pruned.applied_to(rewound) if rewound and not policy else pruned
        if self.school and (policy or pruned.steps):
            run = self.narrowing.start(pruned, more=[policy] if policy else [])
            judged = run.until_met(self._method)
            assert judged is not None
            pruned, self.stopped = self.narrowing.finished(run, pruned), run.stopped
            if not target.thin:
                return pruned, judged
            # The thinned model computes the same, so judging it is no new look.
            self.assignment.trials.looks -= 1
        pruned = self._thinned(pruned) if target.thin else pruned
        return pruned, self._judge(pruned)

    @property
    def _method(self) -> str:
        target = self.target
        masks = [f"{target.sparsity:.0%} masked by {target.granularity}"] if target.sparsity else []
        return ", ".join([*masks, *["thinned"] * target.thin]) or "pruned"

    def _smallest_that_passes(self) -> tuple[Pruned, Judged]:
        trials = self.assignment.trials
        for pruned in self.narrowing.within_budget()[::-1][: trials.looks_left]:
            judged = self._judge(pruned)
            if judged.verdict.met:
                break
        return pruned, judged

    def _judge(self, pruned: Pruned) -> Judged:
        shipped = self.narrowing.ship(pruned)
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

    def _thinned(self, pruned: Pruned) -> Pruned:
        trainee, random = self.trainee, np.random.default_rng(0)
        other = {s.name: made_up(s, trainee.example[s.name].shape, random) for s in trainee.source.signature.inputs}
        other = {name: other[name] if a.dtype.kind == "f" else a for name, a in trainee.example.items()}
        calls = [trainee.example_call, trainee.call.filled(as_torch(other))]
        thinned = thinning.thin(pruned.module, self.narrowing.pruner.groups, calls)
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

    def publish(self, pruned: Pruned, judged: Judged, recipe: dict[str, Any]) -> PruneResult:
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
            history=tuple(self.narrowing.history),
            ratio=self.narrowing.share_of(pruned, in_channels=True),
            left_alone=self.narrowing.pruner.left_alone | (unmasked(final) if self.target.sparsity else {}),
            **facts,
        )
        if wanted and not self.narrowing.speedup_reached:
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
    message = f"The model was chosen for {wanted:g}×, and is {measured:.2f}× as fast when timed again: timings vary."
    journal.warn(message)
    return message
