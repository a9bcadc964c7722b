"""The settings of the accuracy budget: how much may be lost, by which metric, and how long a search may take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError
from ovdeploy.settings.checks import above_zero
from ovdeploy.settings.fields import Checked, Holds, setting
from ovdeploy.settings.parsing import (
    fraction,
)


def _check_drop(_: str, drop: float) -> float:
    if not 0 <= drop < math.inf:
        raise InputError(f"The budget is {drop}; it must be zero or more. 0.01 is one point.")
    return drop


def _check_confidence(_: str, confidence: float) -> float:
    if not 0.5 <= confidence < 1:
        raise InputError(f"The confidence is {confidence}; it must be from 0.5 to below 1, such as 0.95.")
    return confidence


@dataclass(frozen=True)
class BudgetSettings(Checked):
    """The most that the metric may drop, and how sure of that a verdict must be."""

    drop: float = setting(
        0.01, "The accuracy drop allowed; 0.01 or 1% is one point.", check=_check_drop, metavar="N", parse=fraction
    )
    relative: bool = setting(False, "Treat --drop as a fraction of the baseline.")
    confidence: float = setting(
        0.95, "At 0.5, the measured drop alone decides.", check=_check_confidence, metavar="LEVEL", parse=fraction
    )


@dataclass(frozen=True)
class Scoring:
    """The metric that models are scored by."""

    metric: Any = setting(
        None,
        "top1, top5, f1, balanced-accuracy, miou, dice, map, map50, mask-map, psnr, ssim, delta1, r2, mse, mae, "
        "spearman, ndcg, mrr, recall, recall100, exact-match, wer, cer, "
        "agreement or file.py:function. Default: by task.",
        metavar="NAME",
        holds=Holds.CODE,
    )
    lower_is_better: bool = setting(False, "Lower values of your own metric are better.")


@dataclass(frozen=True)
class LimitSettings(Checked):
    """The time and the number of trials that a search may take."""

    timeout: float | None = setting(
        None, "Stop after this many seconds, and use the best result so far.", check=above_zero, type=float, metavar="S"
    )
    max_trials: int | None = setting(None, "Try at most this many candidates.", check=above_zero, type=int, metavar="N")
