"""Channel pruning with training between its steps: to a target, or as far as a budget allows."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ovdeploy import journal
from ovdeploy.calibration.judging import Shipped
from ovdeploy.checkpoints.conventions import Arguments
from ovdeploy.data.dataset import shuffled
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.budget import format_drop
from ovdeploy.pruning.pruner import Probes, Pruned, Pruner
from ovdeploy.training.losses import loss_name, output_kind
from ovdeploy.training.policies import Policy
from ovdeploy.training.run import Run
from ovdeploy.training.run_folder import Epoch, RunFolder
from ovdeploy.training.syllabus import decoded_heads
from ovdeploy.training.trainee import Trainee
from ovdeploy.workflows.assignment import Assignment
from ovdeploy.workflows.prune_result import total_multiply_adds
from ovdeploy.workflows.schooling import School

# Importance is measured on at most this many samples, or this many multiply-adds' worth, in so many batches.
_PROBE_SAMPLES, _PROBE_COST, _PROBE_BATCHES = 512, 1e11, 64
_FINEST_STEP = 1 / 4


@dataclass(frozen=True)
class Pace:
    """The share that one step removes, and the epochs of training after it."""

    step: float = 0.1
    step_epochs: int = 1

    def __post_init__(self) -> None:
        if not 0 < self.step <= 1 or self.step_epochs < 0:
            raise InputError(f"--step is {self.step} and --step-epochs {self.step_epochs}; use 0 to 1, and 0 or more.")


class Narrowing:
    def __init__(
        self, assignment: Assignment, trainee: Trainee, school: School | None, pruner: Pruner, pace: Pace
    ) -> None:
        self.assignment, self.trainee, self.school = assignment, trainee, school
        self.pruner, self._pace = pruner, pace
        self.history: list[Epoch] = []
        self.speedup_reached = False
        self.folder: RunFolder | None = None
        # The pruner counts a whole call, and only its layers.
        rows = len(next(iter(trainee.example.values()))) if trainee.source.signature.batched else 1
        self._total = max(total_multiply_adds(trainee) * rows, pruner.cost, 1)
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
                f"Left alone: {alone}. Ask for less, or allow finer widths with --align."
            )

    def to_share(self, share: float, *, in_channels: bool = False) -> Pruned:
        """The training after the last step is left to the caller."""
        self.require_room(share, in_channels=in_channels)
        pruned = Pruned(self.trainee.module)
        while (missing := share - self.share_of(pruned, in_channels=in_channels)) > 1e-9:
            pruned = self._recovered(pruned, self._pace.step_epochs) if pruned.steps else pruned
            # A last step that would be tiny joins the one before it.
            size = missing if missing < 1.25 * self._pace.step else self._pace.step
            pruned = self._step(pruned, size, in_channels=in_channels) or _exhausted()
        return pruned

    def to_speedup(self, speedup: float) -> Pruned:
        """As far as it goes, if the speed-up is out of reach."""
        self.require_room()
        pruned = Pruned(self.trainee.module)
        while further := self._step(pruned, self._pace.step):
            if self._speedup_of(further) >= speedup:
                self.speedup_reached = True
                return further
            pruned = self._recovered(further, self._pace.step_epochs)
        return pruned

    def within_budget(self) -> list[Pruned]:
        """Each model that is safely inside the budget, the smallest last; if there is none, the nearest."""
        self.require_room()
        trials, pruned, size = self.assignment.trials, Pruned(self.trainee.module), self._pace.step
        safe: list[Pruned] = []
        nearest = None
        while (not nearest or time.monotonic() < trials.limits.deadline) and (further := self._step(pruned, size)):
            nearest, is_safe = self._tried(further)
            if is_safe:
                safe.append(pruned := nearest)
            elif self.school or size <= _FINEST_STEP * self._pace.step:
                break
            else:
                size /= 2
        assert nearest is not None
        return safe or [nearest]

    def ship(self, pruned: Pruned) -> Shipped:
        return self.trainee.with_module(pruned.module).ship(
            self.assignment.stage.new_folder(), self.assignment.settings
        )

    def start(self, pruned: Pruned, epochs: int | None = None, more: Sequence[Policy] = ()) -> Run:
        """`epochs` is for a short run between steps; the last one follows the user's plan."""
        school = self.school
        assert school is not None
        student = self.trainee.with_module(pruned.module).copy()
        if epochs is not None:
            school = school.following(dataclasses.replace(school.plan, epochs=epochs, min_epochs=0, policies=()))
        return school.start(
            student, [*school.policies(student), *more], self.folder, recovering=True, earlier=self.history
        )

    def _speedup_of(self, pruned: Pruned) -> float:
        bundles = [self.trainee.source, self.ship(pruned).bundle]
        (before, after), is_steady = self.assignment.latencies(bundles)
        if not is_steady:
            journal.assume("speed follows the multiply-adds where timings are noisy, which promises too much")
            return 1 / (1 - self.share_of(pruned))
        journal.note(f"That is {before / after:.2f}× as fast")
        return before / after

    def _tried(self, pruned: Pruned) -> tuple[Pruned, bool]:
        """The model after as little training as makes it safe, and whether it is."""
        if not self.school:
            screening = self.assignment.trials.screening(self.ship(pruned).engine)
            is_share = self.assignment.trials.referee.metric.is_share
            journal.note(
                f"Drop {format_drop(screening.drop, is_share)}, aiming at {format_drop(screening.aim, is_share)}"
            )
            return pruned, screening.is_safe
        for epochs in (self._pace.step_epochs, None):
            run = self.start(pruned, epochs)
            is_safe = any(run.may_stop for _ in run.epochs())
            pruned = self.finished(run, pruned)
            if is_safe:
                break
        return pruned, is_safe

    def _recovered(self, pruned: Pruned, epochs: int) -> Pruned:
        if not self.school or not epochs:
            return pruned
        run = self.start(pruned, epochs)
        list(run.epochs())
        return self.finished(run, pruned)

    def finished(self, run: Run, pruned: Pruned) -> Pruned:
        self.history = run.whole_history
        return Pruned(run.best_trainee().module.requires_grad_(False), pruned.steps)

    def _step(self, pruned: Pruned, share: float, *, in_channels: bool = False) -> Pruned | None:
        wanted = share * (self.pruner.channels if in_channels else self._total)
        probes = self._probes and dataclasses.replace(self._probes, calls=self._calls())
        with torch.random.fork_rng(devices=[]):
            further = self.pruner.step(pruned, wanted, probes, in_channels=in_channels)
        if further:
            macs, channels = self.share_of(further), self.share_of(further, in_channels=True)
            journal.note(
                f"Step {len(further.steps)}: {macs:.1%} of multiply-adds and {channels:.1%} of channels are gone"
            )
        return further

    @functools.cached_property
    def _probes(self) -> Probes | None:
        if self.school:
            return Probes((), self.school.syllabus.kind, self.school.syllabus.heads)
        if self.assignment.evidence is None:
            return None
        referee = self.assignment.trials.referee
        return Probes(
            (),
            output_kind(self.trainee, loss_name(self.trainee, referee.metric, referee.data)),
            decoded_heads(self.trainee),
        )

    def _calls(self) -> Iterator[Arguments]:
        """From the training data, or else the search samples: never from those of the verdict."""
        trials = self.assignment.trials
        count = int(min(max(_PROBE_COST / self._sample_cost, _PROBE_BATCHES / 2), _PROBE_SAMPLES))
        if self.school:
            batches = self.school.syllabus.batches
            data = batches.allowed(shuffled(len(batches.data))[:count])
        else:
            data = trials.referee.data.subset(trials.split.search[:count])
        return self.trainee.calls(data, max(len(data) // _PROBE_BATCHES, 1))


def _exhausted() -> Pruned:
    raise InputError("No more channels can be removed, and the target is not reached. Ask for less.")
