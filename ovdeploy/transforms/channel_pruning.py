"""The transform that removes channels and then trains the model to recover. `pruning/` chooses and removes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.pruning.iterative import IterativePruner
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.settings.fields import Range, setting
from ovdeploy.settings.pruning import PruningSchedule
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.transforms.base import Context, Recipe
from ovdeploy.transforms.checks import share_below_one
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.trained import Trained, after_training

# A smaller share of the multiply-adds is not worth a step of pruning.
_LEAST_MACS = 0.02
# A search removes no larger share than this.
_MOST_MACS = 0.8
# Nor does it remove more than this share of what could be removed.
_MOST_OF_PRUNABLE = 0.9


@dataclass(frozen=True)
class ChannelPruning(Trained):
    """Removes the least important channels in steps, and trains once at the end."""

    name = "channel-pruning"
    recovers = True
    bisected = "macs"

    macs: float = setting(0.0, "The share of the multiply-adds to remove.", check=share_below_one, searchable=True)

    @classmethod
    def chosen_by(cls, parameters: Mapping[str, Any], earlier: Recipe) -> Self | None:
        """Return the transform if the trial's share of multiply-adds is worth a step of pruning."""
        pruning = cls.with_parameters(parameters)
        return pruning if pruning.macs >= _LEAST_MACS else None

    @classmethod
    def usual_ranges(cls, context: Context) -> dict[str, Any]:
        """Return the default search ranges: those for training, and `macs`, which is 0 if nothing can be pruned."""
        most = 0.0
        if context.once(_pruner):
            setup = context.require_training()
            prunable = _iterative_pruner(setup.trainable, setup, context).most_macs
            most = round(min(_MOST_OF_PRUNABLE * prunable, _MOST_MACS), 2)
        return {"macs": Range(0.0, most) if most > _LEAST_MACS else 0.0, **super().usual_ranges(context)}

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model can be pruned, or a reason for the user if its channels cannot be traced."""
        return None if context.once(_pruner) else "the model cannot be pruned"

    @property
    def title(self) -> str:
        """The share in words, such as "30% pruned"."""
        return f"{self.macs:.0%} pruned"

    @property
    def training_cost(self) -> float:
        """The time of one training epoch of the pruned model, where the float model's is 1.

        It stays near 1, since pruning saves less time than multiply-adds, and the teacher model is not pruned.
        """
        return 1 - self.macs / 3

    @property
    def scoring_cost(self) -> float:
        """The time that pruning takes, in scorings of the model: one for each tenth of the multiply-adds removed."""
        return 10 * self.macs

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with its channels removed, and with the best weights of the training that follows."""
        setup, policies = self.prepare(context)
        iterative = _iterative_pruner(model.require_torch().trainable, setup, context)
        trainer = iterative.start(iterative.to_share(self.macs), more=policies)
        context.supervisor.run_epochs(trainer)
        return after_training(model, trainer)


def _pruner(context: Context) -> Pruner | None:
    """Return a `Pruner` that has traced the float model's channels. If that fails, say why and return None."""
    trainable = context.require_training().trainable
    try:
        return Pruner(trainable.module, trainable.example_call)
    except InputError as error:
        journal.note(f"Skipping pruning: {error}")
        return None


def _iterative_pruner(trainable: TrainableModel, setup: TrainingSetup, context: Context) -> IterativePruner:
    pruner = context.once(_pruner)
    assert pruner is not None
    # A trial's time is best spent in one long run at the end.
    return IterativePruner(trainable, pruner, PruningSchedule(step_epochs=0), setup.export, setup.evaluator, setup)
