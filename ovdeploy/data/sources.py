"""Opens whatever a user gives as data, by the reader in `formats/` that fits it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset, Indexed, Stream, shuffled
from ovdeploy.data.formats.base import Source
from ovdeploy.data.formats.data_file import data_file
from ovdeploy.data.formats.number_tables import NumberTable, require_count
from ovdeploy.data.options import DataOptions
from ovdeploy.data.python_rows import as_records
from ovdeploy.data.sample_folders import descend
from ovdeploy.data.split_names import FOR_CALIBRATING, FOR_EVALUATION, words_for_split
from ovdeploy.data.table_text import IN_PYTHON, TABLE_SUFFIXES, table_of
from ovdeploy.errors import InputError
from ovdeploy.imports import call_named
from ovdeploy.modalities.table import TablePreprocessing, feature_count, lacks_feature_names
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import label_reader


def open_data(
    source: Any, encoder: Encoder, options: DataOptions, *, labelled: bool = True, splits: Sequence[str] = ()
) -> Dataset:
    """Return the user's data as a dataset of samples for one model.

    Args:
        source: A path, a `file.py:function` that returns the data, or a dataset, loader or table in Python.
        encoder: The model's preprocessing.
        options: The user's choices, such as the label column.
        labelled: Whether to read the labels. Without them, as for calibration, a training split is preferred.
        splits: The names of the splits to look for, the most wanted first. They override the options' split.
    """
    if isinstance(source, Dataset):
        return source
    if not splits and (named := options.get("split")):
        splits = words_for_split(named)
    dataset = _open(source, encoder, options, labelled=labelled, splits=splits)
    return _with_usual_labels(dataset, Task.of(encoder.manifest)) if labelled else dataset


def _with_usual_labels(dataset: Dataset, task: Task) -> Dataset:
    """Return the dataset with each label converted to the form that the task scores.

    The task first looks at the labels of several samples to choose the conversion, since one label may be ambiguous.
    """
    if isinstance(dataset, Indexed):
        read = label_reader(task, (dataset[index].target for index in shuffled(len(dataset))))
    else:
        first, samples = itertools.tee(dataset)
        read = label_reader(task, (sample.target for sample in first))
        dataset = Stream(samples)
    if read is None:
        return dataset
    return dataset.mapped(
        lambda sample: sample if sample.target is None else dataclasses.replace(sample, target=read(sample.target))
    )


def _open(data: Any, encoder: Encoder, options: DataOptions, *, labelled: bool, splits: Sequence[str]) -> Dataset:
    """Return the samples of a path, of a named function's result or of a Python object, by the reader that fits."""
    # The readers take a while to import, and `predict` needs none of them.
    from ovdeploy.data.formats.registry import read_source

    if isinstance(data, str) and names_code(data):
        data = call_named(data)
    splits = splits or (FOR_EVALUATION if labelled else FOR_CALIBRATING)
    request = Source(encoder=encoder, options=options, splits=splits, labelled=labelled)
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if not path.exists():
            raise InputError(f"The data {path} does not exist.")
        return read_source(request.at(path))
    data, rows = as_records(data, encoder.manifest)
    return read_source(dataclasses.replace(request, rows=rows) if rows else dataclasses.replace(request, loader=data))


def table_modality(data: Any, manifest: Manifest, options: DataOptions) -> TablePreprocessing | None:
    """Return a preprocessing with the names of a model's features, from a table or from --input-column.

    Return None if the model takes no rows of numbers, if it knows the names already, or if nothing tells them.
    """
    if not lacks_feature_names(manifest):
        return None
    if table := number_table(data, manifest, options):
        return table.modality
    listed = options.get("input_column")
    if not listed:
        return None
    names = tuple(name.strip() for name in listed.split(","))
    require_count(names, feature_count(manifest.signature.inputs) or 0)
    return TablePreprocessing(names)


def number_table(data: Any, manifest: Manifest, options: DataOptions) -> NumberTable | None:
    """Return the data as a table of numbers with all its splits, or None if it is no table."""
    path = Path(data) if is_data_path(data) else None
    if path and path.is_dir():
        with journal.muted():
            path = data_file(descend(path, manifest, FOR_CALIBRATING), Task.of(manifest), FOR_CALIBRATING)
    if path and path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return NumberTable(path, manifest, options)
    if not path and not isinstance(data, Iterator) and (rows := as_records(data, manifest)[1]):
        return NumberTable(IN_PYTHON, manifest, options, table_of(rows))
    return None


def names_code(text: str) -> bool:
    """Tell whether a text names a Python file or a function in one, as `path/file.py:name` does."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def is_data_path(data: Any) -> bool:
    """Tell whether the data is the path of a file or a folder, and not code or a Python object.

    Only such paths are recorded in a bundle, since code is run only where the user names it.
    """
    return isinstance(data, str | os.PathLike) and not names_code(os.fspath(data))


def some_of(dataset: Dataset, samples: int | None, scope: contextlib.ExitStack) -> Indexed:
    """Return `samples` of the dataset's samples, or all of them for None, stored until `scope` closes.

    They are a fixed random choice, or the first ones if the data can only be read in order.
    """
    if samples is not None and (not isinstance(samples, numbers.Integral) or samples < 1):
        raise InputError(f"--samples takes a count of 1 or more, such as 500; got {samples!r}.")
    return dataset.stored(scope, samples)
