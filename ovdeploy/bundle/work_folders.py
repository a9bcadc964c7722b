"""Hidden folders to work in. Each goes when its run ends; after a kill, the next run in that place removes it."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# What is in here is put back in the target's place, if that is empty when the work folder goes.
PREVIOUS = "previous"
_NAME = re.compile(r"\.(.+)\.ovdeploy-[a-z0-9_]{8}", re.DOTALL)
_LOCK, _STARTED = "lock", "started"
_SECONDS_TO_START = 60


@contextlib.contextmanager
def work_folder(target: Path) -> Iterator[Path]:
    """A folder beside `target`, and so on its file system. Parents made for it stay only if they come to be used."""
    from filelock import FileLock

    with contextlib.ExitStack() as scope:
        for parent in reversed(list(itertools.takewhile(lambda folder: not folder.exists(), target.parents))):
            scope.callback(_remove_if_empty, parent)
        root = _new_root(target)
        scope.callback(_discard, root, target)
        with FileLock(root / _LOCK):
            (root / _STARTED).write_bytes(_host())
            yield root


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder for what is not kept: in `parent`, or in the system's temporary folder."""
    target = Path(parent or tempfile.gettempdir()).absolute() / "scratch"
    clear_abandoned(target.parent)
    with contextlib.ExitStack() as scope:
        try:
            root = scope.enter_context(work_folder(target))
            (root / "files").mkdir()
        except OSError as error:
            error.filename = str(target.parent)
            raise
        yield root / "files"


def is_work_folder(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def clear_abandoned(parent: Path, name: str | None = None) -> None:
    """Remove the work folders that killed runs left in `parent`. A live run holds its folder's lock.

    Not every shared file system shows one machine's locks to another, so other machines' folders are removed only
    where they are for the output called `name`.
    """
    from filelock import FileLock

    try:
        found = [match for entry in os.listdir(parent) if (match := _NAME.fullmatch(entry))]  # noqa: PTH208
    except OSError:
        return
    for match in found:
        root = parent / match[0]
        with contextlib.suppress(OSError):
            if _is_ours_to_clear(root, from_any_host=match[1] == name):
                with FileLock(root / _LOCK, timeout=0):
                    pass
                _discard(root, parent / match[1])


def _is_ours_to_clear(root: Path, *, from_any_host: bool) -> bool:
    facts = root.lstat()
    if not stat.S_ISDIR(facts.st_mode) or (hasattr(os, "geteuid") and facts.st_uid != os.geteuid()):
        return False
    if (root / _STARTED).exists() and (host := (root / _STARTED).read_bytes()):
        return from_any_host or host == _host()
    # Its run is about to take the lock, or was killed while making or removing it.
    return time.time() - facts.st_mtime > _SECONDS_TO_START


def _host() -> bytes:
    return os.fsencode(platform.node()) + b"\n"


def _new_root(target: Path) -> Path:
    def make() -> Path:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f".{target.name}.ovdeploy-", dir=target.parent))

    try:
        return make()
    except FileNotFoundError:
        # Another run has just removed the empty parent that it had made.
        return make()


def _discard(root: Path, target: Path) -> None:
    if (root / PREVIOUS).exists() and not target.exists():
        (root / PREVIOUS).rename(target)
    shutil.rmtree(root, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
