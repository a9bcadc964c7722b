"""Opens whatever a user calls their data."""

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
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.annotations import coco_entries
from ovdeploy.data.arrays import open_arrays
from ovdeploy.data.dataset import Dataset, Indexed, Stream, shuffled
from ovdeploy.data.file_datasets import file_dataset, open_class_folders
from ovdeploy.data.folders import (
    FOR_CALIBRATING,
    FOR_EVALUATION,
    children,
    choose_file,
    descend,
    files_below,
    images_below,
    is_item_file,
    tool_exports,
    words_for_split,
)
from ovdeploy.data.loaders import open_loader
from ovdeploy.data.number_tables import NumberTable, require_count
from ovdeploy.data.options import DataOptions
from ovdeploy.data.python_rows import TEXT_KINDS, as_records
from ovdeploy.data.table_text import IN_PYTHON, Table, table_of
from ovdeploy.data.tables import TABLE_SUFFIXES, open_table
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, reject_lfs_pointer
from ovdeploy.imports import call_named
from ovdeploy.modalities.base import Encoder
from ovdeploy.modalities.table import TablePreprocessing, feature_count, takes_rows
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Mask, Objects, TargetImage, Transcript

_ARRAYS = (".npz", ".npy")
_KINDS = (
    "a folder of images or audio, a CSV, TSV, JSON Lines or Parquet table, .npz, .npy, COCO's or Label Studio's JSON, "
    "CVAT's XML, YOLO's data.yaml or file.py:factory"
)


def open_data(
    source: Any, encoder: Encoder, options: DataOptions, *, labelled: bool = True, splits: Sequence[str] = ()
) -> Dataset:
    """`labelled=False` is for calibration and checks: it reads no labels, and prefers a training split."""
    if isinstance(source, Dataset):
        return source
    if not splits and (named := options.get("split")):
        splits = words_for_split(named)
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
    task, splits = Task.of(encoder.manifest), splits or (FOR_EVALUATION if labelled else FOR_CALIBRATING)
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(source, Path) and not source.exists():
        raise InputError(f"The data {source} does not exist.")
    source, rows = (source, None) if isinstance(source, Path) else as_records(source, encoder.manifest)
    if not (rows or isinstance(source, Path)):
        return open_loader(source, encoder, options, splits, labelled=labelled)
    path = IN_PYTHON if rows else source
    takes_texts = isinstance(encoder.manifest.preprocessing, TextPreprocessing)
    if task.label_type in TEXT_KINDS and takes_texts and (rows or not _holds_arrays(path)):
        from ovdeploy.data.text_tasks import open_texts

        return open_texts(path, encoder, options, splits, rows, labelled=labelled)
    if rows:
        return _open_table(path, encoder, options, splits, table_of(rows), labelled=labelled)
    if task.label_type is Objects:
        from ovdeploy.data.box_sources import box_entries

        if entries := box_entries(path, encoder.manifest, splits, labelled=labelled):
            return file_dataset(entries, encoder, options)
    if (for_masks := _for_masks(encoder)) and (
        polygons := _open_yolo_split(path, for_masks, options, splits, labelled=labelled)
    ):
        return polygons
    if path.suffix.lower() in (".yaml", ".yml") and for_masks:
        path = _folder_of_config(path, splits)
    if path.is_dir():
        folder = descend(path, encoder.manifest, splits)
        is_paired = task.label_type in (TargetImage, Mask) and not tool_exports(children(folder)[1], task)
        if is_paired and (pairs := _open_paired_folders(folder, encoder, options, splits, labelled=labelled)):
            return pairs
        file = _data_file(folder, task, splits)
        if file is None:
            return open_class_folders(folder, encoder, options, labelled=labelled)
        journal.note(f"Using {file}")
        path = file
    reject_lfs_pointer(path)
    suffix = path.suffix.lower()
    if suffix in _ARRAYS:
        return open_arrays(path, encoder, options, splits=splits, labelled=labelled)
    if suffix in (".json", ".xml") and for_masks:
        return _open_regions(path, for_masks, options, splits, labelled=labelled)
    if suffix in TABLE_SUFFIXES or (suffix in (".json", ".xml") and _is_table(path, task, encoder)):
        return _open_table(path, encoder, options, splits, None, labelled=labelled)
    if suffix == ".json":
        return file_dataset(coco_entries(path, encoder.manifest, labelled=labelled), encoder, options)
    if is_item_file(path.name, encoder.manifest.modality):
        return file_dataset([(path, None)], encoder, options)
    if suffix in (".zip", ".tar", ".gz", ".tgz"):
        raise InputError(f"{path} is an archive. Unpack it, and name the folder.")
    raise InputError(f"{path} is not a kind of data that ovdeploy reads: {_KINDS}.")


def _open_table(
    path: Path, encoder: Encoder, options: DataOptions, splits: Sequence[str], table: Table | None, *, labelled: bool
) -> Dataset:
    if not takes_rows(encoder.manifest):
        return open_table(path, encoder, options, splits, table, labelled=labelled)
    return NumberTable(path, encoder.manifest, options, table, splits).dataset(labelled=labelled)


def _holds_arrays(path: Path) -> bool:
    return any(file.suffix.lower() in _ARRAYS for file in (children(path)[1] if path.is_dir() else [path]))


def table_modality(data: Any, manifest: Manifest, options: DataOptions) -> TablePreprocessing | None:
    """The names of a model's features, if it does not know them yet, and a table or --input-column tells them."""
    if not takes_rows(manifest) or manifest.preprocessing not in (None, TablePreprocessing()):
        return None
    if table := number_table(data, manifest, options):
        return table.modality
    if not (listed := options.get("input_column")):
        return None
    names = tuple(name.strip() for name in listed.split(","))
    require_count(names, feature_count(manifest.signature.inputs) or 0)
    return TablePreprocessing(names)


