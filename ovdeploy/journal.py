"""Reports the SDK's guesses, warnings and progress without printing.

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
    """The guesses and warnings that a verb reported. Bundles store them, so they must name no absolute path."""

    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


_messages: ContextVar[tuple[Messages, ...]] = ContextVar("messages", default=())
_is_muted = ContextVar("is_muted", default=False)
_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Messages]:
    """Collect the guesses and warnings that are reported inside the block, in the `Messages` that it yields."""
    messages = Messages()
    token = _messages.set((*_messages.get(), messages))
    try:
        yield messages
    finally:
        _messages.reset(token)


@contextlib.contextmanager
def displaying(display: Display) -> Iterator[None]:
    """Show the progress of the work inside the block on `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Keep the messages inside the block from the user and from any recording. They still reach the log.

    Use it around work that would repeat what is said elsewhere.
    """
    messages_token = _messages.set(())
    muted_token = _is_muted.set(True)
    try:
        yield
    finally:
        _messages.reset(messages_token)
        _is_muted.reset(muted_token)


def note(message: str) -> None:
    """Tell the user of a choice or a step, without recording it in the result."""
    log.log(logging.INFO if _is_muted.get() else NOTICE, "%s", message)


def assume(guess: str) -> None:
    """Tell the user of a guess, and record it in the result. The message is "Assuming " followed by `guess`."""
    is_new = not any(guess in messages.assumptions for messages in _messages.get())
    for messages in _messages.get():
        if guess not in messages.assumptions:
            messages.assumptions.append(guess)
    if is_new:
        note(f"Assuming {guess}")


def warn(message: str) -> None:
    """Warn the user, and record the warning in the result. A warning that is already recorded is only logged."""
    is_old = any(message in messages.warnings for messages in _messages.get())
    for messages in _messages.get():
        if message not in messages.warnings:
            messages.warnings.append(message)
    log.log(logging.INFO if is_old or _is_muted.get() else logging.WARNING, "%s", message)


def warn_aloud(message: str) -> None:
    """Warn the user as `warn` does, and also issue a RuntimeWarning if no log handler or result would show it.

    Use it where answers may be wrong, and the caller gets no result that could carry the warning.
    """
    warn(message)
    handlers = [*log.handlers, *(logging.root.handlers if log.propagate else ())]
    is_unseen = not _messages.get() and all(isinstance(handler, logging.NullHandler) for handler in handlers)
    if is_unseen and not _is_muted.get():
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Advance]:
    """Show the block as a progress bar, if a display is installed, and log how long it took.

    It yields a function to call with the number of steps done since the last call.
    """
    display = _display.get()
    started = time.perf_counter()
    with display(title, total) if display else contextlib.nullcontext(lambda *_: None) as advance:
        yield advance
    log.info("%s: %.2f s", title, time.perf_counter() - started)


def track(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and advance a progress bar after each."""
    with progress(title, total or operator.length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(1)


class _Diverted(io.TextIOBase):
    """A stand-in for stdout or stderr that logs what its own thread prints, and lets other threads print."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread = threading.get_ident()
        self._logged = True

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
    """Send what dependencies print, log or warn of inside the block to ovdeploy's log, instead of the terminal."""
    # torch gives many of its inner loggers a handler of their own.
    chatty = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger)
        and (name in _CHATTY_LOGGERS or (logger.handlers and name.partition(".")[0] in _CHATTY_LOGGERS))
    ]
    root_handlers = set(logging.root.handlers)
    root_level = logging.root.level
    root_filters = logging.root.filters[:]
    saved = [(logger, logger.handlers, logger.propagate) for logger in chatty]
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(_Diverted(sys.stdout)),
        contextlib.redirect_stderr(_Diverted(sys.stderr)),
    ):
        warnings.simplefilter("default")
        for logger in chatty:
            logger.handlers = [logging.StreamHandler(sys.stderr)]
            logger.propagate = False
        try:
            yield
        finally:
            for logger, handlers, propagate in saved:
                logger.handlers = handlers
                logger.propagate = propagate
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
    """Send dependencies' output to the log as `quiet` does, including what C++ code writes to stdout and stderr.

    A temporary file in `folder` holds that text until the block ends.
    """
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
    """Inside the block, send what C code writes to `descriptor` (1 for stdout, 2 for stderr) to `file`.

    `stream` is Python's own object for that descriptor. What is written through it still reaches the terminal.
    """
    raw = getattr(stream.buffer, "raw", stream.buffer)
    name = raw.name
    libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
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
