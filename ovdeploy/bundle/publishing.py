"""Outputs appear whole or not at all, and replace only what ovdeploy wrote."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import glob
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openvino as ov

from ovdeploy.bundle.folder import XML_FILE, Bundle, StrPath, file_hash
from ovdeploy.bundle.manifest import FORMAT, MANIFEST_FILE, Manifest
from ovdeploy.bundle.preprocessing import TOKENIZER_FILE
from ovdeploy.errors import InputError, first_few

_DESKTOP_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini"})


class Staging:
    """A hidden work folder beside the destination, so that publishing is one rename."""

    def __init__(self, destination: Path, root: Path) -> None:
        self.destination, self.root = destination, root
        self._count = 0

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
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists():
            # Another run may publish first; its bundle is then replaced like any other.
            with contextlib.suppress(OSError):
                folder.rename(target)
        if folder.exists():
            check_replaceable(self.destination)
            if not _exchange(folder, target):
                _replace_in_two_steps(folder, target, self.root / "previous")
        return Bundle(self.destination)

    def publish_file(self, file: Path) -> None:
        _flush(file)
        self.destination.parent.mkdir(parents=True, exist_ok=True)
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
    if TOKENIZER_FILE in like.manifest.hashes:
        (folder / TOKENIZER_FILE).write_bytes(like.read_file(TOKENIZER_FILE))
    return seal(folder, dataclasses.replace(like.manifest, **changes))


@contextlib.contextmanager
def staging(destination: StrPath, *, single_file: bool = False) -> Iterator[Staging]:
    """Check the destination before any long work, and remove the work folder afterwards."""
    from filelock import FileLock

    destination = Path(destination)
    target = destination.resolve()
    # Missing parents are made only on success.
    parent = next(folder for folder in (*target.parents, target) if folder.exists())
    prefix = f".{target.name}.ovdeploy-"
    try:
        _clear_abandoned(parent, prefix, target)
        if not single_file:
            check_replaceable(destination)
        elif target.is_dir():
            raise InputError(f"{destination} is a folder; name a file to write.")
        root = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror}. Choose another output.") from error
    try:
        with FileLock(root / "lock"):
            (root / "started").touch()
            yield Staging(destination, root)
    finally:
        _discard(root, target)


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
    present = {path.name for path in destination.iterdir()} - _DESKTOP_LITTER
    foreign = sorted(present - _own_files(destination))
    if foreign:
        raise InputError(
            f"{destination} holds files that ovdeploy did not write ({first_few(foreign)}), so it will "
            "not be replaced. Move them, or choose another output with -o."
        )


def _own_files(folder: Path) -> set[str]:
    try:
        stored = json.loads((folder / MANIFEST_FILE).read_bytes())
        return {MANIFEST_FILE, *stored["hashes"]} if stored["format"] == FORMAT else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _clear_abandoned(parent: Path, prefix: str, target: Path) -> None:
    """Remove the work folders of killed runs. A live run holds its folder's lock."""
    from filelock import FileLock

    for started in parent.glob(glob.escape(prefix) + "*/started"):
        with contextlib.suppress(OSError):
            with FileLock(started.parent / "lock", timeout=0):
                pass
            _discard(started.parent, target)


def _discard(root: Path, target: Path) -> None:
    if (root / "previous").exists() and not target.exists():
        (root / "previous").rename(target)
    shutil.rmtree(root, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _replace_in_two_steps(new: Path, target: Path, previous: Path) -> None:
    # If this stops in between, _discard puts the previous bundle back, in this run or the next.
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
