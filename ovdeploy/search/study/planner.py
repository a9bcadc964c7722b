"""Decides what the next trial is, and whether the time is enough for one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import optuna

from ovdeploy import journal
from ovdeploy.search.study.cascade_planner import is_cascade
from ovdeploy.search.study.fixed import INT8_WEIGHTS, PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.rewrite_planner import RewritePlanner
from ovdeploy.search.study.space import Space
from ovdeploy.search.study.storage import GUIDED_TRIALS, Study, record_of, save_record
from ovdeploy.search.study.time_estimator import TimeEstimator
from ovdeploy.search.study.trial_runner import TrialRunner
from ovdeploy.settings.fields import Range
from ovdeploy.transforms.base import BY_CALIBRATION, BY_TRAINING, IN_FLOAT, QUANTIZATION, Recipe, quantization_of
from ovdeploy.transforms.int8 import ALWAYS
from ovdeploy.transforms.registry import recipe_for, registered

# The share that the first guided trial removes.
_FIRST_SHARE = 0.25
# Accuracy falls quickly, so a guess goes at most this far beyond the largest share that has passed.
_FURTHER_SHARE = 0.1
# A trial that removes this share trains the fastest of all.
_CHEAPEST_SHARE = 0.8
# The search gives up after so many failed trials, or so many useless draws, in a row.
_MOST_IN_A_ROW = 5


def next_guess(
    name: str, done: Sequence[StudyTrial], pending: Sequence[float], most: float, *, calibrates: bool
) -> dict[str, Any]:
    """Return the parameters of the next guided trial, which bisects a share between the passes and the misses so far.

    Every guess ends in training with quantizers, since that stops at once where it is not needed.

    Args:
        name: The parameter that holds the share to remove.
        done: The trials that have ended.
        pending: The shares of the trials that are still running.
        most: The largest share that may be tried.
        calibrates: Whether calibration alone has met the budget. If not, the first guess removes nothing.
    """
    tried = [(trial.parameters[name], trial.accepted) for trial in done if trial.state in ("complete", "stopped")]
    if not calibrates and not tried and not pending:
        return {name: 0.0, QUANTIZATION: BY_TRAINING}
    low = max((share for share, accepted in tried if accepted), default=0.0)
    high = min((share for share, accepted in tried if not accepted and share > low), default=None)
    edges = sorted({low, *(share for share in pending if low < share < (high or 1)), high or most})
    below, above = max(itertools.pairwise(edges), key=lambda gap: gap[1] - gap[0], default=(low, low))
    share = (below + above) / 2
    if high is None and above == most:
        share = min(below + _FURTHER_SHARE, share) if below else min(_FIRST_SHARE, above)
    return {name: round(share, 2), QUANTIZATION: BY_TRAINING}


class Planner:
    """Proposes a study's trials: the rewrites in their own order, then a few guided guesses, then the sampler's."""

    def __init__(
        self, runner: TrialRunner, study: Study, estimator: TimeEstimator, rewrites: RewritePlanner | None
    ) -> None:
        context = runner.context
        self._rewrites = rewrites
        self._setup = context.training
        self._study = study
        self._estimator = estimator
        self._given = sorted(runner.job.request.training)
        self._space = Space.of(runner.job.search, self._given, context)
        # Every trial that the sampler draws has these parameters, and none that `rewrites` proposes does.
        self._always_drawn = {name for kind in registered() if not kind.trains for name in kind.usual_ranges(context)}
        # The parameter that the guided trials bisect, and its largest usual value.
        guided = next(kind for kind in registered() if kind.trains and kind.bisected)
        self._share = str(guided.bisected)
        usual = guided.usual_ranges(context)[self._share] if self._setup else None
        self._most_share = usual.high if isinstance(usual, Range) else 0.0

    def ask(self, pending: Sequence[optuna.Trial], seconds: float) -> optuna.Trial | None:
        """Open and return the next trial, to run beside those in `pending`; None if no new one fits `seconds`."""
        if seconds < self._estimator.candidate or self._keeps_failing():
            return None
        waiting = [record_of(trial) for trial in pending]
        if self._rewrites is None:
            return self._drawn(self._space, waiting, seconds)
        trial = self._next_rewritten(self._rewrites, waiting, seconds)
        if trial is not None:
            return trial
        # The sampler's trials build on the outcome of the rewrites.
        if any(recipe_for(one.parameters).only_rewrites for one in waiting) or self._rewrites.is_final:
            return None
        fixed = {**self._space.fixed, **self._rewrites.carried.parameters}
        return self._drawn(dataclasses.replace(self._space, fixed=fixed), waiting, seconds)

    def ask_untrained(self, pending: Sequence[optuna.Trial], seconds: float) -> optuna.Trial | None:
        """Open the next trial as `ask` does, but only if it is one of the rewrites without training."""
        if self._rewrites is None or seconds < self._estimator.candidate or self._keeps_failing(warns=False):
            return None
        recipe = self._rewrites.untrained([record_of(trial) for trial in pending])
        return self.untrained(recipe) if recipe else None

    def ask_milder(self, rejected: StudyTrial, seconds: float) -> optuna.Trial | None:
        """Return a trial with less output error than one that the held-out samples rejected; or None.

        It has milder rewrites. If there are none and most of the error is INT8's own, its INT8 is repaired instead.
        """
        recipe = recipe_for(rejected.parameters)
        if self._rewrites is None or not recipe.only_rewrites or seconds < self._estimator.candidate:
            return None
        if milder := self._rewrites.milder_than(recipe.rewrites):
            return self.untrained(milder)
        repaired = {**rejected.parameters, "repair": ALWAYS}
        is_tried = _is_among(repaired, [trial.parameters for trial in self._study.trials])
        return self._exactly(repaired) if self._rewrites.errs_mostly_by_int8(rejected) and not is_tried else None

    def _drawn(self, space: Space, waiting: Sequence[StudyTrial], seconds: float) -> optuna.Trial | None:
        """Open a trial whose parameters come from `_guess`, or else from Optuna's sampler over `space`.

        Return None if no parameters are found that are untried and whose training fits into `seconds`.
        """
        taken = [trial.parameters for trial in (*self._study.trials, *waiting) if not self._is_planned(trial)]
        guess = self._guess([trial for trial in waiting if not self._is_planned(trial)], taken)
        cheapest = {
            self._share: _CHEAPEST_SHARE,
            QUANTIZATION: BY_CALIBRATION,
            **space.fixed,
            **space.within(guess or {}),
        }
        if (taken and not space.ranges) or self._with_length(cheapest, seconds) is None:
            return None
        for _ in range(_MOST_IN_A_ROW):
            trial = self._study.ask("trial", space, guess)
            guess = None
            drawn = record_of(trial).parameters
            whole = None if _is_among(drawn, taken) else self._with_length(drawn, seconds)
            if whole:
                save_record(trial, record_of(trial, title=recipe_for(drawn).title, parameters=whole))
                return trial
            self._study.discard(trial)
        return None

    def _next_rewritten(
        self, planner: RewritePlanner, waiting: Sequence[StudyTrial], seconds: float
    ) -> optuna.Trial | None:
        """Open a trial of the next rewrites to try without training, and return it.

        Once there are none, it is a trial that trains for the mildest rewrites that missed the budget; or else None.
        """
        untrained = planner.untrained(waiting)
        if untrained:
            return self.untrained(untrained)
        missed = None if waiting else planner.to_train()
        if not missed:
            return None
        # Half of the time is kept for the trials that follow.
        parameters = self._with_length(self._nothing_but(missed), seconds / 2)
        return None if parameters is None else self._exactly(parameters)

    def untrained(self, rewrites: Recipe) -> optuna.Trial:
        """Return a trial that applies these rewrites, and any cascade, and calibrates with no training."""
        return self._exactly({**self._nothing_but(rewrites), "epochs": 0} if self._setup else rewrites.parameters)

    def _nothing_but(self, rewrites: Recipe) -> dict[str, Any]:
        """Return trial parameters that apply these rewrites, prune nothing, and quantize by calibration."""
        return {**rewrites.parameters, self._share: 0.0, QUANTIZATION: BY_CALIBRATION}

    def _exactly(self, parameters: Mapping[str, Any]) -> optuna.Trial:
        return self._study.ask(recipe_for(parameters).title, Space.only(parameters))

    def _is_planned(self, trial: StudyTrial) -> bool:
        """Return whether a trial is from the path of rewrites or is a cascade, and not from a guess or the sampler."""
        has_rewrites = bool(self._rewrites and (recipe_for(trial.parameters).rewrites or is_cascade(trial)))
        return has_rewrites and self._always_drawn.isdisjoint(trial.parameters)

    def _keeps_failing(self, *, warns: bool = True) -> bool:
        """Return whether the last few trials all failed. With `warns`, tell the user if they did."""
        last = self._study.trials[-_MOST_IN_A_ROW:]
        is_stuck = len(last) == _MOST_IN_A_ROW and all(trial.state == "failed" for trial in last)
        if is_stuck and warns:
            journal.warn(f"The search ended early, as {len(last)} trials in a row failed; each candidate says why.")
        return is_stuck

    def _guess(self, waiting: Sequence[StudyTrial], taken: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """Return the parameters of an interrupted trial to repeat, or of the next guess at the share to prune.

        Parameters that are among `taken` are skipped. Return None to let the sampler choose.
        """
        candidates = [one for one in self._study.candidates if not self._is_planned(one)]
        interrupted = [one.parameters for one in candidates if one.kind == "searched" and one.state == "interrupted"]
        # Once only, since it may be what killed the process.
        guesses = [parameters for parameters in interrupted if interrupted.count(parameters) == 1]
        if self._setup and len(taken) < GUIDED_TRIALS:
            done = [trial for trial in self._study.trials if not self._is_planned(trial)]
            pending = [trial.parameters[self._share] for trial in waiting]
            calibrates = _has_whole_int8(candidates)
            guesses.append(next_guess(self._share, done, pending, self._most_share, calibrates=calibrates))
        return next((guess for guess in guesses if not _is_among(self._space.within(guess), taken)), None)

    def _with_length(self, parameters: Mapping[str, Any], seconds: float) -> dict[str, Any] | None:
        """Return the parameters with `epochs`, and perhaps `epoch_size`, added so that training fits into `seconds`.

        Return None if too little training would fit. Epochs that the user set are kept, and a run without training data
        gets the parameters back as they are.
        """
        if self._setup is None:
            return dict(parameters)
        usual = {"epochs": self._setup.config.epochs, **parameters}
        if "epochs" in self._given or "epochs" in parameters:
            return usual
        fitted = self._estimator.length(self._setup, recipe_for(usual), seconds)
        if fitted is None or ("epoch_size" in fitted and "epoch_size" in (*self._given, *parameters)):
            return None
        return usual | fitted


def _has_whole_int8(candidates: Sequence[StudyTrial]) -> bool:
    """Return whether a candidate in INT8 has passed with no more layers in float than plain INT8 has."""

    def is_int8(candidate: StudyTrial) -> bool:
        if candidate.kind == "fixed":
            return candidate.fixed_name in (PLAIN_INT8, REPAIRED_INT8, INT8_WEIGHTS)
        return quantization_of(candidate.parameters) != IN_FLOAT

    fewest = min((len(one.float_layers) for one in candidates if one.fixed_name == PLAIN_INT8), default=0)
    return any(one.accepted and is_int8(one) and len(one.float_layers) <= fewest for one in candidates)


def _is_among(parameters: Mapping[str, Any], taken: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether one of the trials in `taken` has all of these parameters, with the same values."""
    return any(parameters.items() <= other.items() for other in taken)
