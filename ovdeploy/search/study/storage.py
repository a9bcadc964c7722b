"""A study's storage: Optuna's journal, and the files of the candidates that can still win."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from ovdeploy.errors import InputError, choose, gist
from ovdeploy.results import jsonable
from ovdeploy.search.study.migration import migrated_identity, migrated_record
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.space import Space
from ovdeploy.training.run_folder import STUDY
from ovdeploy.version import __version__

FORMAT_VERSION = 2
FILE, MODELS, _NAME, _RECORD = STUDY, "candidates", "ovdeploy", "candidate"
SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "gp": "GPSampler", "qmc": "QMCSampler"}
# So many trials are chosen by bisection before a sampler has anything to learn from.
GUIDED_TRIALS = 3
_STATES = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED}


class Study:
    def __init__(self, folder: Path, sampler: str = "tpe", seed: int = 0) -> None:
        """The folder must be locked: whatever a killed run left half-written is removed."""
        self.folder, file = folder, folder / FILE
        # A finished trial never changes, so its record is parsed once.
        self._finished: dict[int, StudyTrial] = {}
        Path(f"{file}.lock").unlink(missing_ok=True)
        if file.exists() and not (content := file.read_bytes()).endswith(b"\n"):
            with file.open("rb+") as journal_file:
                journal_file.truncate(content.rfind(b"\n") + 1)
        try:
            # A journal, unlike a database, needs no upgrade with Optuna, and works on a shared file system.
            storage = self._storage = JournalStorage(
                JournalFileBackend(str(file.absolute()), JournalFileOpenLock(str(file.absolute())))
            )
            pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=5)
            self._study = optuna.create_study(
                storage=storage, study_name=_NAME, direction="maximize", pruner=pruner, load_if_exists=True
            )
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise InputError(f"{file} is damaged: {gist(error)}. Leave out --resume to start over.") from error
        if (version := self._study.user_attrs.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}, and ovdeploy {__version__} reads up to "
                f"{FORMAT_VERSION}. Upgrade ovdeploy to open it."
            )
        name = SAMPLERS[choose("sampler", sampler, SAMPLERS)]
        early = {"n_startup_trials": GUIDED_TRIALS} if name in ("TPESampler", "GPSampler") else {}
        # A resumed search must not draw its first numbers again.
        self._study.sampler = getattr(optuna.samplers, name)(seed=seed + len(self._study.trials), **early)

    @property
    def identity(self) -> Mapping[str, Any]:
        """What the stored results hold for."""
        return migrated_identity(self._study.user_attrs.get("identity", {}))

    def begin(self, identity: Mapping[str, Any]) -> None:
        self._study.set_user_attr("format_version", FORMAT_VERSION)
        self._study.set_user_attr("identity", dict(identity))

    @property
    def candidates(self) -> list[StudyTrial]:
        for trial in self._study.get_trials(deepcopy=False):
            if trial.number not in self._finished and trial.state.is_finished() and trial.user_attrs.get(_RECORD):
                self._finished[trial.number] = StudyTrial.from_json(migrated_record(trial.user_attrs[_RECORD]))
        return [self._finished[number] for number in sorted(self._finished)]

    @property
    def trials(self) -> list[StudyTrial]:
        """The searched candidates that ran to some end."""
        return [c for c in self.candidates if c.kind == "searched" and c.state != "interrupted"]

    def discard(self, trial: optuna.Trial) -> None:
        """For one that was drawn, and is not worth running."""
        trial.set_user_attr(_RECORD, None)
        self._study.tell(trial, state=TrialState.FAIL)

    def unfinished(self) -> list[StudyTrial]:
        """Those that a kill left open. One that is complete only waits for its timing."""
        running = self._study.get_trials(states=(TrialState.RUNNING,))
        blank = {"title": "unknown", "kind": "searched", "state": "interrupted"}
        return [StudyTrial.from_json(t.user_attrs.get(_RECORD) or blank | {"number": t.number}) for t in running]

    def models_of(self, number: int) -> Path:
        return self.folder / MODELS / str(number)

    def ask(self, title: str, space: Space | None = None, guess: Mapping[str, Any] | None = None) -> optuna.Trial:
        """Without a space, a fixed candidate. Its record says "interrupted" until something better is known."""
        if space and guess is not None:
            self._study.enqueue_trial(space.within(guess))
        trial = self._study.ask(dict(space.ranges) if space else None)
        parameters = {**space.fixed, **trial.params} if space else {}
        save_record(trial, StudyTrial(trial.number, title, "searched" if space else "fixed", "interrupted", parameters))
        return trial

    def tell(self, candidate: StudyTrial, value: float) -> None:
        storage, number = self._storage, candidate.number
        trial_id = storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(_NAME), number)
        storage.set_trial_user_attr(trial_id, _RECORD, jsonable(candidate))
        state = _STATES.get(candidate.state, TrialState.FAIL)
        self._study.tell(number, value if state == TrialState.COMPLETE else None, state)
        if not (candidate.accepted or candidate.borderline):
            shutil.rmtree(self.models_of(number), ignore_errors=True)


def save_record(trial: optuna.Trial, candidate: StudyTrial) -> StudyTrial:
    trial.set_user_attr(_RECORD, jsonable(candidate))
    return candidate


def record_of(trial: optuna.Trial, **changes: Any) -> StudyTrial:
    return dataclasses.replace(StudyTrial.from_json(trial.user_attrs[_RECORD]), **changes)


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
