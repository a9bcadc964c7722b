"""The end of a search: the best candidates are timed together, and judged in that order until one passes."""

from __future__ import annotations

import itertools
import math
import shutil

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.errors import InputError
from ovdeploy.workflows.optimizing.campaign import Campaign, is_float
from ovdeploy.workflows.optimizing.records import Candidate

FINAL_SECONDS = 1.0
_FINALISTS = 4
# A later, more elaborate candidate must be this much faster, since timings are no more exact.
_CLEARLY = 1.02


def winner_of(campaign: Campaign) -> tuple[Candidate, Judged]:
    """The best candidate that the held-out samples pass. The float model is the last resort."""
    ranked = campaign.ranked()
    fallback = next(filter(is_float, ranked), None)
    if fallback is None:
        problem = next((c.error for c in campaign.study.candidates if is_float(c)), None)
        raise InputError(f"Even the float model could not be scored: {problem or 'its metric is not a number'}.")
    better = list(itertools.takewhile(lambda c: c.number != fallback.number, _finalists(campaign, ranked)))
    if passed := _first_to_pass(campaign, better):
        return passed
    if campaign.goals.objective != "accuracy":
        journal.warn(
            "Nothing better than the float model came safely inside the budget. Try --train-data, or a larger --drop."
        )
    return fallback, _judged(campaign, fallback)


def _finalists(campaign: Campaign, ranked: list[Candidate]) -> list[Candidate]:
    """The best few and the two best cheap ones, best first."""
    cheap = [candidate for candidate in ranked if candidate.kind == "fixed"][:2]
    finalists = [candidate for rank, candidate in enumerate(ranked) if rank < _FINALISTS or candidate in cheap]
    if campaign.goals.objective != "speed" or len(finalists) == 1:
        return finalists
    # Their first timings were taken minutes apart.
    timed = campaign.timed(finalists, FINAL_SECONDS)
    return sorted(timed, key=lambda c: (-campaign.merit(c) * (_CLEARLY if c.kind == "fixed" else 1), c.number))


def _first_to_pass(campaign: Campaign, candidates: list[Candidate]) -> tuple[Candidate, Judged] | None:
    """One look at the held-out samples is left for the float model, and another for a cheap candidate."""
    trials, rejected = campaign.shop.assignment.trials, math.inf
    for candidate in candidates:
        # Trials like one that was rejected would only be more rolls of the dice.
        is_promising = trials.looks_left > 2 and candidate.drop < rejected
        if not (trials.looks_left > 1 if candidate.kind == "fixed" else is_promising):
            continue
        judged, rejected = _judged(campaign, candidate), candidate.drop
        if judged.verdict.met and candidate.has_margin(judged.verdict, len(trials.split.search)):
            return candidate, judged
        if judged.verdict.met:
            journal.note(f"Passing over candidate {candidate.number}: it is too near the budget's edge")
    return None


def _judged(campaign: Campaign, candidate: Candidate) -> Judged:
    assignment = campaign.shop.assignment
    bundle = Bundle(shutil.copytree(campaign.bundle_of(candidate).path, assignment.stage.new_folder() / "winner"))
    return assignment.trials.verdict(candidate.title, Shipped.load(bundle, assignment.settings))
