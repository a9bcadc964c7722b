"""Keeps the folder in which a training run leaves its last checkpoint, its best one and its history."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.publishing import write_file
from ovdeploy.bundle.work_folders import clear_abandoned
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.own_format import SUFFIX, write_checkpoint
from ovdeploy.checkpoints.reading import was_written_by_a_verb
from ovdeploy.config.defaults import beside
from ovdeploy.errors import InputError, OvdeployError, first_few, note_kept
from ovdeploy.training.config import TrainingConfig

LAST = f"last{SUFFIX}"
BEST = f"best{SUFFIX}"
HISTORY = "history.csv"
# A search keeps its journal where training keeps these.
STUDY = "study.jsonl"
# This file shows that ovdeploy made the folder.
_MARKER = ".ovdeploy-run"
_LOCK = ".lock"


@dataclass(frozen=True)
class Epoch:
    """One row of a training run's history.

    Attributes:
        epoch: How many epochs had been trained. Row 0 is the model before training.
        loss: The epoch's mean training loss.
        learning_rate: The learning rate at its end.
        metric: The exported IR's score on the search samples.
        drop: How much worse that is than the float model's score.
        best: Whether these were the best weights so far.
        seconds: The time that the epoch and its scoring took.
    """

    epoch: int
    loss: float
    learning_rate: float
    metric: float
    drop: float
    best: bool
    seconds: float

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Epoch:
        """Return the row that was stored as JSON, in which null stands for NaN."""
        fields: dict[str, Any] = {name: math.nan if value is None else value for name, value in stored.items()}
        return cls(**fields)


@dataclass(frozen=True)
class RunFolder:
    """The folder for one run's checkpoints and history.

    Attributes:
        path: Where it is.
        recipe: The run's settings, which each checkpoint records.
    """

    path: Path
    recipe: Mapping[str, Any]

    def write(self, model: TorchModel, history: Sequence[Epoch], state: Any, *, is_best: bool) -> None:
        """Write the history as CSV, and save `model` as the best checkpoint if `is_best`.

        If `state`, the training state that resuming needs, is not None, also save the model with it as the last
        checkpoint. That holds the best weights too, so it stands alone. Each file is replaced whole.
        """
        if is_best:
            write_checkpoint(self.path / BEST, model, self.recipe)
        if state is not None:
            write_checkpoint(self.path / LAST, model, self.recipe, state)
        text = io.StringIO()
        rows = (["" if math.isnan(value) else value for value in vars(epoch).values()] for epoch in history)
        csv.writer(text).writerows([[field.name for field in dataclasses.fields(Epoch)], *rows])
        write_file(self.path / HISTORY, text.getvalue().encode())


@contextlib.contextmanager
def lock_run(path: Path) -> Iterator[None]:
    """Create and lock the folder `path` for the block, and remove it afterwards if the run left nothing in it.

    Raise InputError if another run holds it, if it cannot be written, or if it is not empty and no earlier run made it.
    """
    from filelock import FileLock, Timeout

    if path.is_file() or (path.exists() and any(path.iterdir()) and not (path / _MARKER).exists()):
        held = first_few(child.name for child in path.iterdir()) if path.is_dir() else "a file"
        raise InputError(f"{path} holds what ovdeploy did not write ({held}). Move it, or choose another folder.")
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / _MARKER).touch()
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is using {path}. Wait for it, or choose another output with -o.") from error
    except OSError as error:
        raise InputError(f"Cannot write in {path}: {error.strerror}. Choose another folder.") from error
    found = _progress_in(path)
    try:
        clear_abandoned(path)
        yield
    except BaseException as error:
        is_refusal = isinstance(error, OvdeployError) and not isinstance(error.__cause__, OSError)
        # What an earlier run left is not this one's to go on from.
        if not is_refusal and _progress_in(path) - found:
            note_kept(error, path)
        raise
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            if {child.name for child in path.iterdir()} <= {_MARKER, _LOCK}:
                for name in (_LOCK, _MARKER):
                    (path / name).unlink(missing_ok=True)
                path.rmdir()


def _progress_in(path: Path) -> set[tuple[str, int]]:
    """Return the name and the time of last change of each checkpoint or study in a run's folder."""
    return {(name, (path / name).stat().st_mtime_ns) for name in (LAST, BEST, STUDY) if (path / name).exists()}


def archive_run(path: Path, names: Sequence[str] = (LAST, BEST, HISTORY)) -> None:
    """Move an earlier run's files to a subfolder, so that a forgotten --resume does not lose them."""
    present = [path / name for name in names if (path / name).exists()]
    if present:
        archive = next(folder for n in itertools.count(1) if not (folder := path / f"earlier-{n}").exists())
        archive.mkdir()
        for file in present:
            file.replace(archive / file.name)
        journal.note(f"Starting over; the earlier run's files are now in {archive}")


def run_path(destination: Path, config: TrainingConfig) -> Path:
    """Return the folder for a run's checkpoints: the one that the user named, or else one beside the output."""
    return Path(config.checkpoints) if config.checkpoints else beside(destination, ".training")


def checkpoint_path(destination: Path) -> Path:
    """Return the path beside the output bundle `destination` where the trained torch weights are to be saved.

    Raise InputError if a file that ovdeploy did not write is there.
    """
    path = beside(destination, SUFFIX)
    _require_replaceable(path)
    return path


def check_outputs(destination: Path, config: TrainingConfig, *inputs: Any) -> None:
    """Refuse a run that would write a checkpoint over one of its `inputs`, its teacher, or a file of the user's."""
    read = {Path(given).resolve() for given in (*inputs, config.teacher) if isinstance(given, str | os.PathLike)}
    for path in (checkpoint_path(destination), *([Path(config.save_initial)] if config.save_initial else [])):
        _require_replaceable(path)
        if path.resolve() in read:
            raise InputError(f"This run reads {path}, and would replace it. Choose another output.")


def _require_replaceable(path: Path) -> None:
    """Raise InputError if `path` exists and no verb of ovdeploy wrote it."""
    if path.exists() and not was_written_by_a_verb(path):
        raise InputError(f"{path} exists, and ovdeploy did not write it. Move it, or choose another output.")
