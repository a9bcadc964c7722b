"""Checks that a checkpoint's float weights can stand as the original from which its budget counts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ovdeploy.bundle.originals import original_mark
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError

if TYPE_CHECKING:
    from ovdeploy.training.trainable import TrainableModel

# How often two equally good models may be taken to differ.
_BY_CHANCE = 0.01


def require_fair_baseline(session: CompressionSession, quantized: TrainableModel) -> None:
    """Raise InputError if a quantized checkpoint scores clearly better with its quantizers than without them.

    Its float weights are then too weak a baseline for the budget. Nothing is checked if the original model is known.
    """
    if session.request.original is not None or original_mark(session.source):
        return
    scores = session.evaluator.screen(session.export(quantized).engine, "the model as it was given")
    if scores.is_clearly_better(_BY_CHANCE):
        raise InputError(
            f"Without its quantizers this model's {scores.metric.name} is {scores.baseline:.3g}, and with them "
            f"{scores.achieved:.3g}, so its float weights are no baseline. Name the float model that it was trained "
            "from with --original."
        )
