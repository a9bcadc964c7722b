"""Pruning with training between its steps: to a target, or as far as a budget allows."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from ovdeploy import journal
from ovdeploy.analysis.torch_table import module_rows
from ovdeploy.bundle.folder import Bundle
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.data.dataset import shuffled
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.formatting import format_drop
from ovdeploy.exporting.examples import Example
from ovdeploy.pruning.pruner import Probes, Pruned, Pruner
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.settings.pruning import PruningSchedule
from ovdeploy.training.losses import decoded_heads, loss_name, output_kind
from ovdeploy.training.policies import Policy
from ovdeploy.training.run_folder import Epoch, RunFolder
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.trainer import Trainer

# Importance is measured on at most this many samples.
_PROBE_SAMPLES = 512
# It is measured on fewer where those would take more multiply-adds than this.
_PROBE_COST = 1e11
# The samples are run in about this many batches.
_PROBE_BATCHES = 64
# Without training, a step that misses the budget is halved, down to this share of the usual step.
_FINEST_STEP = 1 / 4


class IterativePruner:
    """Prunes a model in steps, and trains it between them where there is training data.

    Attributes:
        trainable: The unpruned model.
        pruner: What chooses and cuts the channels of one step.
        setup: The training data and options, if there are any.
        history: The epochs that have been trained so far.
        speedup_reached: Whether `to_speedup` reached its target.
        folder: Where training writes its checkpoints, if anywhere.
    """

    def __init__(
        self,
        trainable: TrainableModel,
        pruner: Pruner,
        schedule: PruningSchedule,
        export: Callable[[TrainableModel], LoadedModel],
        evaluator: Evaluator | None,
        setup: TrainingSetup | None,
    ) -> None:
        self.trainable = trainable
        self._export = export
        self._evaluator = evaluator
        self.setup = setup
        self.pruner = pruner
        self._schedule = schedule
        self.history: list[Epoch] = []
        self.speedup_reached = False
        self.folder: RunFolder | None = None
        # The pruner counts a whole call, and only its layers.
        rows = len(next(iter(trainable.example.values()))) if trainable.source.signature.batched else 1
        self._total = max(total_multiply_adds(trainable) * rows, pruner.cost, 1)
        self._sample_cost = self._total / rows

    @property
    def most_macs(self) -> float:
        """The largest share of the model's multiply-adds that pruning can remove."""
        return self.pruner.most_saved / self._total

    def share_of(self, pruned: Pruned, *, in_channels: bool = False) -> float:
        """Return the share of the multiply-adds, or of the prunable channels, that a pruned model has lost."""
        return (
            pruned.channels_removed / max(self.pruner.channels, 1)
            if in_channels
            else self.pruner.saved(pruned) / self._total
        )

    def require_room(self, share: float = 0.0, *, in_channels: bool = False) -> None:
        """Raise InputError if the model cannot lose this share of its multiply-adds or channels, or any at all."""
        pruner = self.pruner
        most = pruner.most_channels / max(pruner.channels, 1) if in_channels else self.most_macs
        if not most or share > most:
            alone = first_few((f"{name} ({why})" for name, why in pruner.left_alone.items()), 3) or "nothing"
            raise InputError(
                f"At most {most:.0%} of the model's {'channels' if in_channels else 'multiply-adds'} can be removed. "
                f"Not prunable: {alone}. Ask for less, or allow finer widths with --align."
            )

    def to_share(self, share: float, *, in_channels: bool = False) -> Pruned:
        """Prune until this share of the multiply-adds or channels is gone. The caller trains after the last step."""
        self.require_room(share, in_channels=in_channels)
        pruned = Pruned(self.trainable.module)
        missing = share - self.share_of(pruned, in_channels=in_channels)
        while missing > 1e-9:
            if pruned.steps:
                pruned = self._recovered(pruned, self._schedule.step_epochs)
            # A last step that would be tiny joins the one before it.
            size = missing if missing < 1.25 * self._schedule.step else self._schedule.step
            further = self._step(pruned, size, in_channels=in_channels)
            if further is None:
                raise InputError("No more channels can be removed, and the target is not reached. Ask for less.")
            pruned = further
            missing = share - self.share_of(pruned, in_channels=in_channels)
        return pruned

    def without_blocks(self, count: int) -> Pruned:
        """Remove so many whole blocks, one at a time. The caller trains after the last."""
        most = len(self.pruner.blocks)
        if count > most:
            found = f" ({first_few(self.pruner.blocks, 3)})" if most else ""
            raise InputError(
                f"--blocks is {count}, but the model has {most} that can be removed{found}. A block is a member of a "
                "ModuleList or a Sequential that keeps its input's shape. Ask for fewer, or use --macs."
            )
        pruned = Pruned(self.trainable.module)
        for _ in range(count):
            if pruned.blocks:
                pruned = self._recovered(pruned, self._schedule.step_epochs)
            probes = self._probes and dataclasses.replace(self._probes, calls=self._calls())
            pruned = self.pruner.without_a_block(pruned, probes)
            journal.note(f"Removed {pruned.blocks[-1]}: {self.share_of(pruned):.1%} of multiply-adds are gone")
        return pruned

    def to_speedup(self, is_fast_enough: Callable[[Bundle], bool]) -> Pruned:
        """Prune until `is_fast_enough` accepts the exported bundle or no more can go, and return the last model.

        `speedup_reached` then tells which of the two happened.
        """
        self.require_room()
        pruned = Pruned(self.trainable.module)
        while further := self._step(pruned, self._schedule.step):
            if is_fast_enough(self.load(further).bundle):
                self.speedup_reached = True
                return further
            pruned = self._recovered(further, self._schedule.step_epochs)
        return pruned

    def within_budget(self, deadline: float) -> list[Pruned]:
        """Prune in steps until the budget is missed, no more can go, or `time.monotonic()` passes `deadline`.

        Return each step's model that was safely inside the budget on the search samples, with the smallest last. If
        none was, the list holds only the last one tried.
        """
        self.require_room()
        pruned = Pruned(self.trainable.module)
        size = self._schedule.step
        safe: list[Pruned] = []
        nearest = None
        while nearest is None or time.monotonic() < deadline:
            further = self._step(pruned, size)
            if further is None:
                break
            nearest, is_safe = self._tried(further)
            if is_safe:
                pruned = nearest
                safe.append(pruned)
            elif self.setup or size <= _FINEST_STEP * self._schedule.step:
                break
            else:
                size /= 2
        assert nearest is not None
        return safe or [nearest]

    def load(self, pruned: Pruned) -> LoadedModel:
        """Export a pruned model, and compile it for scoring."""
        return self._export(self.trainable.with_module(pruned.module))

    def start(self, pruned: Pruned, epochs: int | None = None, more: Sequence[Policy] = ()) -> Trainer:
        """Return a trainer for a copy of the pruned model, with the user's policies and those in `more`.

        `epochs` is for a short run between steps. Without it, the run follows the user's options.
        """
        setup = self.setup
        assert setup is not None
        student = self.trainable.with_module(pruned.module).copy()
        if epochs is not None:
            setup = setup.with_config(dataclasses.replace(setup.config, epochs=epochs, min_epochs=0, policies=()))
        return Trainer(
            setup, student, [*setup.named_policies(), *more], self.folder, recovering=True, earlier=self.history
        )

    def _tried(self, pruned: Pruned) -> tuple[Pruned, bool]:
        """Return the pruned model, and whether it is safely inside the budget on the search samples.

        If there is training data, the model is first trained until it gets there or the epochs run out.
        """
        if not self.setup:
            assert self._evaluator is not None
            score = self._evaluator.validate(self.load(pruned).engine)
            is_share = self._evaluator.metric.is_share
            journal.note(f"Drop {format_drop(score.drop, is_share)}, aiming at {format_drop(score.aim, is_share)}")
            return pruned, score.is_safe
        for epochs in (self._schedule.step_epochs, None):
            trainer = self.start(pruned, epochs)
            is_safe = any(trainer.may_stop for _ in trainer.epochs())
            pruned = self.finished(trainer, pruned)
            if is_safe:
                break
        return pruned, is_safe

    def _recovered(self, pruned: Pruned, epochs: int) -> Pruned:
        """Return a pruned model after so many epochs of training, or as it is if there is no training data."""
        if not self.setup or not epochs:
            return pruned
        trainer = self.start(pruned, epochs)
        list(trainer.epochs())
        return self.finished(trainer, pruned)

    def finished(self, trainer: Trainer, pruned: Pruned) -> Pruned:
        """Set `history` to the trainer's whole history, and return the pruned model with the trainer's best weights."""
        self.history = trainer.whole_history
        return dataclasses.replace(pruned, module=trainer.best_model().module.requires_grad_(False))

    def _step(self, pruned: Pruned, share: float, *, in_channels: bool = False) -> Pruned | None:
        """Remove a further share of the multiply-adds or channels, and tell the user. Return None if none can go."""
        wanted = share * (self.pruner.channels if in_channels else self._total)
        probes = self._probes and dataclasses.replace(self._probes, calls=self._calls())
        with torch.random.fork_rng(devices=[]):
            further = self.pruner.step(pruned, wanted, probes, in_channels=in_channels)
        if further:
            macs = self.share_of(further)
            channels = self.share_of(further, in_channels=True)
            journal.note(
                f"Step {len(further.steps)}: {macs:.1%} of multiply-adds and {channels:.1%} of channels are removed"
            )
        return further

    @functools.cached_property
    def _probes(self) -> Probes | None:
        """The settings for measuring channel importance, as `Probes` with no `calls` yet; None without data."""
        if self.setup:
            return Probes((), self.setup.kind, self.setup.heads)
        evaluator = self._evaluator
        if evaluator is None:
            return None
        return Probes(
            (),
            output_kind(self.trainable, loss_name(self.trainable, evaluator.metric, evaluator.data)),
            decoded_heads(self.trainable),
        )

    def _calls(self) -> Iterator[Arguments]:
        """Return the batches to measure importance on, from the training or search samples and never the held-out."""
        count = int(min(max(_PROBE_COST / self._sample_cost, _PROBE_BATCHES / 2), _PROBE_SAMPLES))
        if self.setup:
            batches = self.setup.batches
            data = batches.allowed(shuffled(len(batches.data))[:count])
        else:
            assert self._evaluator is not None
            search = self._evaluator.search_samples
            data = search.subset(range(min(count, len(search))))
        return self.trainable.calls(data, max(len(data) // _PROBE_BATCHES, 1))


def total_multiply_adds(trainable: TrainableModel) -> int:
    """Return a model's multiply-adds for one sample, as `inspect` counts them."""
    rows = module_rows(trainable.model, Example(trainable.call, trainable.example, {}, is_made_up=False))
    return sum(row.multiply_adds or 0 for row in rows)
