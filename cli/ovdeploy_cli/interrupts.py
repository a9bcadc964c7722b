"""Makes Ctrl-C, SIGTERM and SIGHUP stop a command promptly and cleanly.

Python's own KeyboardInterrupt is not enough. Libraries swallow it or raise something else in its place, a second one
cuts the cleanup short, and none comes while native code runs.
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
from typing import Any, NoReturn

INTERRUPTED = 130
MESSAGE = "Interrupted; nothing is left half-written."
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_GRACE_SECONDS = 8.0

# The first signal that came, if one has.
_received: int | None = None
# Whether the main thread is inside `allowed`.
_is_allowed = False
_was_raised = False
_earlier_handlers: dict[int, Any] = {}


def watch() -> None:
    """Take over the stopping signals, so that they interrupt the process only inside `allowed`.

    A signal that is being ignored, as under nohup, stays ignored.
    """
    numbers = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    _earlier_handlers.update({number: signal.signal(number, _on_signal) for number in numbers})
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_repeat_signal, args=(reader, numbers, os.dup(2)), daemon=True).start()
    if hasattr(os, "register_at_fork"):
        # A forked worker of the user's loader is ended with SIGTERM, which must not stop this command.
        os.register_at_fork(after_in_child=_restore_handlers)


def release() -> None:
    """Undo `watch`, for a command that takes signals itself and may need longer to stop."""
    if _earlier_handlers:
        _restore_handlers()
    if _received:
        raise KeyboardInterrupt


def _restore_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number, handler in _earlier_handlers.items():
        signal.signal(number, handler)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let a signal raise KeyboardInterrupt in this block, even if a library turns it into another error."""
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


def exit_with(status: int) -> NoReturn:
    """End the process with `status`, or by the SIGTERM or SIGHUP that interrupted it."""
    if status == INTERRUPTED and _received == signal.SIGINT:
        # Otherwise a second Ctrl-C changes the status.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    elif status == INTERRUPTED and _received:
        # Service managers and schedulers expect a process to die of the signal that they sent.
        signal.signal(_received, signal.SIG_DFL)
        signal.raise_signal(_received)
    sys.exit(status)


def _on_signal(number: int, frame: FrameType | None) -> None:
    """Record a signal, and raise KeyboardInterrupt if this is a safe moment for it."""
    global _received, _was_raised
    _received = _received or number
    is_cleaning_up = _was_raised and sys.exception() is not None
    if _is_allowed and not is_cleaning_up and not _is_importing_package(frame):
        _was_raised = True
        raise KeyboardInterrupt


def _is_importing_package(frame: FrameType | None) -> bool:
    """Return whether the code at `frame` runs as part of importing a package.

    Packages load native code then, and torch's aborts the process if an exception passes through it.
    """
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.endswith("__init__.py")


def _signal_main_thread(number: int) -> None:
    """Send a real signal to the main thread, since only that wakes it from a sleep or a wait."""
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _repeat_signal(reader: socket.socket, numbers: list[int], stderr: int) -> None:
    """Wait until `reader` reports one of the signals in `numbers`, and then keep sending it to the main thread.

    If the process is still alive after a few seconds, write a message to the descriptor `stderr` and force an exit.
    That is safe, as outputs survive any kill.
    """
    while (number := reader.recv(1)[0]) not in numbers:
        pass
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.05)
        _signal_main_thread(number)
    with contextlib.suppress(OSError):
        os.write(stderr, f"\n{MESSAGE} The next run removes this one's work folder.\n".encode())
    os._exit(128 + number)
