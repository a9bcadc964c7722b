"""Finds the one file that stands for a folder of data: a labelling tool's export, a table or arrays."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.data.folders import children, files_below, is_item_file, starts_with_item
from ovdeploy.data.formats.arrays import ARRAY_SUFFIXES
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.sample_folders import tool_exports
from ovdeploy.data.split_names import choose_file
from ovdeploy.data.table_text import TABLE_SUFFIXES
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Modality
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import takes_masks
from ovdeploy.tasks.samples import Label, Transcript


class DataFileReader(Reader[Path]):
    """Finds the table, export or file of arrays that holds a folder's samples, and passes it on to another reader."""

    name = "a folder with a data file"
    evidence = Evidence.FILE_TYPE
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        return data_file(source.sample_folder, source.task, source.splits) if source.is_folder else None

    def read(self, found: Path, source: Source) -> Source:
        journal.note(f"Using {found}")
        return source.at(found)


def data_file(folder: Path, task: Task, splits: Sequence[str]) -> Path | None:
    """Return the file that lists or holds a folder's samples of the preferred split, or None if there is none."""
    found = _mask_exports(folder, task) or _listings_and_arrays(folder, task)
    return choose_file(found, folder, splits) if found else None


def _mask_exports(folder: Path, task: Task) -> list[Path]:
    """Return the labelling tools' exports in a segmenter's folder, or else those in its annotations/."""
    if not takes_masks(task):
        return []
    folders, files = children(folder)
    nested = [file for sub in folders if sub.name.lower() == "annotations" for file in children(sub)[1]]
    found = tool_exports(files, task) or tool_exports(nested, task)
    return [file for file in found if file.name.startswith("instances")] or found


def _listings_and_arrays(folder: Path, task: Task) -> list[Path]:
    """Return the files in a folder that could hold its samples: labelling tools' exports, or else tables; and also
    NumPy files, if it has no images or sounds. Return none if the folder has class folders.
    """
    folders, files = children(folder)
    modality = task.manifest.modality
    has_transcripts = task.label_type is Transcript
    tables = [file for file in files if file.suffix.lower() in set(TABLE_SUFFIXES) - {".txt"}]
    if has_transcripts and not tables:
        tables = [file for file in files if _lists_transcripts(file, modality)]
    with_items = [sub for sub in folders if any(is_item_file(path.name, modality) for path in files_below(sub))]
    if len(with_items) > 1 and not has_transcripts:
        # Beside class folders, a table is not the data.
        return []
    listings = tool_exports(files, task) or tables
    if with_items or any(is_item_file(file.name, modality) for file in files):
        return listings
    return listings + [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]


def _lists_transcripts(file: Path, modality: Modality) -> bool:
    """Tell whether a file is a .txt table of items and their texts, as PaddleOCR's rec_gt.txt is."""
    if file.name.lower() == "transcripts.txt":
        return True
    if file.suffix.lower() != ".txt":
        return False
    try:
        return starts_with_item(read_text(file), modality)
    except InputError:
        return False
