"""Refuses a float model whose score is so near to guessing that even a broken model would meet the budget."""

from __future__ import annotations

import math

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import DEFAULT_DROP, Budget
from ovdeploy.evaluation.scoring import Scores

# The default budget is in points. For a metric in other units, it may take no more of the model's lead than this.
_LOOSE_BUDGET = 0.1
_LEAST_FOR_GUESSES = 8


def require_meaningful_baseline(scores: Scores, budget: Budget) -> None:
    """Raise InputError if the float model scores so near to guessing that a broken model would meet the budget."""
    metric = scores.metric
    if problem := scores.problem():
        advice = " Any model would keep such a score; --metric agreement needs no labels."
        raise InputError(problem if metric.imitate else problem + advice)
    if metric.is_share:
        return
    baseline = scores.value
    allowed = budget.allowed(baseline)
    lead = _lead_over_guesses(scores, baseline) if metric.guesses else abs(baseline)
    if budget.drop != DEFAULT_DROP or not allowed > _LOOSE_BUDGET * lead > 0:
        return
    if DEFAULT_DROP * abs(baseline) > _LOOSE_BUDGET * lead:
        raise InputError(
            f"The float model's {metric.name} of {baseline:.4g} is only {lead:.2g} ahead of answers that ignore the "
            f"inputs, so far worse models would keep the default budget of {allowed:.3g}. Give a smaller --drop in the "
            f"units of {metric.name}, such as {lead * DEFAULT_DROP:.1g}, without --relative."
        )
    raise InputError(
        f"The default budget of {allowed:g} is in the units of {metric.name}, which is only {baseline:.3g} for the "
        "float model, so far worse models would keep it. Pass --relative to take --drop as a share of that, or "
        "give a --drop in those units."
    )


def _lead_over_guesses(scores: Scores, baseline: float) -> float:
    """Return how much better the float model's `baseline` score is than that of shuffled or constant answers.

    Raise InputError if it is no better. Return infinity if no such answers could be scored.
    """
    metric = scores.metric
    records = [scores.records[index] for index in sorted(scores.records)]
    guesses = np.array(metric.guesses(records) if metric.guesses and len(records) >= _LEAST_FOR_GUESSES else [])
    leads = (baseline - guesses[np.isfinite(guesses)]) * (1 if metric.higher_is_better else -1)
    if not leads.size:
        return math.inf
    # A metric that reads no labels is the same in any order, and only the constant answer can move it.
    moved = leads[np.abs(leads) > 1e-6 * abs(baseline)]
    if not moved.size:
        raise InputError(
            f"The metric {metric.name} is {baseline:.3g} whatever the model answers, so any model would keep it. Check "
            "that it reads the outputs and the targets; --metric agreement needs no labels."
        )
    if moved.size == 1:
        return float(abs(moved[0]))
    # By the median deviation, as the constant answer may lie far from the shuffled ones.
    if np.median(moved) > 3 * np.median(np.abs(moved - np.median(moved))):
        return float(np.median(moved))
    way, flag = ("higher", "pass --lower-is-better") if metric.higher_is_better else ("lower", "set higher_is_better")
    raise InputError(
        f"The float model's {metric.name} is {baseline:.3g}, and its answers score {np.nanmedian(guesses):.3g} when "
        f"they are shuffled among the samples, so any model would keep it. That takes {way} as better; if it is not, "
        f"{flag}. Otherwise check the labels and the preprocessing; --metric agreement needs no labels."
    )
