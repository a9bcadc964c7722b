"""Outputs appear whole or not at all, and replace only what ovdeploy wrote."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import XML_FILE, Bundle, StrPath, file_hash
from ovdeploy.bundle.manifest import FORMAT, MANIFEST_FILE, Manifest
from ovdeploy.bundle.work_folders import PREVIOUS, clear_abandoned, work_folder
from ovdeploy.errors import InputError, first_few

_DESKTOP_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini"})
_FAILED_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class Staging:
    """A hidden work folder beside the destination, so that publishing is one rename."""

    def __init__(self, destination: Path, root: Path) -> None:
        self.destination, self.root = destination, root
        self._count = 0
        self._found = _manifest_in(destination)

    def new_folder(self) -> Path:
        self._count += 1
        folder = self.root / str(self._count)
        folder.mkdir()
        return folder

    def relative(self, path: StrPath) -> str | None:
        """`path` as the published bundle will see it; None on another drive."""
        try:
            return Path(os.path.relpath(Path(path).resolve(), self.destination.resolve())).as_posix()
        except ValueError:
            return None

    def publish(self, folder: Path) -> Bundle:
        for path in folder.iterdir():
            _flush(path)
        target = self.destination.resolve()
        if not target.exists():
            # Another run may publish first; its bundle is then replaced like any other.
            with contextlib.suppress(OSError):
                folder.rename(target)
        if folder.exists():
            check_replaceable(self.destination)
            if _manifest_in(target) not in (None, self._found):
                journal.warn(f"Another command wrote {self.destination} while this one ran. This result replaces it.")
            if not _exchange(folder, target):
                _replace_in_two_steps(folder, target, self.root / PREVIOUS)
        return Bundle(self.destination)

    def publish_file(self, file: Path) -> None:
        _flush(file)
        file.replace(self.destination.resolve())


def save_ir(model: ov.Model, folder: Path, *, fp16: bool = False) -> Path:
    try:
        ov.save_model(model, folder / XML_FILE, compress_to_fp16=fp16)
    except RuntimeError as error:
        # OpenVINO does not say why a write failed, and callers must not take it for a fault of the model.
        if not re.search("iostream|basic_ios|ios_base|Can't open", str(error)):
            raise
        raise OSError(errno.EIO, "The model could not be written; the disk may be full") from error
    return folder / XML_FILE


def seal(folder: Path, manifest: Manifest) -> Bundle:
    """Write the manifest, with the hash of every other file in the folder."""
    hashes = {path.name: file_hash(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST_FILE}
    text = dataclasses.replace(manifest, hashes=hashes).to_text()
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
    return Bundle(folder)


def seal_like(folder: Path, like: Bundle, **changes: Any) -> Bundle:
    """The graph in `folder` as a bundle, with the tokenizer of `like` and these changes to its manifest."""
    for name, content in like.modality_files().items():
        (folder / name).write_bytes(content)
    return seal(folder, dataclasses.replace(like.manifest, **changes))


@contextlib.contextmanager
def staging(destination: StrPath, *, single_file: bool = False) -> Iterator[Staging]:
    """Check the destination before any long work, and remove the work folder afterwards."""
    destination = Path(destination)
    target = destination.resolve()
    with contextlib.ExitStack() as scope:
        try:
            clear_abandoned(target.parent, target.name)
            if not single_file:
                check_replaceable(destination)
            elif target.is_dir():
                raise InputError(f"{destination} is a folder; name a file to write.")
            root = scope.enter_context(work_folder(target))
        except OSError as error:
            advice = "Free some space, or choose" if error.errno in _FAILED_WRITES else "Choose"
            raise InputError(f"Cannot write {destination}: {error.strerror}. {advice} another output.") from error
        try:
            yield Staging(destination, root)
        except OSError as error:
            # A failed write names no file, or one in a folder that the user never sees.
            named = str(error.filename2 or error.filename or root)
            if error.errno in _FAILED_WRITES and Path(named).is_relative_to(root):
                error.filename = str(destination)
                del error.filename2
            raise


def write_file(destination: StrPath, content: bytes) -> None:
    with staging(destination, single_file=True) as stage:
        draft = stage.root / "draft"
        draft.write_bytes(content)
        stage.publish_file(draft)


def check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file, and the output is a folder. Choose another with -o.")
    if not os.access(destination, os.W_OK):
        raise InputError(f"{destination} is read-only, so it will not be replaced. Choose another output with -o.")
    foreign = _foreign_files(destination)
    # Another run may have published between the listing and the reading of the manifest.
    foreign = foreign and _foreign_files(destination)
    if foreign:
        raise InputError(
            f"{destination} holds files that ovdeploy did not write ({first_few(foreign)}), so it will "
            "not be replaced. Move them, or choose another output with -o."
        )


def _foreign_files(folder: Path) -> list[str]:
    present = {path.name for path in folder.iterdir()} - _DESKTOP_LITTER
    with contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(_manifest_in(folder) or b"")
        if stored["format"] == FORMAT:
            present -= {MANIFEST_FILE, *stored["hashes"]}
    return sorted(present)


def _manifest_in(folder: Path) -> bytes | None:
    try:
        return (folder / MANIFEST_FILE).read_bytes()
    except OSError:
        return None


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _replace_in_two_steps(new: Path, target: Path, previous: Path) -> None:
    # If this stops in between, the previous bundle is put back when the work folder goes, in this run or the next.
    target.rename(previous)
    new.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc, swap, current_folder = ctypes.CDLL(None), 2, -100
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(current_folder, bytes(first), current_folder, bytes(second), swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(first), bytes(second), swap) == 0
