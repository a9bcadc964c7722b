"""Channel pruning with training between its steps: to a target, or as far as a budget allows."""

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

# Importance is measured on at most this many samples, or this many multiply-adds' worth, in so many batches.
_PROBE_SAMPLES, _PROBE_COST, _PROBE_BATCHES = 512, 1e11, 64
_FINEST_STEP = 1 / 4


class IterativePruner:
    def __init__(
        self,
        trainable: TrainableModel,
        pruner: Pruner,
        schedule: PruningSchedule,
        export: Callable[[TrainableModel], LoadedModel],
        evaluator: Evaluator | None,
        setup: TrainingSetup | None,
    ) -> None:
        self.trainable, self._export, self._evaluator, self.setup = trainable, export, evaluator, setup
        self.pruner, self._schedule = pruner, schedule
        self.history: list[Epoch] = []
        self.speedup_reached = False
        self.folder: RunFolder | None = None
        # The pruner counts a whole call, and only its layers.
        rows = len(next(iter(trainable.example.values()))) if trainable.source.signature.batched else 1
        self._total = max(total_multiply_adds(trainable) * rows, pruner.cost, 1)
        self._sample_cost = self._total / rows

    @property
    def most_macs(self) -> float:
        return self.pruner.most_saved / self._total

    def share_of(self, pruned: Pruned, *, in_channels: bool = False) -> float:
        return (
            pruned.channels_removed / max(self.pruner.channels, 1)
            if in_channels
            else self.pruner.saved(pruned) / self._total
        )

    def require_room(self, share: float = 0.0, *, in_channels: bool = False) -> None:
        pruner = self.pruner
        most = pruner.most_channels / max(pruner.channels, 1) if in_channels else self.most_macs
        if not most or share > most:
            alone = first_few((f"{name} ({why})" for name, why in pruner.left_alone.items()), 3) or "nothing"
            raise InputError(
                f"At most {most:.0%} of the model's {'channels' if in_channels else 'multiply-adds'} can be removed. "
                f"Not prunable: {alone}. Ask for less, or allow finer widths with --align."
            )

    def to_share(self, share: float, *, in_channels: bool = False) -> Pruned:
        """The training after the last step is left to the caller."""
        self.require_room(share, in_channels=in_channels)
        pruned = Pruned(self.trainable.module)
        while (missing := share - self.share_of(pruned, in_channels=in_channels)) > 1e-9:
            pruned = self._recovered(pruned, self._schedule.step_epochs) if pruned.steps else pruned
            # A last step that would be tiny joins the one before it.
            size = missing if missing < 1.25 * self._schedule.step else self._schedule.step
            pruned = self._step(pruned, size, in_channels=in_channels) or _exhausted()
        return pruned

    def to_speedup(self, is_fast_enough: Callable[[Bundle], bool]) -> Pruned:
        """Prune until the exported model is fast enough, or else as far as it goes."""
        self.require_room()
        pruned = Pruned(self.trainable.module)
        while further := self._step(pruned, self._schedule.step):
            if is_fast_enough(self.load(further).bundle):
                self.speedup_reached = True
                return further
            pruned = self._recovered(further, self._schedule.step_epochs)
        return pruned

    def within_budget(self, deadline: float) -> list[Pruned]:
        """Each model that is safely inside the budget, the smallest last; if there is none, the nearest."""
        self.require_room()
        pruned, size = Pruned(self.trainable.module), self._schedule.step
        safe: list[Pruned] = []
        nearest = None
        while (not nearest or time.monotonic() < deadline) and (further := self._step(pruned, size)):
            nearest, is_safe = self._tried(further)
            if is_safe:
                safe.append(pruned := nearest)
            elif self.setup or size <= _FINEST_STEP * self._schedule.step:
                break
            else:
                size /= 2
        assert nearest is not None
        return safe or [nearest]

    def load(self, pruned: Pruned) -> LoadedModel:
        return self._export(self.trainable.with_module(pruned.module))

    def start(self, pruned: Pruned, epochs: int | None = None, more: Sequence[Policy] = ()) -> Trainer:
        """`epochs` is for a short run between steps; the last one follows the user's options."""
        setup = self.setup
        assert setup is not None
        student = self.trainable.with_module(pruned.module).copy()
        if epochs is not None:
            setup = setup.with_config(dataclasses.replace(setup.config, epochs=epochs, min_epochs=0, policies=()))
        return Trainer(
            setup, student, [*setup.named_policies(), *more], self.folder, recovering=True, earlier=self.history
        )

    def _tried(self, pruned: Pruned) -> tuple[Pruned, bool]:
        """The model after as little training as makes it safe, and whether it is."""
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
        if not self.setup or not epochs:
            return pruned
        trainer = self.start(pruned, epochs)
        list(trainer.epochs())
        return self.finished(trainer, pruned)

    def finished(self, trainer: Trainer, pruned: Pruned) -> Pruned:
        self.history = trainer.whole_history
        return Pruned(trainer.best_model().module.requires_grad_(False), pruned.steps)

    def _step(self, pruned: Pruned, share: float, *, in_channels: bool = False) -> Pruned | None:
        wanted = share * (self.pruner.channels if in_channels else self._total)
        probes = self._probes and dataclasses.replace(self._probes, calls=self._calls())
        with torch.random.fork_rng(devices=[]):
            further = self.pruner.step(pruned, wanted, probes, in_channels=in_channels)
        if further:
            macs, channels = self.share_of(further), self.share_of(further, in_channels=True)
            journal.note(
                f"Step {len(further.steps)}: {macs:.1%} of multiply-adds and {channels:.1%} of channels are removed"
            )
        return further

    @functools.cached_property
    def _probes(self) -> Probes | None:
        if self.setup:
            return Probes((), self.setup.kind, self.setup.heads)
        if (evaluator := self._evaluator) is None:
            return None
        return Probes(
            (),
            output_kind(self.trainable, loss_name(self.trainable, evaluator.metric, evaluator.data)),
            decoded_heads(self.trainable),
        )

    def _calls(self) -> Iterator[Arguments]:
        """From the training data, or else the search samples: never from those of the verdict."""
        count = int(min(max(_PROBE_COST / self._sample_cost, _PROBE_BATCHES / 2), _PROBE_SAMPLES))
        if self.setup:
            batches = self.setup.batches
            data = batches.allowed(shuffled(len(batches.data))[:count])
        else:
            assert self._evaluator is not None
            search = self._evaluator.search_samples
            data = search.subset(range(min(count, len(search))))
        return self.trainable.calls(data, max(len(data) // _PROBE_BATCHES, 1))


def _exhausted() -> Pruned:
    raise InputError("No more channels can be removed, and the target is not reached. Ask for less.")


def total_multiply_adds(trainable: TrainableModel) -> int:
    """For one sample, as `inspect` counts them."""
    rows = module_rows(trainable.model, Example(trainable.call, trainable.example, {}))
    return sum(row.multiply_adds or 0 for row in rows)
