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
# The journal, in the study's folder.
FILE = STUDY
# The folder beside it that holds the candidates' files.
MODELS = "candidates"
# The study's name in the journal.
_NAME = "ovdeploy"
# The attribute of an Optuna trial that holds its `StudyTrial`.
_RECORD = "candidate"
# Optuna's class for each value of --sampler.
SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "gp": "GPSampler", "qmc": "QMCSampler"}
# So many trials are chosen by bisection before a sampler has anything to learn from.
GUIDED_TRIALS = 3
_STATES = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED}


@dataclasses.dataclass(frozen=True)
class Secured:
    """How the first step of a search ended, which does what `quantize` does.

    Attributes:
        confidence: The confidence of its verdicts.
        number: The candidate that it ended with, or None if none passed.
        test: Which held-out test that candidate had, counted from 1.
        is_unsearched: Whether the search samples counted in that test.
        tests_used: How many held-out tests the step took.
    """

    confidence: float
    number: int | None = None
    test: int = 0
    is_unsearched: bool = False
    tests_used: int = 0


def secured_in(study: optuna.Study) -> Secured | None:
    """Return how the study's first step ended, or None if it has not."""
    stored = study.user_attrs.get("secured")
    return Secured(**stored) if stored else None


class Study:
    """The trials of an `optimize` search, stored in a folder through Optuna so that a later run can resume them."""

    def __init__(self, folder: Path, sampler: str = "tpe", seed: int = 0) -> None:
        """Open the study in `folder`, or begin one. Raise InputError if its journal is damaged or from a newer release.

        The caller must hold the folder's lock, since this removes a killed run's lock file and half-written line.
        """
        self.folder = folder
        file = folder / FILE
        # A finished trial never changes, so its record is parsed once.
        self._finished: dict[int, StudyTrial] = {}
        Path(f"{file}.lock").unlink(missing_ok=True)
        _drop_unfinished_line(file)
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
        version = self._study.user_attrs.get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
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
        """The model, the data and the settings that the stored results hold for."""
        return migrated_identity(self._study.user_attrs.get("identity", {}))

    def begin(self, identity: Mapping[str, Any]) -> None:
        """Store the format's version, and the model, data and settings that this run's results hold for."""
        self._study.set_user_attr("format_version", FORMAT_VERSION)
        self._study.set_user_attr("identity", dict(identity))

    @property
    def secured(self) -> Secured | None:
        """How the search's first step ended, or None if it has not."""
        return secured_in(self._study)

    @secured.setter
    def secured(self, outcome: Secured) -> None:
        self._study.set_user_attr("secured", dataclasses.asdict(outcome))

    @property
    def candidates(self) -> list[StudyTrial]:
        """The records of all the candidates that have ended, fixed and searched, in the order of their numbers."""
        for trial in self._study.get_trials(deepcopy=False):
            if trial.number not in self._finished and trial.state.is_finished() and trial.user_attrs.get(_RECORD):
                self._finished[trial.number] = StudyTrial.from_json(migrated_record(trial.user_attrs[_RECORD]))
        return [self._finished[number] for number in sorted(self._finished)]

    @property
    def trials(self) -> list[StudyTrial]:
        """The records of the searched candidates, without those that a kill interrupted."""
        return [c for c in self.candidates if c.kind == "searched" and c.state != "interrupted"]

    def discard(self, trial: optuna.Trial) -> None:
        """Close a trial that was drawn but is not worth running, so that it is not among the candidates."""
        trial.set_user_attr(_RECORD, None)
        self._study.tell(trial, state=TrialState.FAIL)

    def unfinished(self) -> list[StudyTrial]:
        """Return the records of the trials that a killed run left open, including any scored but not timed."""
        running = self._study.get_trials(states=(TrialState.RUNNING,))
        blank = {"title": "unknown", "kind": "searched", "state": "interrupted"}
        return [StudyTrial.from_json(t.user_attrs.get(_RECORD) or blank | {"number": t.number}) for t in running]

    def models_of(self, number: int) -> Path:
        """Return the folder that holds the files of the candidate with this number."""
        return self.folder / MODELS / str(number)

    def ask(self, title: str, space: Space | None = None, guess: Mapping[str, Any] | None = None) -> optuna.Trial:
        """Open and return an Optuna trial with parameters from `space`; or without one, for a fixed candidate.

        Values in `guess` are used in place of draws. The trial's stored state is "interrupted" until it is updated.
        """
        if space and guess is not None:
            self._study.enqueue_trial(space.within(guess))
        trial = self._study.ask(dict(space.ranges) if space else None)
        record = StudyTrial(
            number=trial.number,
            title=title,
            kind="searched" if space else "fixed",
            state="interrupted",
            parameters={**space.fixed, **trial.params} if space else {},
        )
        save_record(trial, record)
        return trial

    def tell(self, candidate: StudyTrial, value: float) -> None:
        """Close a candidate's trial with its record and its value, and delete its files if it cannot win."""
        storage = self._storage
        number = candidate.number
        trial_id = storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(_NAME), number)
        storage.set_trial_user_attr(trial_id, _RECORD, jsonable(candidate))
        state = _STATES.get(candidate.state, TrialState.FAIL)
        self._study.tell(number, value if state == TrialState.COMPLETE else None, state)
        if not (candidate.accepted or candidate.borderline):
            shutil.rmtree(self.models_of(number), ignore_errors=True)


def _drop_unfinished_line(file: Path) -> None:
    """Cut off the last line of a journal if a kill left it half-written."""
    content = file.read_bytes() if file.exists() else b""
    if content and not content.endswith(b"\n"):
        with file.open("rb+") as journal_file:
            journal_file.truncate(content.rfind(b"\n") + 1)


def save_record(trial: optuna.Trial, candidate: StudyTrial) -> StudyTrial:
    """Store a candidate's record with its open trial, and return the record."""
    trial.set_user_attr(_RECORD, jsonable(candidate))
    return candidate


def record_of(trial: optuna.Trial, **changes: Any) -> StudyTrial:
    """Return the record that is stored with a trial, with `changes` to its fields."""
    return dataclasses.replace(StudyTrial.from_json(trial.user_attrs[_RECORD]), **changes)


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Silence Optuna's log and its warnings about experimental features, inside the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
