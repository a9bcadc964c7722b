"""Estimates how long a trial would take on this machine, so that its training can be fitted into the time left."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.training.loop import Loop
from ovdeploy.training.setup import TrainingSetup
from ovdeploy.transforms.base import Recipe

_TIMED_STEPS = 4
# Fewer steps than this are not worth a trial.
_LEAST_STEPS = 20
# Setting up a trial's training takes as long as this many scorings.
_SET_UP_SCORINGS = 1.5
# Where fewer than this many times the usual epochs fit, a trial takes all the time, as the rest would suit no other.
_ROOM_FOR_ANOTHER = 1.6


@dataclass(frozen=True)
class TimeEstimator:
    """What the parts of a trial take on this machine, in seconds.

    Attributes:
        candidate: The time to make, score and time a candidate that needs no training.
        validation: The time to export and score once.
        step: The time to train on one batch.
    """

    candidate: float
    validation: float
    step: float = 0.0

    def length(self, setup: TrainingSetup, recipe: Recipe, seconds: float) -> dict[str, int] | None:
        """Return the `epochs`, and perhaps the `epoch_size`, with which a recipe's training fits into `seconds`.

        Return None if too few steps would fit, and an empty dict if the time has no limit or the recipe does not train.
        """
        cost = sum(transform.training_cost for transform in recipe)
        if math.isinf(seconds) or not cost:
            return {}
        scorings = _SET_UP_SCORINGS + sum(transform.scoring_cost for transform in recipe)
        spare = seconds - 2 * self.candidate - scorings * self.validation
        epochs = spare / (cost * (self.step * len(setup.batches) + self.validation))
        if epochs >= 1:
            usual = setup.config.epochs
            return {"epochs": int(epochs) if epochs < _ROOM_FOR_ANOTHER * usual else usual}
        steps = int((spare / cost - self.validation) / self.step)
        if steps < _LEAST_STEPS:
            return None
        return {"epochs": 1, "epoch_size": steps * setup.batches.size}


def step_seconds(setup: TrainingSetup) -> float:
    """Return the time of one training step, measured on a few batches after as many to warm up."""
    brief = setup.with_config(dataclasses.replace(setup.config, epoch_size=_TIMED_STEPS * setup.batches.size))
    loop = Loop(brief, setup.trainable.copy(), recovering=True)
    with journal.muted():
        loop.run_epoch(0, math.inf)
        started = time.monotonic()
        loop.run_epoch(0, math.inf)
    return (time.monotonic() - started) / _TIMED_STEPS
