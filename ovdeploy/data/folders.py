"""Lists the files in folders of data, and tells which of them are items."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import MODALITIES, Modality

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"})
# What the folders of masks and other targets are called.
TARGET_WORDS = re.compile(
    "masks?|labels?|annot(ations?)?|ann|gt|segmentation(class)?|segs?|targets?|ground.?truths?", re.IGNORECASE
)
# What the folders of a detector's images are called.
IMAGE_FOLDERS = ("images", "jpegimages")


def is_item_file(name: str, modality: Modality | None = None) -> bool:
    """Tell whether a file's name has an ending that `modality` reads. If there is no modality, or it reads no files,
    tell whether the name has an image's ending.
    """
    readers = [modality] if modality and modality.suffixes else [m for m in MODALITIES.values() if m.is_image_like]
    return any(name[name.rfind(".") :].lower() in reader.suffixes for reader in readers)


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a folder's subfolders and its files, sorted by name, without hidden files and desktop litter."""
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from error
    entries.sort(key=lambda entry: entry.name)
    return [folder / e.name for e in entries if e.is_dir()], [folder / e.name for e in entries if not e.is_dir()]


def files_below(folder: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in a folder and in all its subfolders, without following a loop of links."""
    real = folder.resolve()
    if real in _ancestors:
        return
    folders, files = children(folder)
    yield from files
    for subfolder in folders:
        yield from files_below(subfolder, (*_ancestors, real))


def images_below(folder: Path, modality: Modality | None = None) -> list[Path]:
    """Return the images, or the files that `modality` reads, in a folder and in all its subfolders."""
    return [path for path in files_below(folder) if is_item_file(path.name, modality)]


def note_ignored(files: Iterable[Path], modality: Modality) -> None:
    """Tell the user which of these files the modality does not read. Some may be meant as items, as .heic files are."""
    if others := [short_name(path) for path in files if not is_item_file(path.name, modality)]:
        journal.note(
            f"Ignoring {len(others)} file(s) without a known {modality.kind} extension: {first_few(others, 3)}"
        )


def short_name(path: Path) -> str:
    """Return the last folder and the name of a path, such as cats/1.jpg, for use in messages."""
    return Path(path.parent.name, path.name).as_posix()


def with_patterns_matched(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the items, with each pattern such as *.jpg replaced by its files. Windows' shells leave that to the
    program.
    """
    for item in items:
        is_pattern = isinstance(item, str) and not os.path.lexists(item) and ("*" in item or "?" in item)
        yield from (sorted(glob.glob(item.replace("[", "[[]"))) if is_pattern else ()) or [item]  # noqa: PTH207


def subfolder_named(folder: Path, names: Sequence[str]) -> Path | None:
    """Return the first subfolder that has one of these lower-case names, in any letter case."""
    return next((sub for sub in children(folder)[0] if sub.name.lower() in names), None)


def starts_with_item(text: str, modality: Modality) -> bool:
    """Tell whether a text begins with the path of an item's file and then more, as a table without a header does."""
    first = re.match(r'\s*"?([^\t,;|"\r\n]+?\.\w{3,4})"?[\t,;| ]', text)
    return first is not None and is_item_file(first[1], modality)
