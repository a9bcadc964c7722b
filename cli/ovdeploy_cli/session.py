"""One run's streams: results on stdout, messages and bars on stderr, and everything else in a log file."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

import ovdeploy
from ovdeploy import journal
from ovdeploy.user_cache import cache_folder
from ovdeploy_cli.rendering import plain

_LOGS_KEPT = 100
# Off a terminal, lines are not wrapped or cut.
_UNLIMITED_WIDTH = 10_000


@dataclass(frozen=True)
class Session:
    out: Console
    err: Console
    log: Path


@contextlib.contextmanager
def open_session(command: str, *, verbose: bool) -> Iterator[Session]:
    with contextlib.ExitStack() as scope:
        path = _new_log(command)
        log_file = scope.enter_context(path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
        out, err = (_console(scope.enter_context(_taken_over(stream, log_file))) for stream in (1, 2))
        scope.enter_context(contextlib.redirect_stdout(log_file))
        scope.enter_context(contextlib.redirect_stderr(log_file))
        to_file = logging.StreamHandler(log_file)
        to_file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        scope.callback(journal.log.setLevel, journal.log.level)
        journal.log.setLevel(logging.DEBUG)
        for handler in (to_file, _ToTerminal(err, logging.DEBUG if verbose else journal.NOTICE)):
            journal.log.addHandler(handler)
            scope.callback(journal.log.removeHandler, handler)
        if err.is_terminal:
            scope.enter_context(journal.displaying(_Bars(err).task))
        journal.log.info("ovdeploy %s on Python %s: %s", ovdeploy.__version__, sys.version.split()[0], sys.argv[1:])
        yield Session(out, err, path)


def _new_log(command: str) -> Path:
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-"
    try:
        folder = cache_folder() / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("[0-9]*-*-*.log"))[:-_LOGS_KEPT]:
            old.unlink(missing_ok=True)
        handle, name = tempfile.mkstemp(".log", prefix, folder)
    except (OSError, RuntimeError):
        handle, name = tempfile.mkstemp(".log", f"ovdeploy-{prefix}")
    os.close(handle)
    return Path(name)


@contextlib.contextmanager
def _taken_over(descriptor: int, log_file: TextIO) -> Iterator[TextIO]:
    """Point a standard stream at the log, because native code writes to it too, and yield the original."""
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    original = open(os.dup(descriptor), "w", encoding=stream.encoding, errors="backslashreplace")  # noqa: PTH123, SIM115
    os.dup2(log_file.fileno(), descriptor)
    try:
        yield original
    finally:
        stream.flush()
        os.dup2(original.fileno(), descriptor)
        with contextlib.suppress(BrokenPipeError):
            original.close()


def _console(file: TextIO) -> Console:
    width = None if file.isatty() else _UNLIMITED_WIDTH
    if width is None:
        with contextlib.suppress(OSError):
            width = os.get_terminal_size(file.fileno()).columns or None
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


class _ToTerminal(logging.Handler):
    def __init__(self, console: Console, level: int) -> None:
        super().__init__(level)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "log_only", False):
            return
        is_warning = record.levelno >= logging.WARNING
        style = "yellow" if is_warning else "dim" if record.levelno < journal.NOTICE else ""
        self._console.print(plain(("Warning: " if is_warning else "") + self.format(record), style), soft_wrap=True)


class _Bars:
    """Shows a bar for each task that is under way, and leaves nothing behind."""

    def __init__(self, console: Console) -> None:
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextlib.contextmanager
    def task(self, title: str, total: int | None) -> Iterator[journal.Advance]:
        progress = self._progress
        task = progress.add_task(title, total=total)
        progress.start()
        try:
            yield lambda steps: progress.advance(task, steps)
        finally:
            progress.remove_task(task)
            if not progress.tasks:
                progress.stop()
