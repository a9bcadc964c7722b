"""Finding image files among the other things that folders collect."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovdeploy import journal
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import MODALITIES, Modality

_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"})


def is_item_file(name: str, modality: Modality | None = None) -> bool:
    """Whether a file's ending is one that `modality` reads; any modality's, for a model that reads no files."""
    readers = [modality] if modality and modality.suffixes else MODALITIES.values()
    return any(name[name.rfind(".") :].lower() in reader.suffixes for reader in readers)


def children(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's subfolders and files, sorted by name, without hidden files and desktop litter."""
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from error
    entries.sort(key=lambda entry: entry.name)
    return [folder / e.name for e in entries if e.is_dir()], [folder / e.name for e in entries if not e.is_dir()]


def files_below(folder: Path, _ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in _ancestors:
        return
    folders, files = children(folder)
    yield from files
    for subfolder in folders:
        yield from files_below(subfolder, (*_ancestors, real))


def images_below(folder: Path) -> list[Path]:
    return [path for path in files_below(folder) if is_item_file(path.name)]


def note_ignored(files: Iterable[Path], modality: Modality) -> None:
    """Tell of those that are not read; some may be meant to be, as .heic files are."""
    if others := [short_name(path) for path in files if not is_item_file(path.name, modality)]:
        journal.note(
            f"Ignoring {len(others)} file(s) without a known {modality.kind} extension: {first_few(others, 3)}"
        )


def short_name(path: Path) -> str:
    """Enough to find a file by, since names recur in class folders, yet no absolute path."""
    return Path(path.parent.name, path.name).as_posix()


def locate(written: str, folder: Path) -> Path:
    """The file that a table or an annotation in `folder` names, with Windows separators too."""
    name = written.replace("\\", "/")
    places = [folder / written, folder / name, folder / "images" / name, Path(name)]
    if not is_item_file(name):
        places += [Path(f"{place}{suffix}") for place in places[1:3] for suffix in (".jpg", ".png", ".jpeg")]
    return next((path for path in places if os.path.isfile(path)), folder / name)  # noqa: PTH113
