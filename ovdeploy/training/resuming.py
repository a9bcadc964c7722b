"""Finds the run to continue, and checks that it is the same run."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.checkpoints.file_names import without_file_names
from ovdeploy.checkpoints.reading import Checkpoint, read_checkpoint
from ovdeploy.config.defaults import display_name
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.related import fingerprint
from ovdeploy.errors import InputError
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.results import jsonable
from ovdeploy.training.run_folder import LAST
from ovdeploy.training.seeding import seeded
from ovdeploy.training.setup import TrainingSetup

# These change how long a run goes on, or where, and not what it is.
_MAY_CHANGE = ("epochs", "min_epochs", "train_device", "bf16")
# How a message names the parts of a run's identity that are compared by a digest, or have no flag.
_NOT_FLAGS = {
    "model": "the float model",
    "data": "--data",
    "train_data": "--train-data",
    "teacher": "--teacher",
    "calibration_data": "the calibration data",
    "epochs_of_the_scheduler": "the --epochs that your scheduler was made for",
}


def find_resumed(resume: bool | StrPath, folder: Path, model: Any) -> Checkpoint:
    """Return the checkpoint that `--resume` continues from: the named one, or else the last one in `folder`.

    A checkpoint that is missing, or that holds no state of a finetune run, is refused.
    """
    path = folder if resume is True else Path(resume)  # type: ignore[arg-type]
    path = path / LAST if resume is True or path.is_dir() else path
    if not path.exists():
        raise InputError(
            f"There is no run to resume: {path} does not exist. Leave out --resume to start from "
            f"{display_name(model)} instead, or name a run's last checkpoint with --resume PATH."
        )
    checkpoint = read_checkpoint(path)
    if checkpoint.own is None or checkpoint.own.training is None or checkpoint.own.recipe.get("verb") != "finetune":
        kind = "a checkpoint" if checkpoint.own and checkpoint.own.nncf_config else "a float checkpoint"
        raise InputError(
            f"{path} is {kind} without the state of a finetune run, so there is nothing to resume. Start from it "
            f"instead, without --resume: ovdeploy finetune {path}"
        )
    return checkpoint


def identity_of(evaluator: Evaluator, setup: TrainingSetup | None, **more: Any) -> dict[str, Any]:
    """Return a dict that describes a run's model, data and settings, for `require_same` to compare on resuming.

    The model and the data appear as hashes. The keywords in `more` are added to it.
    """
    known = {
        "model": _model_hash(evaluator.source),
        "data": _digest(evaluator.data),
        "train_data": setup and _digest(setup.batches.data),
        "calibration_data": _digest(evaluator.calibration) if len(evaluator.calibration) else None,
        "metric": evaluator.metric.name,
        "lower_is_better": not evaluator.metric.higher_is_better,
    }
    identity: dict[str, Any] = jsonable(known | more | (setup.config.described() if setup else {}))
    return without_file_names(identity)


def _model_hash(bundle: Bundle) -> str:
    """Return the hashes of the files that hold each graph's weights, joined in one text."""
    return " ".join(file_hash(bundle.part(name).model_files()[-1]) for name in bundle.manifest.signatures)


def _digest(data: Indexed) -> str:
    """Return a hash of a data set's length and of its first and last samples."""
    with seeded(0):
        return hashlib.sha256(b"%d " % len(data) + fingerprint(data[0]) + fingerprint(data[len(data) - 1])).hexdigest()


def require_same(where: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raise InputError if this run's `identity` differs from the one `stored` in the checkpoint at `where`.

    An identity describes a run's model, data and settings. The number of epochs, the training device and the use of
    BF16 may differ.
    """
    changes = [
        f"{_NOT_FLAGS[name]} differs" if name in _NOT_FLAGS else f"--{name.replace('_', '-')} was {stored[name]}"
        for name, value in identity.items()
        if name in stored and name not in _MAY_CHANGE and stored[name] != value
    ]
    if changes:
        raise InputError(
            f"{where} is from another run: {'; '.join(changes)}. Repeat that run's command with --resume, or leave "
            "--resume out to start over."
        )
