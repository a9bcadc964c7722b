"""Makes the hidden, locked folders in which a run works.

Each goes when its run ends. After a kill, the next run in that place removes it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

# What is in here is put back in the target's place, if that is empty when the work folder goes.
PREVIOUS = "previous"
# A work folder's name holds that of its target.
_NAME = re.compile(r"\.(.+)\.ovdeploy-[a-z0-9_]{8}", re.DOTALL)
# The file that a live run keeps locked.
_LOCK = "lock"
# The file in which a run notes its machine, once it holds the lock.
_STARTED = "started"
# A folder without that file counts as abandoned after this long.
_SECONDS_TO_START = 60


@contextlib.contextmanager
def work_folder(target: Path, *, private: bool = False) -> Iterator[Path]:
    """Create a hidden, locked folder beside `target`, yield its path, and remove it afterwards.

    Missing parent folders are created, and removed again if they are still empty at the end. With `private`, only the
    owner can read it on Windows too, as is always so elsewhere.
    """
    from filelock import FileLock

    with contextlib.ExitStack() as scope:
        for parent in reversed(list(itertools.takewhile(lambda folder: not folder.exists(), target.parents))):
            scope.callback(_remove_if_empty, parent)
        root = _new_root(target, private=private)
        scope.callback(_discard, root, target)
        with FileLock(root / _LOCK):
            (root / _STARTED).write_bytes(_host())
            yield root


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, *, private: bool = True) -> Iterator[Path]:
    """Open an empty folder for files that are not kept, in `parent` or in the system's temporary folder.

    On Windows, files that are moved out of a `private` one can still be read by their owner only.
    """
    target = Path(parent or tempfile.gettempdir()).absolute() / "scratch"
    clear_abandoned(target.parent)
    with contextlib.ExitStack() as scope:
        try:
            root = scope.enter_context(work_folder(target, private=private))
            (root / "files").mkdir()
        except OSError as error:
            error.filename = str(target.parent)
            raise
        yield root / "files"


def is_work_folder(path: Path) -> bool:
    """Return whether `path` has the name of one of ovdeploy's hidden work folders."""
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
    """Return whether this process may remove the work folder `root`, provided that no run holds its lock.

    It must belong to this user, and come from this machine unless `from_any_host` is set. A folder in which no run has
    noted its machine qualifies once it is a minute old.
    """
    facts = root.lstat()
    if not stat.S_ISDIR(facts.st_mode) or (hasattr(os, "geteuid") and facts.st_uid != os.geteuid()):
        return False
    host = (root / _STARTED).read_bytes() if (root / _STARTED).exists() else b""
    if host:
        return from_any_host or host == _host()
    # Its run is about to take the lock, or was killed while making or removing it.
    return time.time() - facts.st_mtime > _SECONDS_TO_START


def _host() -> bytes:
    return os.fsencode(platform.node()) + b"\n"


def _new_root(target: Path, *, private: bool) -> Path:
    def make() -> Path:
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        root = target.with_name(f".{target.name}.ovdeploy-{os.urandom(4).hex()}")
        # On Windows, 0o700 sets an owner-only ACL. What is made inside inherits it, and keeps it when published.
        root.mkdir(0o777 if sys.platform == "win32" and not private else 0o700)
        return root

    try:
        return make()
    except (FileNotFoundError, FileExistsError):
        # Another run has just removed the empty parent that it had made, or has drawn the same name.
        return make()


def _discard(root: Path, target: Path) -> None:
    """Remove a work folder, first putting the previous output back if publishing stopped halfway."""
    if (root / PREVIOUS).exists() and not target.exists():
        (root / PREVIOUS).rename(target)
    shutil.rmtree(root, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
