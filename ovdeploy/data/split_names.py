"""Knows the names of the splits, such as train and val, and chooses the wanted one among those that data has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ovdeploy.errors import InputError, choose, first_few

# Each split, with the words for it.
SPLITS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
    "calibration": ("calibration", "calib"),
}
_HELD_OUT = SPLITS["val"] + SPLITS["test"]
_TRAINING = SPLITS["train"]
FOR_EVALUATION = _HELD_OUT + _TRAINING
FOR_TRAINING = _TRAINING + _HELD_OUT
FOR_CALIBRATING = SPLITS["calibration"] + FOR_TRAINING


class MissingSplitError(InputError):
    """Raised when the data has splits, but not the one that is needed."""


def split_of(name: str) -> str | None:
    """Return the word for a split in a name such as `val`, `seg_test` or `train2017`, or None if it has none."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in FOR_CALIBRATING), None)


def words_for_split(name: str) -> tuple[str, ...]:
    """Return all the synonyms of the split that --split names: ("test", "testing") for "test"."""
    word = choose("split", name, FOR_CALIBRATING)
    return next(words for words in SPLITS.values() if word in words)


def choose_split(names: Iterable[str], preferred: Sequence[str]) -> str | None:
    """Return the one of `names` that stands for the earliest split in `preferred`, or None if none stands for any.

    Raise MissingSplitError if `preferred` is the one split that --split asked for, and the names have only others.
    """
    # Of `test` and `test_small`, the plainer name is the split.
    present = {split_of(name): name for name in sorted(names, key=len, reverse=True)}
    chosen = next((present[split] for split in preferred if split in present), None)
    others = sorted(name for split, name in present.items() if split)
    if chosen is None and others and preferred in SPLITS.values():
        raise MissingSplitError(f"--split asks for {preferred[0]}, and the data has only {first_few(others)}.")
    return chosen


def check_split(name: str, preferred: Sequence[str], where: Path) -> None:
    """Raise MissingSplitError if `name` is another split than --split asked for, or if it is the training split and
    `preferred` is the default order for evaluation.
    """
    # CVAT calls its folder this whatever the images are for.
    split = None if name == "obj_train_data" else choose_split([name], preferred)
    if split and split_of(split) in _TRAINING and preferred == FOR_EVALUATION:
        raise MissingSplitError(
            f"{where} has only a training split ({name}), and a model does better on the samples that it was trained "
            "on than on new ones. Give validation data; or to use these samples all the same, pass --split train."
        )


def file_of_split(files: Sequence[Path], preferred: Sequence[str]) -> Path | None:
    """Return the file that is named after the most preferred split, or None if none is."""
    name = choose_split((file.name for file in files), preferred)
    return next((file for file in files if file.name == name), None)


def choose_file(files: Sequence[Path], folder: Path, preferred: Sequence[str]) -> Path:
    """Return the only one of a folder's data files, or else the one that is named after the most preferred split. Raise
    InputError if there is no such file, or if its split may not be used.
    """
    file = files[0] if len(files) == 1 else file_of_split(files, preferred)
    if file:
        check_split(file.stem, preferred, folder)
        return file
    raise InputError(f"{folder} holds several data files ({first_few(one.name for one in files)}); name one.")
