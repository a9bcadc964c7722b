"""One run's streams: results on stdout, messages and bars on stderr, and everything else in a log file."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

import ovdeploy
from ovdeploy import journal
from ovdeploy_cli.rendering import plain
from ovdeploy_cli.streams import Forgiving, open_log, taken_over

# Off a terminal, lines are not wrapped or cut.
_UNLIMITED_WIDTH = 10_000
_BAR_WIDTH = 20


@dataclass(frozen=True)
class Session:
    out: _Console
    err: _Console
    # None where there is no room for one.
    log: Path | None
    log_file: Forgiving

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        with contextlib.ExitStack() as scope:
            if self.err.is_interactive:
                scope.enter_context(journal.displaying(scope.enter_context(contextlib.closing(_Bars(self.err))).task))
            yield

    def name_the_log(self) -> None:
        if self.log is None:
            line = "No log could be written. Set OVDEPLOY_CACHE_DIR to a folder that you can write."
        else:
            failure = self.log_file.failure
            line = f"Log: {self.log}" + (f" (cut short: {failure.strerror})" if failure else "")
        self.err.print(plain(line, "dim"), soft_wrap=True)


@contextlib.contextmanager
def open_session(command: str, *, verbose: bool) -> Iterator[Session]:
    with contextlib.ExitStack() as scope:
        log_file, path = open_log(command, f"ovdeploy {ovdeploy.__version__} on Python {sys.version.split()[0]}")
        scope.enter_context(log_file)
        out, err = (_Console(scope.enter_context(taken_over(stream, log_file))) for stream in (1, 2))
        scope.enter_context(contextlib.redirect_stdout(log_file))
        scope.enter_context(contextlib.redirect_stderr(log_file))
        to_file = logging.StreamHandler(log_file)
        to_file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        scope.callback(journal.log.setLevel, journal.log.level)
        journal.log.setLevel(logging.DEBUG)
        for handler in (to_file, _ToTerminal(err, logging.DEBUG if verbose else journal.NOTICE)):
            journal.log.addHandler(handler)
            scope.callback(journal.log.removeHandler, handler)
        journal.log.info("Arguments: %s", sys.argv[1:])
        yield Session(out, err, path, log_file)


class _Console(Console):
    def __init__(self, stream: Forgiving) -> None:
        width = None if stream.isatty() else _UNLIMITED_WIDTH
        if width is None:
            with contextlib.suppress(OSError):
                width = os.get_terminal_size(stream.fileno()).columns or None
        super().__init__(file=stream, width=width, markup=False, emoji=False, highlight=False)
        self.stream = stream

    def show_cursor(self, show: bool = True) -> bool:
        """The cursor is never hidden, as a process that is killed or suspended could not bring it back."""
        return False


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
        """An error leaves the generators that it passed suspended, with their tasks open."""
        self._progress.stop()
