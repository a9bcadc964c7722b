"""How the SDK reports guesses, warnings and progress without printing.

Messages go to the `ovdeploy` logger. Progress goes to the display that the command line installs.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import logging
import operator
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

T = TypeVar("T")

NOTICE = 25
log = logging.getLogger("ovdeploy")
log.addHandler(logging.NullHandler())

# Called with the number of steps done since the last call.
Advance = Callable[[int], None]
Display = Callable[[str, int | None], contextlib.AbstractContextManager[Advance]]


@dataclass
class Messages:
    """What a verb guessed and warned of. These are stored in bundles, so they name no absolute path."""

    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


_messages: ContextVar[tuple[Messages, ...]] = ContextVar("messages", default=())
_is_muted = ContextVar("is_muted", default=False)
_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Messages]:
    messages = Messages()
    token = _messages.set((*_messages.get(), messages))
    try:
        yield messages
    finally:
        _messages.reset(token)


@contextlib.contextmanager
def displaying(display: Display) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work that repeats what has been said, or will be: it reaches only the log."""
    tokens = _messages.set(()), _is_muted.set(True)
    try:
        yield
    finally:
        _messages.reset(tokens[0])
        _is_muted.reset(tokens[1])


def note(message: str) -> None:
    """Tell the user of a choice or a step; not recorded."""
    log.log(logging.INFO if _is_muted.get() else NOTICE, "%s", message)


def assume(guess: str) -> None:
    """Tell the user of a guess, and record it. `guess` continues the word "Assuming"."""
    is_new = not any(guess in messages.assumptions for messages in _messages.get())
    for messages in _messages.get():
        messages.assumptions += [guess] * (guess not in messages.assumptions)
    if is_new:
        note(f"Assuming {guess}")


def warn(message: str) -> None:
    """A verb shows each warning once."""
    is_old = any(message in messages.warnings for messages in _messages.get())
    for messages in _messages.get():
        messages.warnings += [message] * (message not in messages.warnings)
    log.log(logging.INFO if is_old or _is_muted.get() else logging.WARNING, "%s", message)


def warn_aloud(message: str) -> None:
    """For wrong answers with no result to carry the warning: a RuntimeWarning too, if nothing else would show it."""
    warn(message)
    handlers = [*log.handlers, *(logging.root.handlers if log.propagate else ())]
    if not _messages.get() and not _is_muted.get() and all(isinstance(one, logging.NullHandler) for one in handlers):
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Advance]:
    """A stretch of long work, shown as a bar where there is a display."""
    display, started = _display.get(), time.perf_counter()
    with display(title, total) if display else contextlib.nullcontext(lambda *_: None) as advance:
        yield advance
    log.info("%s: %.2f s", title, time.perf_counter() - started)


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    with progress(title, total or operator.length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(1)


class _Diverted(io.TextIOBase):
    """Logs what one thread prints, and lets the application's other threads through."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread, self._logged = stream, threading.get_ident(), True

    def write(self, text: str) -> int:
        if threading.get_ident() != self._thread:
            return self._stream.write(text)
        if self._logged and text.strip():
            # A root handler that was made meanwhile writes here, and would hand the record back for ever.
            self._logged = False
            try:
                log.debug("%s", text.rstrip())
            finally:
                self._logged = True
        return len(text)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Send a dependency's prints, bars, log records and warnings to our log."""
    # torch gives many of its inner loggers a handler of their own.
    chatty = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger)
        and (name in _CHATTY_LOGGERS or (logger.handlers and name.partition(".")[0] in _CHATTY_LOGGERS))
    ]
    root_handlers, root_level, root_filters = set(logging.root.handlers), logging.root.level, logging.root.filters[:]
    saved = [(logger, logger.handlers, logger.propagate) for logger in chatty]
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(_Diverted(sys.stdout)),
        contextlib.redirect_stderr(_Diverted(sys.stderr)),
    ):
        warnings.simplefilter("default")
        for logger in chatty:
            logger.handlers, logger.propagate = [logging.StreamHandler(sys.stderr)], False
        try:
            yield
        finally:
            for logger, handlers, propagate in saved:
                logger.handlers, logger.propagate = handlers, propagate
            # A conversion that fails leaves OpenVINO's level and filter on the application's root logger.
            logging.root.setLevel(root_level)
            logging.root.filters = root_filters
            # logging.info() and its kin make such a handler by themselves.
            for handler in set(logging.root.handlers) - root_handlers:
                if getattr(handler, "stream", None) is sys.stderr:
                    logging.root.removeHandler(handler)
            for warning in caught:
                log.debug("%s: %s", warning.category.__name__, warning.message)


_CHATTY_LOGGERS = ("nncf", "torch", "onnxscript", "onnx_ir", "transformers", "huggingface_hub")
_descriptors = threading.Lock()


@contextlib.contextmanager
def quiet_native(folder: Path) -> Iterator[None]:
    """`quiet`, for C++ too, which writes straight to the standard descriptors. `folder` holds the text meanwhile."""
    with contextlib.ExitStack() as scope:
        # The descriptors belong to the process, so only one thread may move them.
        if sys.__stdout__ and sys.__stderr__ and _descriptors.acquire(blocking=False):
            scope.callback(_descriptors.release)
            file = scope.enter_context(tempfile.TemporaryFile(dir=folder))
            scope.callback(_log_content, file)
            for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
                with contextlib.suppress(OSError, ValueError):
                    scope.enter_context(_captured(descriptor, stream, file))
        with quiet():
            yield


@contextlib.contextmanager
def _captured(descriptor: int, stream: Any, file: IO[bytes]) -> Iterator[None]:
    """Point `descriptor` at `file`. Python's `stream` keeps its destination, so the application is still heard."""
    raw = getattr(stream.buffer, "raw", stream.buffer)
    name, libc = raw.name, ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    libc.fflush(None)
    original = os.dup(descriptor)
    try:
        # Logging handlers hold the stream itself, so replacing sys.stdout would not be enough.
        raw.__init__(original, "w", closefd=False)
        os.dup2(file.fileno(), descriptor)
        yield
    finally:
        libc.fflush(None)
        os.dup2(original, descriptor)
        raw.__init__(descriptor, "w", closefd=False)
        if isinstance(raw, io.FileIO):
            raw.name = name
        os.close(original)


def _log_content(file: IO[bytes]) -> None:
    file.seek(0)
    if text := file.read().decode(errors="replace").strip():
        log.debug("%s", text)
