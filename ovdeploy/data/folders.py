"""Finds the part of a data folder to read: below wrapping folders, and in the right split."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.files import children, is_item_file
from ovdeploy.data.labels import indices_by_name
from ovdeploy.tasks.base import Task

_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")
_TRAINING = ("train", "training")
FOR_JUDGING = _HELD_OUT + _TRAINING
FOR_TRAINING = _TRAINING + _HELD_OUT
FOR_CALIBRATING = ("calibration", "calib", *_TRAINING, *_HELD_OUT)


def split_of(name: str) -> str | None:
    """The split that a name such as `val`, `seg_test` or `train2017` stands for."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in FOR_CALIBRATING), None)


def choose_split(names: Iterable[str], preferred: Sequence[str]) -> str | None:
    # Of `test` and `test_small`, the plainer name is the split.
    present = {split_of(name): name for name in sorted(names, key=len, reverse=True)}
    return next((present[split] for split in preferred if split in present), None)


def descend(folder: Path, manifest: Manifest, preferred: Sequence[str]) -> Path:
    """The folder that holds the samples."""
    start, seen = folder, set()
    while (real := folder.resolve()) not in seen:
        seen.add(real)
        folders, files = children(folder)
        names = [path.name for path in folders]
        splits = [name for name in names if split_of(name) and not indices_by_name([name], manifest)]
        has_images = any(is_item_file(path.name) for path in files)
        # One class called "train", among others, is a vehicle.
        is_split = len(set(map(split_of, splits))) > 1 or (len(names) == 1 and not has_images)
        split = choose_split(splits, preferred) if is_split else None
        if split:
            if split_of(split) in _TRAINING and preferred == FOR_JUDGING:
                journal.warn("The data has only a training split; accuracy on it is likely to be flattering.")
            folder /= split
        elif not has_images and _only_wraps(names, files, manifest):
            folder = folders[0]
    if folder != start:
        journal.note(f"Using {folder}")
    return folder


def _only_wraps(names: list[str], files: list[Path], manifest: Manifest) -> bool:
    """Whether a folder has nothing to offer but one subfolder that is not a class."""
    listings = (".json",) if Task.of(manifest).target_kind == "boxes" else (".csv", ".tsv", ".jsonl")
    has_listing = any(file.suffix.lower() in listings for file in files)
    return len(names) == 1 and not (has_listing or names[0].isdecimal() or indices_by_name(names, manifest))
