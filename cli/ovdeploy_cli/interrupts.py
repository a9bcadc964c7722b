"""Makes Ctrl-C, and the system's requests to stop, end a command soon and in good order.

Python's own KeyboardInterrupt is not enough. Libraries swallow it or raise something else in its place, a second one
cuts the clearing up short, and none comes while native code runs.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

INTERRUPTED = 130
MESSAGE = "Interrupted; nothing is left half-written."
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE_SECONDS = 8.0

_received: int | None = None
_is_allowed = _was_raised = False


def watch() -> None:
    """From now on a signal stops the process only inside `allowed`. One that is ignored, as by nohup, stays so."""
    numbers = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _on_signal) for number in numbers}
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_insist, args=(reader, numbers, os.dup(2)), daemon=True).start()

    def forget() -> None:
        # A forked worker of the user's loader is ended with SIGTERM, which is no concern of this command.
        signal.set_wakeup_fd(-1)
        for number, handler in before.items():
            signal.signal(number, handler)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forget)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Work that a signal ends with KeyboardInterrupt, whatever error a library makes of it on the way."""
    global _is_allowed
    try:
        _is_allowed = True
        if _received:
            raise KeyboardInterrupt
        yield
    except (Exception, SystemExit) as error:
        if _received:
            raise KeyboardInterrupt from error
        raise
    finally:
        _is_allowed = False


def leave(status: int) -> NoReturn:
    if status == INTERRUPTED and _received == signal.SIGINT:
        # Otherwise a second Ctrl-C changes the status.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    elif status == INTERRUPTED and _received:
        # Service managers and schedulers expect a process to die of the signal that they sent.
        signal.signal(_received, signal.SIG_DFL)
        signal.raise_signal(_received)
    sys.exit(status)


def _on_signal(number: int, frame: FrameType | None) -> None:
    global _received, _was_raised
    _received = _received or number
    is_clearing_up = _was_raised and sys.exception() is not None
    if _is_allowed and not is_clearing_up and not _is_starting_a_package(frame):
        _was_raised = True
        raise KeyboardInterrupt


def _is_starting_a_package(frame: FrameType | None) -> bool:
    """That is where native parts are set up, and torch's abort the process if an exception passes through them."""
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.endswith("__init__.py")


def _signal_main_thread(number: int) -> None:
    """A real signal, since only that wakes a thread that sleeps or waits."""
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _insist(reader: socket.socket, numbers: list[int], stderr: int) -> None:
    """Repeat the interrupt until the process ends. Leaving by force is safe, as outputs survive any kill."""
    while (number := reader.recv(1)[0]) not in numbers:
        pass
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        _signal_main_thread(number)
    with contextlib.suppress(OSError):
        os.write(stderr, f"\n{MESSAGE} The next run removes this one's work folder.\n".encode())
    os._exit(128 + number)
