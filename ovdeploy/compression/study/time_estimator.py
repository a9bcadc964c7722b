"""Fits the trials into the time, and places the first of them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.compression.study.records import StudyTrial
from ovdeploy.compression.study.trial_runner import LEAST_MACS, quantized_epochs
from ovdeploy.training.loop import Loop
from ovdeploy.training.setup import TrainingSetup

_TIMED_STEPS = 4
# A step with quantizers against one without.
_QUANTIZED_COST = 1.7
# Fewer steps than this are not worth a trial.
_LEAST_STEPS = 20
_FIRST_MACS, _FURTHER_MACS = 0.25, 0.1


@dataclass(frozen=True)
class TimeEstimator:
    """What things take on this machine, in seconds."""

    # To make, score and time a candidate that needs no training.
    candidate: float
    # To export and score once, and to train on one batch.
    screening: float
    step: float = 0.0

    def length(self, setup: TrainingSetup, parameters: Mapping[str, Any], seconds: float) -> dict[str, int] | None:
        """The epochs that fit a trial into `seconds`; None if too few do. Nothing is set that the user has set."""
        if "epochs" in parameters or math.isinf(seconds):
            return {}
        is_pruned, batches = parameters["macs"] >= LEAST_MACS, setup.batches
        extra = quantized_epochs(4, is_pruned=is_pruned) / 4 * _QUANTIZED_COST * (parameters["quantization"] == "train")
        # Pruning saves less time than multiply-adds, and the teacher stays as it was.
        weight = is_pruned * (1 - parameters["macs"] / 3) + extra
        if not weight:
            return {}
        # Wrapping or calibrating comes on top, as does each step of pruning.
        spare = seconds - 2 * self.candidate - (6 + 40 * parameters["macs"]) * self.screening / 4
        fitting = spare / (weight * (self.step * len(batches) + self.screening))
        if fitting >= 1:
            usual = setup.config.epochs
            # What is left after this trial may be too little for another.
            return {"epochs": int(fitting) if fitting < 1.6 * usual else usual}
        steps = int((spare / weight - self.screening) / self.step)
        return {"epochs": 1, "epoch_size": steps * batches.size} if steps >= _LEAST_STEPS else None


def step_seconds(setup: TrainingSetup) -> float:
    """Measured on a few batches, after as many to warm up."""
    brief = setup.with_config(dataclasses.replace(setup.config, epoch_size=_TIMED_STEPS * setup.batches.size))
    loop = Loop(brief, setup.trainable.copy(), recovering=True)
    with journal.muted():
        loop.run_epoch(0, math.inf)
        started = time.monotonic()
        loop.run_epoch(0, math.inf)
    return (time.monotonic() - started) / _TIMED_STEPS


def next_guess(
    done: Sequence[StudyTrial], pending: Sequence[float], most_macs: float, *, calibrates: bool
) -> dict[str, Any]:
    """Halve the gap between the most pruning that passed and the least that did not.

    Training with quantizers comes last in each, since it ends at once where it is not needed.
    """
    tried = [(c.parameters["macs"], c.accepted) for c in done if c.state in ("complete", "stopped")]
    if not calibrates and not tried and not pending:
        return {"macs": 0.0, "quantization": "train"}
    low = max((share for share, accepted in tried if accepted), default=0.0)
    high = min((share for share, accepted in tried if not accepted and share > low), default=None)
    edges = sorted({low, *(share for share in pending if low < share < (high or 1)), high or most_macs})
    below, above = max(itertools.pairwise(edges), key=lambda gap: gap[1] - gap[0], default=(low, low))
    share = (below + above) / 2
    if high is None and above == most_macs:
        # Damage grows quickly, so steps into the unknown are short.
        share = min(below + _FURTHER_MACS, share) if below else min(_FIRST_MACS, above)
    return {"macs": round(share, 2), "quantization": "train"}
