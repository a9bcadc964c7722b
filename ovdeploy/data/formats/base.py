"""Defines a reader, the data that it is shown, and the kinds of evidence by which it claims that data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.file_datasets import Entry, file_dataset
from ovdeploy.data.folders import children
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sample_folders import descend
from ovdeploy.data.table_text import IN_PYTHON, TABLE_SUFFIXES, Record
from ovdeploy.data.text_files import read_text, reading
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import manifest_for_masks
from ovdeploy.tasks.samples import Label, Mask, Objects, TargetImage


class Evidence(enum.IntEnum):
    """The kinds of sign by which a reader recognises its format. If several readers recognise the same data, the one
    whose kind has the higher value reads it.
    """

    # The data merely holds items: a folder of them, one such file, or an iterable.
    ITEMS = 1
    # A file's ending tells what it is, as .csv and .npz do.
    FILE_TYPE = 2
    # Each item has a label file of its own name, as in YOLO's labels/ or a folder of masks.
    MATCHING_FILES = 3
    # The files and folders have the names of a known layout, such as ImageSets/Main, or lr/ beside hr/.
    LAYOUT = 4
    # A file holds the annotations of all the items, as COCO's JSON does.
    ANNOTATIONS = 5
    # A file was written to say where the data is, as YOLO's data.yaml is.
    DESCRIPTION = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """The data that the user named, and how it is to be read. One of `path`, `rows` and `loader` holds the data.

    Attributes:
        encoder: The model's preprocessing, which turns an item into tensors.
        options: The user's options, such as the label column.
        splits: The names of the splits to look for, the most wanted first.
        labelled: Whether the labels are to be read.
        path: An existing file or folder. For data in Python, it is only the name that messages use.
        rows: The records of a table that was given in Python.
        loader: Any other data that was given in Python.
    """

    encoder: Encoder
    options: DataOptions
    splits: Sequence[str]
    labelled: bool
    path: Path = IN_PYTHON
    rows: list[Record] | None = None
    loader: Any = None

    def at(self, path: Path) -> Source:
        """Return a copy of this source, with the same options, whose data is at `path`."""
        return dataclasses.replace(self, path=path)

    @property
    def manifest(self) -> Manifest:
        manifest: Manifest = self.encoder.manifest
        return manifest

    @functools.cached_property
    def task(self) -> Task:
        return Task.of(self.manifest)

    @property
    def is_on_disk(self) -> bool:
        return self.path is not IN_PYTHON

    @functools.cached_property
    def is_folder(self) -> bool:
        return self.is_on_disk and self.path.is_dir()

    @property
    def is_file(self) -> bool:
        return self.is_on_disk and not self.is_folder

    @property
    def suffix(self) -> str:
        """Return a file's ending in lower case, or an empty text for data that is no file."""
        return self.path.suffix.lower() if self.is_file else ""

    @functools.cached_property
    def files(self) -> list[Path]:
        """Return the file that was named, or else the files directly in the folder that was named."""
        if self.is_folder:
            return children(self.path)[1]
        return [self.path] if self.is_file else []

    @functools.cached_property
    def sample_folder(self) -> Path:
        """Return the folder at or below the named one that holds the samples of the wanted split."""
        return descend(self.path, self.manifest, self.splits)

    @functools.cached_property
    def json(self) -> Any:
        """Return the file's content as JSON, parsed once for all the readers that look at it."""
        with reading(self.path, "JSON"):
            return json.loads(read_text(self.path))

    @functools.cached_property
    def mask_encoder(self) -> Encoder | None:
        """Return an encoder that treats the model as a segmenter, or None if masks cannot be the model's labels."""
        segmenter = manifest_for_masks(self.manifest) if self.manifest.modality.suffixes else None
        return Encoder(segmenter, self.encoder.files) if segmenter else None


Found = TypeVar("Found")


class Reader(Generic[Found]):
    """The base of the readers, each of which detects and reads one format of data.

    Attributes:
        name: The format's name in messages.
        evidence: What `detect` goes by. It decides between readers that claim the same data.
        label_types: The types of label that it reads. `Label` itself stands for any type.
    """

    name: ClassVar[str]
    evidence: ClassVar[Evidence]
    label_types: ClassVar[tuple[type[Label], ...]]

    def detect(self, source: Source) -> Found | None:
        """Return what shows that the data is in this format, such as its main file, or None if it is not."""
        raise NotImplementedError

    def read(self, found: Found, source: Source) -> Dataset | Source:
        """Return the data's samples. `found` is what `detect` returned for it.

        A format that only points to other data returns a `Source` for that data, which another reader then reads.
        """
        raise NotImplementedError


class TableReader(Reader[Path]):
    """The base of the readers of tables, whose labels are in columns."""

    evidence = Evidence.FILE_TYPE
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        # The tags in a labelling tool's export make a table too, but a detector needs boxes.
        is_export = source.suffix in (".json", ".xml") and source.task.label_type is not Objects
        return source.path if source.rows or source.suffix in TABLE_SUFFIXES or is_export else None


class BoxReader(Reader[Found]):
    """The base of the readers that list image files, each with the objects in it."""

    label_types = (Objects,)

    def entries(self, found: Found, source: Source) -> list[Entry]:
        """Return each image's file with its objects, which are None if no labels are wanted."""
        raise NotImplementedError

    def read(self, found: Found, source: Source) -> Dataset:
        return file_dataset(self.entries(found, source), source.encoder, source.options)


class MaskReader(Reader[Found]):
    """The base of the readers of segmentation masks. They also serve a model that was only guessed to output images,
    which is then treated as a segmenter.
    """

    label_types = (Mask, TargetImage)
