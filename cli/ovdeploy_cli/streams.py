"""The log and the standard streams. A full disk or a closed pipe behind one of them never stops the work."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ovdeploy.user_cache import cache_folder
from ovdeploy_cli.spelling import SPELL_OUT

_LOGS_KEPT = 100


class Forgiving(io.TextIOWrapper):
    """Drops what cannot be written, and remembers why."""

    def __init__(self, descriptor: int, encoding: str | None) -> None:
        super().__init__(os.fdopen(descriptor, "wb"), encoding, SPELL_OUT, line_buffering=True)
        self.failure: OSError | None = None

    @property
    def has_no_reader(self) -> bool:
        """As after `| head`. Windows says EINVAL."""
        return self.failure is not None and self.failure.errno in (errno.EPIPE, errno.EINVAL)

    def write(self, text: str) -> int:
        with self._forgiving():
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            super().flush()

    def close(self) -> None:
        with self._forgiving():
            super().close()

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or OSError(*error.args)


def open_log(command: str, first_line: str) -> tuple[Forgiving, Path | None]:
    """In the user's cache, else in the temporary folder, else nowhere."""
    places: list[tuple[Callable[[], Path], str]] = [
        (lambda: cache_folder() / "logs", ""),
        (lambda: Path(tempfile.gettempdir()), "ovdeploy-"),
    ]
    for folder, prefix in places:
        # RuntimeError: the user has no home folder.
        with contextlib.suppress(OSError, RuntimeError):
            path = _new_log(folder(), prefix, command)
            file = Forgiving(os.open(path, os.O_WRONLY | os.O_APPEND), "utf-8")
            file.write(f"{first_line}\n")
            if not file.failure:
                return file, path
            file.close()
            path.unlink()
    return Forgiving(os.open(os.devnull, os.O_WRONLY), "utf-8"), None


def _new_log(folder: Path, prefix: str, command: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob(f"{prefix}{'[0-9]' * 8}-*-*.log"))[:-_LOGS_KEPT]:
        with contextlib.suppress(OSError):
            old.unlink()
    handle, name = tempfile.mkstemp(".log", f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{command}-", folder)
    os.close(handle)
    return Path(name)


@contextlib.contextmanager
def taken_over(descriptor: int, log: Forgiving) -> Iterator[Forgiving]:
    """Point a standard stream at the log, because native code writes to it too, and yield the original."""
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    with Forgiving(os.dup(descriptor), stream.encoding) as original:
        os.dup2(log.fileno(), descriptor)
        try:
            yield original
        finally:
            with contextlib.suppress(OSError):
                stream.flush()
            os.dup2(original.fileno(), descriptor)
