"""A command's output: results on stdout, messages and progress bars on stderr, and everything else in a log file.

A full disk or a closed pipe behind any of these never stops the work.
"""

from __future__ import annotations

import contextlib
import errno
import io
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

import ovdeploy
from ovdeploy import journal
from ovdeploy.user_cache import cache_folder
from ovdeploy_cli.rendering import plain

# Off a terminal, lines are not wrapped or cut.
_UNLIMITED_WIDTH = 10_000
_BAR_WIDTH = 20
_LOGS_KEPT = 100


@dataclass(frozen=True)
class Terminal:
    """A running command's consoles for stdout and stderr, and its log file."""

    out: _Console
    err: _Console
    # None if no log could be written.
    log: Path | None
    log_file: SafeStream

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Show progress bars within this block, if stderr is a terminal."""
        with contextlib.ExitStack() as scope:
            if self.err.is_interactive:
                scope.enter_context(
                    journal.displaying(scope.enter_context(contextlib.closing(_ProgressBars(self.err))).task)
                )
            yield

    def print_log_path(self) -> None:
        """Print where the log is, or that none could be written."""
        if self.log is None:
            line = "No log could be written. Set OVDEPLOY_CACHE_DIR to a writable folder."
        else:
            failure = self.log_file.failure
            line = f"Log: {self.log}" + (f" (cut short: {failure.strerror})" if failure else "")
        self.err.print(plain(line, "dim"), soft_wrap=True)


@contextlib.contextmanager
def open_terminal(command: str, *, verbose: bool) -> Iterator[Terminal]:
    """Open a command's log and consoles. Within this block, whatever libraries print goes to the log."""
    with contextlib.ExitStack() as scope:
        log_file, path = _open_log(command, f"ovdeploy {ovdeploy.__version__} on Python {sys.version.split()[0]}")
        scope.enter_context(log_file)
        out, err = (_Console(scope.enter_context(_redirected(stream, log_file))) for stream in (1, 2))
        scope.enter_context(contextlib.redirect_stdout(log_file))
        scope.enter_context(contextlib.redirect_stderr(log_file))
        to_file = logging.StreamHandler(log_file)
        to_file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        scope.callback(journal.log.setLevel, journal.log.level)
        journal.log.setLevel(logging.DEBUG)
        for handler in (to_file, _ConsoleHandler(err, logging.DEBUG if verbose else journal.NOTICE)):
            journal.log.addHandler(handler)
            scope.callback(journal.log.removeHandler, handler)
        journal.log.info("Arguments: %s", sys.argv[1:])
        yield Terminal(out, err, path, log_file)


class _Console(Console):
    """A console that prints text as it is, and wraps lines only on a terminal."""

    def __init__(self, stream: SafeStream) -> None:
        width = None if stream.isatty() else _UNLIMITED_WIDTH
        if width is None:
            with contextlib.suppress(OSError):
                width = os.get_terminal_size(stream.fileno()).columns or None
        super().__init__(file=stream, width=width, markup=False, emoji=False, highlight=False)
        self.stream = stream

    def show_cursor(self, show: bool = True) -> bool:
        """Leave the cursor visible, since a process that is killed or suspended could not bring it back."""
        return False


class _ConsoleHandler(logging.Handler):
    """Prints log records on a console, with warnings in yellow."""

    def __init__(self, console: Console, level: int) -> None:
        super().__init__(level)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "log_only", False):
            return
        is_warning = record.levelno >= logging.WARNING
        style = "yellow" if is_warning else "dim" if record.levelno < journal.NOTICE else ""
        self._console.print(plain(("Warning: " if is_warning else "") + self.format(record), style), soft_wrap=True)


class _ProgressBars:
    """Shows a bar for each task that is under way, and leaves nothing behind."""

    def __init__(self, console: Console) -> None:
        # A line that the terminal's echo of ^C pushes over the edge could not be erased.
        room = console.width - len("* ") - len(" 100% 0:00:00") - len("^C ")
        bar = [BarColumn(_BAR_WIDTH)] if room > 2.5 * _BAR_WIDTH else []
        title = Column(no_wrap=True, overflow="ellipsis", max_width=max(room - len(bar) * (_BAR_WIDTH + 1), 1))
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=title),
            *bar,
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
        """Show one progress bar within this block, and yield the function that advances it."""
        progress = self._progress
        task = progress.add_task(title, total=total)
        progress.start()
        try:
            yield lambda steps: progress.advance(task, steps)
        finally:
            progress.remove_task(task)
            if not progress.tasks:
                progress.stop()

    def close(self) -> None:
        """Stop the display, even if an exception has left suspended generators with their tasks open."""
        self._progress.stop()


class SafeStream(io.TextIOWrapper):
    """A text stream that drops what it cannot write, and records the first error."""

    def __init__(self, descriptor: int, encoding: str | None) -> None:
        super().__init__(os.fdopen(descriptor, "wb"), encoding, "backslashreplace", line_buffering=True)
        self.failure: OSError | None = None

    @property
    def has_no_reader(self) -> bool:
        """Whether a write failed because the pipe was closed, as by `| head`. Windows reports that as EINVAL."""
        return self.failure is not None and self.failure.errno in (errno.EPIPE, errno.EINVAL)

    def write(self, text: str) -> int:
        with self._recording_errors():
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with self._recording_errors():
            super().flush()

    def close(self) -> None:
        with self._recording_errors():
            super().close()

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or OSError(*error.args)


def _open_log(command: str, first_line: str) -> tuple[SafeStream, Path | None]:
    """Open a log in the user's cache, or else in the temporary folder, or else discard it."""
    places: list[tuple[Callable[[], Path], str]] = [
        (lambda: cache_folder() / "logs", ""),
        (lambda: Path(tempfile.gettempdir()), "ovdeploy-"),
    ]
    for folder, prefix in places:
        # RuntimeError: the user has no home folder.
        with contextlib.suppress(OSError, RuntimeError):
            path = _new_log(folder(), prefix, command)
            file = SafeStream(os.open(path, os.O_WRONLY | os.O_APPEND), "utf-8")
            file.write(f"{first_line}\n")
            if not file.failure:
                return file, path
            file.close()
            path.unlink()
    return SafeStream(os.open(os.devnull, os.O_WRONLY), "utf-8"), None


def _new_log(folder: Path, prefix: str, command: str) -> Path:
    """Create an empty log file for `command` in `folder`, and return its path. All but the newest logs there are
    removed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob(f"{prefix}{'[0-9]' * 8}-*-*.log"))[:-_LOGS_KEPT]:
        with contextlib.suppress(OSError):
            old.unlink()
    handle, name = tempfile.mkstemp(".log", f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{command}-", folder)
    os.close(handle)
    return Path(name)


@contextlib.contextmanager
def _redirected(descriptor: int, log: SafeStream) -> Iterator[SafeStream]:
    """Send stdout (`descriptor` 1) or stderr (2) to `log` within this block, and yield a stream to where it went
    before.

    The file descriptor itself is redirected, so that what native code prints goes to the log too.
    """
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    with SafeStream(os.dup(descriptor), stream.encoding) as original:
        os.dup2(log.fileno(), descriptor)
        try:
            yield original
        finally:
            with contextlib.suppress(OSError):
                stream.flush()
            os.dup2(original.fileno(), descriptor)
