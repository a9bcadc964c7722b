"""Writes the files that a user names, and never replaces one that is the user's own.

A CSV or NumPy file has no place for a mark, and a mark would outlast an edit. So each file gets a receipt, the digest
of its name and content, and is ours only while it matches that receipt.
"""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.publishing import write_file
from ovdeploy.errors import InputError
from ovdeploy.user_cache import cache_folder, entry_name

_ATTRIBUTE = "user.ovdeploy.receipt"


def write_output(destination: StrPath, content: bytes) -> None:
    """Write `content` to a file atomically, and mark the file as ovdeploy's, so that a later run may replace it.

    Raise InputError if a folder is there, or a file that ovdeploy did not write or that has been edited since.
    """
    require_replaceable(destination)
    write_file(destination, content)
    mark_as_ours(destination)


def require_replaceable(destination: StrPath) -> None:
    """Raise an InputError if writing to `destination` would lose something that ovdeploy did not write."""
    path = Path(destination)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write.")
    if path.exists() and not is_ours(path):
        raise InputError(
            f"{path} exists, and ovdeploy did not write it, or it has changed since. Move or delete it, or choose "
            "another name."
        )


def is_ours(file: Path) -> bool:
    """Return whether `file` is exactly as ovdeploy wrote it under that name."""
    file = file.resolve()
    if not file.is_file():
        return False
    try:
        return _stored_receipt(file) == _receipt(file)
    except OSError:
        return False


def mark_as_ours(destination: StrPath) -> None:
    """Store a receipt for a file that ovdeploy has just written, so that a later run may replace it.

    The receipt is an extended attribute, which stays with the file when its folder moves or the next run is in another
    container. Where there are none, it goes to the user's cache.
    """
    file = Path(destination).resolve()
    receipt = _receipt(file)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(file, _ATTRIBUTE, receipt)
            return
    try:
        entry = _cache_entry(file)
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.write_bytes(receipt)
    # RuntimeError: the user has no home folder.
    except (OSError, RuntimeError) as error:
        journal.log.info("%s has no receipt, so a later run will not replace it: %s", file, error)


def _stored_receipt(file: Path) -> bytes | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(file, _ATTRIBUTE)
    with contextlib.suppress(OSError, RuntimeError):
        return _cache_entry(file).read_bytes()
    return None


def _receipt(file: Path) -> bytes:
    # With the name in it, a copy that the user keeps under another name is the user's.
    return entry_name(file.name, file_hash(file)).encode()


def _cache_entry(file: Path) -> Path:
    return cache_folder() / "receipts" / entry_name(file)
