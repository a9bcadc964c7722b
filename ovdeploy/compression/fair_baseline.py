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
    """Refuse a checkpoint's float weights as the original, if they score clearly worse than it does with quantizers.

    Weights that were trained behind quantizers elsewhere need not work without them.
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
