"""Finds the part of a data folder to read: below wrapping folders, and in the right split."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.files import children, is_image
from ovdeploy.data.labels import indices_by_name

_HELD_OUT = ("val", "valid", "validation", "dev", "test", "testing")
_TRAINING = ("train", "training")
FOR_JUDGING = _HELD_OUT + _TRAINING
FOR_CALIBRATING = ("calibration", "calib", *_TRAINING, *_HELD_OUT)


def choose_split(names: Iterable[str], preferred: Sequence[str]) -> str | None:
    present = {name.lower(): name for name in names}
    return next((present[split] for split in preferred if split in present), None)


def descend(folder: Path, manifest: Manifest, preferred: Sequence[str]) -> Path:
    """The folder that holds the samples."""
    start, seen = folder, set()
    while (real := folder.resolve()) not in seen:
        seen.add(real)
        folders, files = children(folder)
        names = [path.name for path in folders]
        if any(is_image(path.name) for path in files):
            break
        splits = [name for name in names if name.lower() in FOR_CALIBRATING]
        # One class called "train", among others, is a vehicle.
        is_split = len(splits) > 1 or (len(names) == 1 and not indices_by_name(names, manifest))
        split = choose_split(splits, preferred) if is_split else None
        if split:
            if split.lower() in _TRAINING and preferred == FOR_JUDGING:
                journal.warn("The data has only a training split; accuracy on it is likely to be flattering.")
            folder /= split
        elif _only_wraps(names, files, manifest):
            folder = folders[0]
    if folder != start:
        journal.note(f"Using {folder}")
    return folder


def _only_wraps(names: list[str], files: list[Path], manifest: Manifest) -> bool:
    """Whether a folder has nothing to offer but one subfolder that is not a class."""
    listings = (".json",) if manifest.task == "detection" else (".csv", ".tsv", ".jsonl")
    has_listing = any(file.suffix.lower() in listings for file in files)
    return len(names) == 1 and not (has_listing or names[0].isdecimal() or indices_by_name(names, manifest))
