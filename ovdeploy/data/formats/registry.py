"""Holds the registered readers, and chooses one of them for the user's data."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from ovdeploy.data.dataset import Dataset
from ovdeploy.data.formats.arrays import ArrayReader
from ovdeploy.data.formats.base import Reader, Source
from ovdeploy.data.formats.beir import BeirReader
from ovdeploy.data.formats.box_files import BoxFilesReader, ImageListReader
from ovdeploy.data.formats.coco import CocoBoxReader, CocoImageReader
from ovdeploy.data.formats.coco_masks import CocoMaskReader
from ovdeploy.data.formats.cvat import CvatMaskReader
from ovdeploy.data.formats.data_file import DataFileReader
from ovdeploy.data.formats.entities import EntityReader
from ovdeploy.data.formats.image_pairs import ImagePairReader
from ovdeploy.data.formats.image_texts import ImageTextReader
from ovdeploy.data.formats.item_files import ClassFolderReader, ItemFileReader
from ovdeploy.data.formats.label_studio import LabelStudioMaskReader
from ovdeploy.data.formats.loaders import LoaderReader
from ovdeploy.data.formats.masks import MaskFolderReader
from ovdeploy.data.formats.number_tables import NumberTableReader
from ovdeploy.data.formats.questions import QuestionReader
from ovdeploy.data.formats.tables import ItemTableReader
from ovdeploy.data.formats.text_pairs import TextPairReader
from ovdeploy.data.formats.voc import VocSplitReader
from ovdeploy.data.formats.yolo_config import YoloBoxReader, YoloMaskReader
from ovdeploy.data.text_files import reporting_unreadable
from ovdeploy.errors import InputError, reject_lfs_pointer
from ovdeploy.tasks.samples import Label

READERS: dict[str, Reader[Any]] = {}

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz")
_FORMATS_IN_WORDS = (
    "a folder of images or audio, a CSV, TSV, JSON Lines or Parquet table, .npz, .npy, COCO's or Label Studio's JSON, "
    "CVAT's XML, YOLO's data.yaml or file.py:factory"
)


def register(reader: type[Reader[Any]]) -> None:
    """Add a reader to the registry, in place of any other of its name. The order of registering means nothing."""
    READERS[reader.name] = reader()


def read_source(source: Source) -> Dataset:
    """Return the samples of the data, read by the reader with the strongest claim to it."""
    if source.is_file:
        with reporting_unreadable(source.path):
            reject_lfs_pointer(source.path)
    reader, found = choose_reader(source)
    result = reader.read(found, source)
    return read_source(result) if isinstance(result, Source) else result


def choose_reader(source: Source) -> tuple[Reader[Any], Any]:
    """Return the reader with the strongest claim to the data, and what its `detect` found.

    Only readers of the task's type of label, or of any label, may claim the data. Among them:

    1. The more specific `Evidence` wins.
    2. On equal evidence, a reader that names the task's type of label wins over a reader of any label.
    3. Two claims that are still equal are an error.

    Readers that could no longer win are not asked, so they cost nothing and cannot refuse the data.
    """
    label_type = source.task.label_type
    by_strength = defaultdict(list)
    for reader in READERS.values():
        names_the_type = label_type in reader.label_types
        if names_the_type or Label in reader.label_types:
            by_strength[reader.evidence, names_the_type].append(reader)
    for strength in sorted(by_strength, reverse=True):
        answers = [(reader, reader.detect(source)) for reader in by_strength[strength]]
        claims = [(reader, found) for reader, found in answers if found is not None]
        if len(claims) > 1:
            names = " and as ".join(sorted(reader.name for reader, _ in claims))
            raise InputError(
                f"{source.path} can be read as {names}. Name a file or a folder that holds only one of these formats."
            )
        if claims:
            return claims[0]
    if source.suffix in _ARCHIVE_SUFFIXES:
        raise InputError(f"{source.path} is an archive. Unpack it, and name the folder.")
    raise InputError(f"{source.path} is not a kind of data that ovdeploy reads: {_FORMATS_IN_WORDS}.")


register(ArrayReader)
register(BeirReader)
register(BoxFilesReader)
register(ClassFolderReader)
register(CocoBoxReader)
register(CocoImageReader)
register(CocoMaskReader)
register(CvatMaskReader)
register(DataFileReader)
register(EntityReader)
register(ImageListReader)
register(ImagePairReader)
register(ImageTextReader)
register(ItemFileReader)
register(ItemTableReader)
register(LabelStudioMaskReader)
register(LoaderReader)
register(MaskFolderReader)
register(NumberTableReader)
register(QuestionReader)
register(TextPairReader)
register(VocSplitReader)
register(YoloBoxReader)
register(YoloMaskReader)
