"""The transform that removes whole blocks of a torch model. `pruning/blocks.py` finds and ranks them."""

from __future__ import annotations

from dataclasses import dataclass

from ovdeploy.pruning.iterative import IterativePruner
from ovdeploy.pruning.pruner import Pruner
from ovdeploy.settings.pruning import PruningSchedule
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.trained import Trained, after_training


@dataclass(frozen=True)
class BlockPruning(Trained):
    """Removes the least important blocks one by one, and trains once at the end."""

    name = "block-pruning"
    recovers = True

    blocks: int = 1

    @property
    def title(self) -> str:
        """The number in words, such as "2 blocks removed"."""
        return f"{self.blocks} block{'s' * (self.blocks != 1)} removed"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model without those blocks, and with the best weights of the training that follows."""
        setup, policies = self.prepare(context)
        trainable = model.require_torch().trainable
        pruner = Pruner(trainable.module, trainable.example_call)
        schedule = PruningSchedule(step_epochs=0)
        iterative = IterativePruner(trainable, pruner, schedule, setup.export, setup.evaluator, setup)
        trainer = iterative.start(iterative.without_blocks(self.blocks), more=policies)
        context.supervisor.run_epochs(trainer)
        return after_training(model, trainer)
