"""Opens whatever a user calls their data."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.annotations import coco_entries, mask_entries, yolo_entries
from ovdeploy.data.arrays import open_arrays
from ovdeploy.data.dataset import Dataset, Indexed, Stream, shuffled
from ovdeploy.data.folders import (
    FOR_CALIBRATING,
    FOR_EVALUATION,
    Entry,
    children,
    choose_split,
    descend,
    file_dataset,
    files_below,
    is_item_file,
    open_class_folders,
)
from ovdeploy.data.loaders import open_loader
from ovdeploy.data.options import DataOptions
from ovdeploy.data.tables import TABLE_SUFFIXES, open_table
from ovdeploy.errors import InputError, first_few, reject_lfs_pointer
from ovdeploy.imports import call_named
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.base import Task

_ARRAYS = (".npz", ".npy")
_KINDS = "an image folder, a CSV, TSV or JSON Lines table, .npz, .npy, COCO JSON or file.py:factory"


def open_data(
    source: Any, encoder: Encoder, options: DataOptions, *, labelled: bool = True, splits: Sequence[str] = ()
) -> Dataset:
    """`labelled=False` is for calibration and checks: it reads no labels, and prefers a training split."""
    if isinstance(source, Dataset):
        return source
    dataset = _open(source, encoder, options, labelled=labelled, splits=splits)
    return _with_usual_labels(dataset, Task.of(encoder.manifest)) if labelled else dataset


def _with_usual_labels(dataset: Dataset, task: Task) -> Dataset:
    """What a label means may show only in the labels of other samples."""
    if isinstance(dataset, Indexed):
        read = task.label_reader(dataset[index].target for index in shuffled(len(dataset)))
    else:
        first, samples = itertools.tee(dataset)
        read, dataset = task.label_reader(sample.target for sample in first), Stream(samples)
    if read is None:
        return dataset
    return dataset.mapped(
        lambda sample: sample if sample.target is None else dataclasses.replace(sample, target=read(sample.target))
    )


def _open(source: Any, encoder: Encoder, options: DataOptions, *, labelled: bool, splits: Sequence[str]) -> Dataset:
    if isinstance(source, str) and names_code(source):
        source = call_named(source)
    if not isinstance(source, str | os.PathLike):
        return open_loader(source, encoder, options, labelled=labelled)
    path = Path(source)
    splits = splits or (FOR_EVALUATION if labelled else FOR_CALIBRATING)
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    if path.is_dir():
        folder = descend(path, encoder.manifest, splits)
        if Task.of(encoder.manifest).target_kind in ("images", "masks"):
            from ovdeploy.data.pairs import paired_entries

            if entries := paired_entries(folder, encoder.manifest, splits, labelled=labelled):
                return file_dataset(entries, encoder, options)
        file = _data_file(folder, Task.of(encoder.manifest), splits)
        if file is None:
            if entries := _annotated(folder, encoder, splits):
                return file_dataset(entries, encoder, options)
            return open_class_folders(folder, encoder, options, labelled=labelled)
        journal.note(f"Using {file}")
        path = file
    reject_lfs_pointer(path)
    suffix = path.suffix.lower()
    if suffix in _ARRAYS:
        return open_arrays(path, encoder, options, splits=splits, labelled=labelled)
    takes_strings = encoder.manifest.preprocessing is not None and not encoder.modality.suffixes
    if suffix in TABLE_SUFFIXES or (suffix == ".json" and takes_strings):
        return open_table(path, encoder, options, labelled=labelled)
    if suffix == ".json":
        return file_dataset(coco_entries(path, encoder.manifest), encoder, options)
    if is_item_file(path.name):
        return file_dataset([(path, None)], encoder, options)
    raise InputError(f"{path} is not a kind of data that ovdeploy reads: {_KINDS}.")


def _data_file(folder: Path, task: Task, splits: Sequence[str]) -> Path | None:
    """The file that stands for a folder: COCO annotations, a table of its images, or all the data."""
    folders, files = children(folder)
    if task.target_kind == "boxes":
        nested = [file for sub in folders if sub.name.lower() == "annotations" for file in children(sub)[1]]
        found = [file for file in files + nested if file.suffix.lower() == ".json"]
        found = [file for file in found if file.name.startswith("instances")] or found
    else:
        tables = [file for file in files if file.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}]
        with_images = [sub for sub in folders if any(is_item_file(path.name) for path in files_below(sub))]
        has_images = bool(with_images) or any(is_item_file(file.name) for file in files)
        # Beside class folders, a table is not the data.
        found = [] if len(with_images) > 1 else tables
        found += [] if has_images else [file for file in files if file.suffix.lower() in _ARRAYS]
    if len(found) <= 1:
        return found[0] if found else None
    if split := choose_split((file.name for file in found), splits):
        return next(file for file in found if file.name == split)
    raise InputError(f"{folder} holds several data files ({first_few(file.name for file in found)}); name one.")


def _annotated(folder: Path, encoder: Encoder, splits: Sequence[str]) -> list[Entry]:
    """The images under images/, with YOLO's labels/ or with masks/ beside them."""
    kind = Task.of(encoder.manifest).target_kind
    # Masks correct a guess that the output is an image.
    kind = "masks" if kind == "images" and not encoder.manifest.task_known else kind
    beside = {"boxes": "labels", "masks": "masks"}.get(kind)
    # The folder named may be the one that holds images/, or lie inside images/.
    lineage = [folder, *folder.absolute().parents[:2]]
    root = next((top for top in lineage if beside and (top / "images").is_dir() and (top / beside).is_dir()), None)
    if root is None or beside is None:
        return []
    images = root / "images"
    if root is not folder and not folder.absolute().is_relative_to(images):
        return []
    inside = descend(images, encoder.manifest, splits) if root is folder else folder.absolute()
    targets = root / beside / inside.relative_to(images)
    return yolo_entries(inside, targets, root, encoder.manifest) if kind == "boxes" else mask_entries(inside, targets)


def names_code(text: str) -> bool:
    """Whether `text` has the form `path/file.py:name`."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def is_data_path(data: Any) -> bool:
    """Only paths are recorded in a bundle: code is run only where the user names it."""
    return isinstance(data, str | os.PathLike) and not names_code(os.fspath(data))


def some_of(dataset: Dataset, samples: int | None, scope: contextlib.ExitStack) -> Indexed:
    """A fixed random choice, or the first of a loader; all of them for None."""
    if samples is not None and (not isinstance(samples, numbers.Integral) or samples < 1):
        raise InputError(f"--samples takes a count of 1 or more, such as 500; got {samples!r}.")
    return dataset.stored(scope, samples)