def number_table(data: Any, manifest: Manifest, options: DataOptions) -> NumberTable | None:
    """Return the data of a model of rows as a table with all its splits, if it is one."""
    path = Path(data) if is_data_path(data) else None
    if path and path.is_dir():
        with journal.muted():
            path = _data_file(descend(path, manifest, FOR_CALIBRATING), Task.of(manifest), FOR_CALIBRATING)
    if path and path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        return NumberTable(path, manifest, options)
    if not path and not isinstance(data, Iterator) and (rows := as_records(data, manifest)[1]):
        return NumberTable(IN_PYTHON, manifest, options, table_of(rows))
    return None


def _for_masks(encoder: Encoder) -> Encoder | None:
    segmenter = Task.of(encoder.manifest).for_masks() if encoder.manifest.modality.suffixes else None
    return Encoder(segmenter.manifest, encoder.files) if segmenter else None


def _open_paired_folders(
    folder: Path, encoder: Encoder, options: DataOptions, splits: Sequence[str], *, labelled: bool
) -> Dataset | None:
    """Images with a mask or a picture each. While the task is a guess, the files tell which."""
    from ovdeploy.data.masks import holds_masks, open_mask_folder
    from ovdeploy.data.pairs import paired_entries

    for_masks = _for_masks(encoder)
    is_evident = for_masks and holds_masks(folder, encoder.manifest, splits)
    if not is_evident and (entries := paired_entries(folder, encoder.manifest, splits, labelled=labelled)):
        return file_dataset(entries, encoder, options)
    return open_mask_folder(folder, for_masks, options, splits, labelled=labelled) if for_masks else None


def _open_yolo_split(
    path: Path, encoder: Encoder, options: DataOptions, splits: Sequence[str], *, labelled: bool
) -> Dataset | None:
    """The split that a data.yaml names, if its images have polygons. `path` is that file, or its folder."""
    from ovdeploy.data.masks import leads_to_polygons
    from ovdeploy.data.regions import open_regions, yolo_polygons
    from ovdeploy.data.yolo_labels import YAML_SUFFIXES, config_images, label_files

    for file in children(path)[1] if path.is_dir() else [path]:
        if file.suffix.lower() in YAML_SUFFIXES and leads_to_polygons(file, splits):
            images = config_images(file, splits, required=True) or []
            if not labelled:
                return file_dataset([(image, None) for image in images], encoder, options)
            return open_regions(yolo_polygons(images, label_files(images), file), file, encoder, options, labelled=True)
    return None


def _folder_of_config(file: Path, splits: Sequence[str]) -> Path:
    """Return the folder of images that a data.yaml without polygons stands for: its split's, or else its own."""
    from ovdeploy.data.yolo_labels import config_images, read_config

    if not any(key in FOR_CALIBRATING for key in read_config(file)):
        journal.note(f"Using the folder of {file}, which names no split")
        return file.parent
    images = config_images(file, splits, required=True) or []
    folder = Path(os.path.commonpath([image.absolute().parent for image in images]))
    if {image.absolute() for image in images} != set(images_below(folder)):
        raise InputError(
            f"The images that {file} lists have no polygons, and masks are read only for a whole folder of images. "
            "Name that folder, or a table of the images and their masks."
        )
    return folder


def _open_regions(
    path: Path, encoder: Encoder, options: DataOptions, splits: Sequence[str], *, labelled: bool
) -> Dataset:
    from ovdeploy.data import cvat, label_studio, regions

    if path.suffix.lower() == ".xml":
        found = cvat.read(path, splits)
    else:
        stored = regions.read_json(path)
        found = label_studio.regions(stored, path) if isinstance(stored, list) else regions.coco_regions(stored, path)
    return regions.open_regions(found, path, encoder, options, labelled=labelled)


def _is_table(path: Path, task: Task, encoder: Encoder) -> bool:
    """For JSON and XML. COCO's file still lists images for a model that is no detector."""
    if task.label_type is Objects:
        return False
    if path.suffix.lower() == ".xml" or not encoder.modality.suffixes:
        return True
    text = read_text(path)
    return not (text.lstrip().startswith("{") and '"images"' in text)


def _data_file(folder: Path, task: Task, splits: Sequence[str]) -> Path | None:
    """The file that stands for a folder: COCO annotations, a table of its images, or all the data."""
    folders, files = children(folder)
    nested = [file for sub in folders if sub.name.lower() == "annotations" for file in children(sub)[1]]
    if task.for_masks() and (found := tool_exports(files, task) or tool_exports(nested, task)):
        found = [file for file in found if file.name.startswith("instances")] or found
    else:
        modality, has_transcripts = task.manifest.modality, task.label_type is Transcript
        tables = [file for file in files if file.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}]
        tables = tables or [file for file in files if has_transcripts and file.name.lower() == "transcripts.txt"]
        with_images = [sub for sub in folders if any(is_item_file(path.name, modality) for path in files_below(sub))]
        has_images = bool(with_images) or any(is_item_file(file.name, modality) for file in files)
        # Beside class folders, a table is not the data.
        found = [] if len(with_images) > 1 and not has_transcripts else tool_exports(files, task) or tables
        found += [] if has_images else [file for file in files if file.suffix.lower() in _ARRAYS]
    return choose_file(found, folder, splits) if found else None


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
