"""Decides which reductions a study tries, from how its trials have gone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ovdeploy import journal
from ovdeploy.compression.reductions.reducer import REDUCTIONS, Level, Reduction
from ovdeploy.errors import InputError, gist
from ovdeploy.search.study.fixed import ONNX_BASELINE, PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.reduction_path import ReductionPath
from ovdeploy.search.study.storage import Study
from ovdeploy.search.study.trial_runner import TrialRunner, is_only_reduced


def _until_failure(name: str, levels: Iterator[Level]) -> Iterator[Level]:
    """As with a trial that fails, the search goes on without it."""
    try:
        yield from levels
    except (InputError, RuntimeError, ValueError) as error:
        journal.log.info("Measuring %s failed", name, exc_info=True)
        journal.note(f"Skipping further values of {name.replace('_', '-')}: {gist(error)}")


class ReductionPlanner:
    def __init__(self, runner: TrialRunner, study: Study, has_time: Callable[[], bool]) -> None:
        self._runner, self._study = runner, study
        reducer, job = runner.reducer, runner.job
        levels: dict[str, Iterator[Level]] = {"merged_tokens": reducer.token_counts()}
        if job.allow_resize:
            levels["input_size"] = reducer.sizes()
        levels = {name: _until_failure(name, levels[name]) for name in levels if name not in job.search}
        # Dropping blocks costs several times the accuracy of the others for the same work, and more than its distance
        # shows. Pruning does its job better too, as training follows.
        blocks = runner.setup is None and "dropped_blocks" not in job.search
        last_resort = {"dropped_blocks": _until_failure("dropped_blocks", reducer.block_counts())} if blocks else {}
        self._path = ReductionPath(levels, has_time, last_resort)

    @classmethod
    def of(
        cls, runner: TrialRunner, study: Study, objective: str, has_time: Callable[[], bool]
    ) -> ReductionPlanner | None:
        """None where the user chose what is searched, as a recipe does; or where INT8 leaves none of the budget."""
        is_free = all(name in REDUCTIONS and value == 0 for name, value in runner.job.search.items())
        fixed = (c for c in study.candidates if c.kind == "fixed" and c.accepted and c.title != ONNX_BASELINE)
        has_int8 = any(c.parameters.get("name") in (PLAIN_INT8, REPAIRED_INT8) for c in fixed)
        if runner.job.allow_resize and objective != "speed":
            journal.warn(f"--allow-resize does nothing for --objective {objective}.")
        if runner.job.allow_resize and not is_free and "input_size" not in runner.job.search:
            journal.warn("With your own --search, name the sizes too, such as --search input-size=160,192.")
        if objective != "speed" or not is_free:
            return None
        if not has_int8:
            journal.note("Skipping smaller inputs, merged tokens and dropped blocks, as INT8 alone is over the budget")
            return None
        return cls(runner, study, has_time)

    def untrained(self, waiting: Sequence[StudyTrial]) -> Reduction | None:
        """Those that are still running are taken to pass."""
        running = {Reduction.of(c.parameters): True for c in waiting if is_only_reduced(c.parameters)}
        return self._path.next_point(self._outcomes(trained_too=False) | running)

    def milder_than(self, reduction: Reduction) -> Reduction | None:
        return self._path.halfway_to(reduction, self._outcomes(trained_too=False))

    def to_train(self) -> Reduction | None:
        """The mildest that misses, if training can make up for it, and has not tried to."""
        if self._runner.setup is None or not (missed := self._path.first_miss(self._outcomes(trained_too=True))):
            return None
        trained = [Reduction.of(c.parameters) for c in self._study.trials if not is_only_reduced(c.parameters)]
        return missed if missed not in trained and self._runner.smaller_input(missed) else None

    @property
    def carried(self) -> Reduction:
        """What pruning starts from: the strongest that is safely inside the budget."""
        passed = (c for c in self._study.trials if c.accepted)
        strongest = min(passed, key=lambda trial: trial.work, default=None)
        return Reduction.of(strongest.parameters) if strongest else Reduction()

    @property
    def is_final(self) -> bool:
        """Without training, all that is left are other calibrations, and those are no faster than one that passed."""
        return self._runner.setup is None and bool(self._outcomes(trained_too=False))

    def _outcomes(self, *, trained_too: bool) -> dict[Reduction, bool]:
        outcomes: dict[Reduction, bool] = {}
        interrupted = set()
        for trial in (c for c in self._study.candidates if trained_too or is_only_reduced(c.parameters)):
            reduction = Reduction.of(trial.parameters)
            # One that was interrupted twice may be what kills the process.
            if trial.state != "interrupted" or reduction in interrupted:
                outcomes[reduction] = outcomes.get(reduction) or trial.accepted
            interrupted.add(reduction)
        return outcomes
