"""The search behind `prune`, which offers pruned models for testing, and reports what was removed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.quantizer import Precision
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.nncf_internals import is_wrapped
from ovdeploy.checkpoints.own_format import write_checkpoint
from ovdeploy.compression.conclusion import conclude
from ovdeploy.compression.results import PruneResult
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.config.defaults import find_data
from ovdeploy.errors import BudgetError, InputError, ParityError
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.pruning.iterative import IterativePruner, total_multiply_adds
from ovdeploy.pruning.pruner import Pruned
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.search.qat import open_training, trained_title, while_training
from ovdeploy.settings.pruning import Target
from ovdeploy.simplifying.rewrites import HIDING_HEADS, rewrites_in, simplified_graphs
from ovdeploy.training.config import TrainingConfig
from ovdeploy.training.data import has_training_split
from ovdeploy.training.layers import layers_of
from ovdeploy.training.magnitude import MagnitudePruning
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.run_folder import check_outputs
from ovdeploy.training.saving import load_checkpoint
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.trainer import Trainer
from ovdeploy.transforms.base import Recipe, Transform
from ovdeploy.transforms.block_pruning import BlockPruning
from ovdeploy.transforms.channel_pruning import ChannelPruning
from ovdeploy.transforms.float_training import FloatTraining
from ovdeploy.transforms.masking import Masking, masked_copy
from ovdeploy.transforms.thinning import Thinning, thinned

UNTRAINED = "untrained"
# Narrow layers run less efficiently than the cost model takes them to, so its speed-up must exceed a target by this.
_SPEEDUP_MARGIN = 1.05
# Who allows a drop of 100 points asks nothing of the accuracy, so needs no samples.
_ANY_DROP = 1.0
# A model with a larger share of zero weights gets the warning below.
_NOTABLE_SPARSITY = 0.05
_UNSTRUCTURED = (
    "Unstructured sparsity makes the model no faster and no smaller: the IR stores and multiplies the zeros too. "
    "Only removing channels helps, as with --macs, or --granularity filter with --thin."
)


class Pruning:
    """The pass of `prune`: it prunes to a fixed target, or as far as the budget allows, and trains if it has the data.

    Args:
        iterative: What prunes and trains the model.
        target: What to remove.
        ignore: The modules to leave as they are.
        config: The training options.
        identity: What the checkpoint notes of the run that made it.
    """

    def __init__(
        self,
        iterative: IterativePruner,
        target: Target,
        ignore: Sequence[str],
        config: TrainingConfig,
        identity: Mapping[str, Any],
    ) -> None:
        self.iterative = iterative
        self.target = target
        self.ignore = ignore
        self._config = config
        self._identity = identity
        self.trainable = iterative.trainable
        self.setup = iterative.setup

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Yield pruned models for a held-out test.

        With a fixed target, that is the model pruned to it, or its epochs where it is trained. Without a target, those
        are the models inside the budget, smallest first, until one settles the search.
        """
        target = self.target
        config = self._config
        iterative = self.iterative
        rewound = self._rewound(self._config.seed)
        if config.save_initial:
            write_checkpoint(
                config.save_initial,
                self.trainable.with_module(rewound or self.trainable.module).model,
                {"verb": "prune"},
            )
        if not target.is_fixed:
            smallest_first = iterative.within_budget(session.request.limits.deadline)[::-1]
            for pruned in smallest_first[: session.evaluator.tests_left]:
                tested = yield self._candidate(session, pruned)
                if is_settled(tested, session):
                    break
            return None
        pruned = Pruned(self.trainable.module)
        policy = None
        if target.sparsity:
            pruned, policy = self._masked(target.sparsity, rewound)
        elif target.speedup:
            pruned = iterative.to_speedup(functools.partial(is_fast_enough, session, target.speedup))
        elif target.blocks:
            pruned = iterative.without_blocks(target.blocks)
        elif share := target.ratio or target.macs:
            pruned = iterative.to_share(share, in_channels=bool(target.ratio))
        if rewound and not policy:
            pruned = pruned.applied_to(rewound)
        if not (self.setup and (policy or pruned.steps or pruned.blocks)):
            yield self._candidate(session, pruned)
            return None
        trainer = iterative.start(pruned, more=[policy] if policy else [])
        stopped = yield from while_training(
            session, trainer, lambda: self._candidate(session, iterative.finished(trainer, pruned), trainer)
        )
        iterative.history = trainer.whole_history
        return stopped

    def conclude(self, session: CompressionSession, best: EvaluatedModel) -> PruneResult:
        """Check that the exported model answers as the pruned one does, and return the result of `prune`.

        It raises BudgetError if a --speedup cannot be reached at all.
        """
        iterative = self.iterative
        target = self.target
        final = self.trainable.with_module(best.details.module)
        parity = final.parity_with(best.bundle)
        if not parity.passed:
            raise ParityError(
                f"The pruned model's IR gives different outputs, so nothing was written: {parity.worst}.", parity
            )
        facts = differences(self.trainable, final)
        if self.setup:
            self.setup.warn_of_duplicates()
        if facts["sparsity"] > _NOTABLE_SPARSITY and (target.sparsity or target.thin):
            journal.warn(_UNSTRUCTURED)
        result = conclude(
            session,
            best,
            PruneResult,
            checkpoint=None,
            history=tuple(iterative.history),
            ratio=iterative.share_of(best.details, in_channels=True),
            removed_blocks=best.details.blocks,
            left_alone=iterative.pruner.left_alone | (unmasked(final) if target.sparsity else {}),
            **facts,
        )
        if target.speedup and not iterative.speedup_reached and result.speedup < target.speedup:
            raise BudgetError(
                f"With every prunable channel removed, the model is {result.speedup:.2f}× as fast, not "
                f"{target.speedup:g}×, so nothing was written. Ask for less, or quantize the result as well.",
                dataclasses.replace(result, met=False),
            )
        if target.speedup and result.speedup < target.speedup:
            slower = (
                f"The model was chosen for {target.speedup:g}×, and is {result.speedup:.2f}× as fast when timed again."
            )
            journal.warn(slower)
            return dataclasses.replace(result, warnings=(*result.warnings, slower))
        return result

    def _candidate(self, session: CompressionSession, pruned: Pruned, trainer: Trainer | None = None) -> Candidate:
        """Return a pruned model as a candidate, thinning it first if that was asked for."""
        recipe = self._recipe_of(pruned, trainer)
        method = recipe.title if self.target.sparsity or self.target.thin else "pruned"
        if self.target.thin:
            pruned = thinned(pruned.module, self.trainable, self.iterative.pruner)
        if trainer and not self.target.thin:
            title = trained_title(method, trainer)
            model = trainer.best_loaded()
        else:
            title = method
            model = self.iterative.load(pruned)
        weights = self.trainable.with_module(pruned.module).model
        return Candidate(
            title,
            _rewritten(model, session),
            recipe,
            save_weights=lambda path: write_checkpoint(path, weights, self._identity),
            details=pruned,
        )

    def _recipe_of(self, pruned: Pruned, trainer: Trainer | None) -> Recipe:
        """Return the transforms that made a pruned model, with the share removed and the epochs run."""
        options = {"epochs": max(trainer.best_epoch, 0)} if trainer else {}
        transforms: list[Transform] = []
        if self.target.sparsity:
            transforms.append(Masking(self.target.sparsity, self.target.granularity))
            if trainer:
                transforms.append(FloatTraining(options=options))
        elif self.target.blocks:
            transforms.append(BlockPruning(self.target.blocks, options=options))
        elif not self.target.thin:
            transforms.append(ChannelPruning(round(self.iterative.share_of(pruned), 4), options=options))
        if self.target.thin:
            transforms.append(Thinning())
        return Recipe(tuple(transforms))

    def _masked(self, sparsity: float, rewound: nn.Module | None) -> tuple[Pruned, MagnitudePruning]:
        """Return the model to start from, and the training policy that zeroes the share `sparsity` of its weights.

        If there is no training, or `rewound` gives earlier weights to start from, the model is masked already.
        """
        module = self.trainable.module
        # The last third of the epochs is for recovering at the final sparsity.
        ramp_epochs = max(self._config.epochs * 2 // 3, 1)
        policy = Masking(sparsity, self.target.granularity).policy(self.trainable, self.ignore, ramp_epochs)
        if self.setup and self._config.epochs and not rewound:
            return Pruned(module), policy
        return Pruned(masked_copy(rewound or module, policy, chosen_on=module)), policy

    def _rewound(self, seed: int) -> nn.Module | None:
        """Return the model with the earlier or fresh weights that --rewind names, or None without that option."""
        if self.target.rewind is None:
            return None
        if self.target.rewind != UNTRAINED:
            module = load_checkpoint(self.trainable.module, self.target.rewind)[0]
            if [p.shape for p in module.parameters()] != [p.shape for p in self.trainable.module.parameters()]:
                raise InputError(
                    f"{self.target.rewind} is pruned or quantized; rewind to weights of the model's own shapes."
                )
            return module
        module = copy_module(self.trainable.module)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for part in module.modules():
                reset = getattr(part, "reset_parameters", None)
                if reset:
                    reset()
            pairs = zip(module.named_parameters(), self.trainable.module.parameters(), strict=True)
            # Attention's own projections, tokens and positions have no such method.
            for (_, weight), trained in pairs:
                if weight.ndim > 1 and torch.equal(weight, trained):
                    nn.init.trunc_normal_(weight, std=0.02)
        return module


def is_fast_enough(session: CompressionSession, speedup: float, pruned: Bundle) -> bool:
    """Return whether the pruned model is at least `speedup` times as fast as the session's float model.

    The estimated cost must say so, which makes runs repeatable. The model is then timed too, and the answer is False if
    a steady timing falls clearly short.
    """
    device = session.settings.device
    # The pruned model has not been judged in BF16 yet, so both are compared in FP32.
    source = session.source.with_faster_precision(None)
    estimate = bundle_cost(source, session.feed, device) / bundle_cost(pruned, session.feed, device)
    if estimate < speedup * _SPEEDUP_MARGIN:
        journal.note(f"That is an estimated {estimate:.2f}× as fast")
        return False
    measured, reaches = session.is_faster(source, pruned, speedup)
    journal.note(f"That is an estimated {estimate:.2f}× as fast, and timed at {measured:.2f}×")
    return reaches is not False


def unmasked(trainable: TrainableModel) -> dict[str, str]:
    """Return the modules with weight matrices that masking leaves alone, each with the reason."""
    owners = (name.rpartition(".")[0] for name, weight in trainable.module.named_parameters() if weight.ndim > 1)
    layers = layers_of(trainable.module)
    return {name: "only convolutions and linear layers are masked" for name in owners if name and name not in layers}


def differences(before: TrainableModel, after: TrainableModel) -> dict[str, Any]:
    """Return the fields of a `PruneResult` that compare the pruned model with the one it came from."""
    old, new = (layers_of(side.module) for side in (before, after))
    macs = total_multiply_adds(after)
    float_macs = total_multiply_adds(before)
    weights = [parameter for parameter in after.module.parameters() if parameter.ndim > 1]
    widths = {name: (len(old[name].weight), len(layer.weight)) for name, layer in new.items()}
    return {
        "macs_removed": 1 - macs / max(float_macs, 1),
        "macs": macs,
        "float_macs": float_macs,
        "parameters": sum(parameter.numel() for parameter in after.module.parameters()),
        "float_parameters": sum(parameter.numel() for parameter in before.module.parameters()),
        "sparsity": sum(int((w == 0).sum()) for w in weights) / max(sum(w.numel() for w in weights), 1),
        "widths": {name: pair for name, pair in widths.items() if pair[0] != pair[1]},
    }


def require_float(trainable: TrainableModel) -> TrainableModel:
    """Return the model, or raise InputError if it has quantizers."""
    if is_wrapped(trainable.module):
        raise InputError("The model is quantized already. Prune its float weights (--float-weights), then quantize.")
    return trainable


def open_pruning_data(
    session: CompressionSession, trainable: TrainableModel, config: TrainingConfig, target: Target
) -> TrainingSetup | None:
    """Open whatever data `prune` was given, and return the set-up for training, or None with no training data.

    It raises InputError where pruning could harm a model and there are no samples to show it.
    """
    sources = session.request.sources
    check_outputs(session.destination, config, trainable.model.path, target.rewind)
    is_lossless = target.thin and not target.sparsity
    data = find_data(trainable.source) if sources.data is None else sources.data
    if sources.train_data is not None or (
        not is_lossless and has_training_split(data, trainable.source, session.request.options)
    ):
        return open_training(session, trainable, config, ProcessGroup(), dataclasses.replace(sources, data=data))
    session.source = trainable.source
    accepts_any_drop = target.is_fixed and session.request.budget.drop >= _ANY_DROP
    if data is None and not (is_lossless or accepts_any_drop):
        raise InputError(
            "Pruning can take a model's accuracy to chance, and there are no samples to measure it on. Pass --data. "
            "To prune whatever the accuracy, give a target such as --macs 0.3 with --drop 100%."
        )
    if target.rewind is not None:
        raise InputError("--rewind trains the pruned model again from earlier weights, so it needs --train-data.")
    if data is not None:
        session.open_data(data, None, calibrates=False)
    elif not is_lossless:
        journal.warn(
            "There is no data, so channels are chosen by their weights alone, and the accuracy is not measured."
        )
    if not is_lossless:
        journal.note("There is no --train-data, so the model cannot recover the accuracy that it loses")
    return None


def _rewritten(model: LoadedModel, session: CompressionSession) -> LoadedModel:
    """Return a pruned model with the exact rewrites, but for those that keep `optimize` from pruning it further."""
    bundle = model.bundle
    graphs = simplified_graphs(bundle.read_graphs(), bundle.manifest, session.feed, without=HIDING_HEADS)
    if not any(map(rewrites_in, graphs.values())):
        return model
    return session.load(session.save(graphs, Precision(bundle.manifest.precision), bundle))
