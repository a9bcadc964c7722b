"""Finds the run to continue, and checks that it is the same run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import StrPath
from ovdeploy.checkpoints.reading import Checkpoint, read_checkpoint
from ovdeploy.errors import InputError
from ovdeploy.training.run_folder import LAST
from ovdeploy.workflows.models import display_name

# These change how long a run goes on, or where, and not what it is.
_MAY_CHANGE = ("epochs", "min_epochs", "train_device", "bf16")
_NOT_FLAGS = {"model": "the float model", "data": "--data", "train_data": "--train-data"}


def find_resumed(resume: bool | StrPath, folder: Path, model: Any) -> Checkpoint:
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


def require_same_run(resumed: Checkpoint, recipe: Mapping[str, Any]) -> None:
    assert resumed.own is not None
    stored = resumed.own.recipe
    changes = [
        f"{_NOT_FLAGS[name]} is another" if name in _NOT_FLAGS else f"--{name.replace('_', '-')} was {stored[name]}"
        for name, value in recipe.items()
        if name in stored and name not in _MAY_CHANGE and stored[name] != value
    ]
    if changes:
        raise InputError(
            f"{resumed.path} is from another run: {'; '.join(changes)}. Repeat that run's command with --resume, or "
            "leave --resume out to start afresh."
        )
