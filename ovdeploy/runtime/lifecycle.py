"""Prevents calls into OpenVINO in a forked child process and while Python exits, where they would hang or abort."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from ovdeploy.errors import OvdeployError

T = TypeVar("T")
_EXIT_WAIT_SECONDS = 30

# One entry for each thread that is inside OpenVINO. A list's append and pop are atomic.
inside: list[None] = []
# Read on every call, so that the usual case costs one look-up.
is_unsafe = False
# Whether OpenVINO has been used, and so has started threads of its own.
_has_threads = False
_is_forked = False
_native: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def require_safe() -> None:
    """Check that OpenVINO may be called now. Raise OvdeployError in a fork of a process that had already used it.

    In a daemon thread while Python is exiting, raise SystemExit, which ends that thread quietly.
    """
    if _is_forked:
        raise OvdeployError(
            "This process is a fork of one that had loaded a model, and OpenVINO's threads do not survive a fork. "
            "Use the 'spawn' start method (a Predictor can be pickled), or load models only after the fork."
        )
    if is_unsafe and threading.current_thread().daemon:
        # Python is about to stop this thread. Stopping it inside OpenVINO would abort the process.
        raise SystemExit


@contextlib.contextmanager
def in_openvino() -> Iterator[None]:
    """Wrap a block that calls OpenVINO, so that an exiting process waits up to 30 seconds for the block to end.

    Raise OvdeployError on entry if this process is a fork of one that had already used OpenVINO.
    """
    global _has_threads
    inside.append(None)
    try:
        require_safe()
        _has_threads = True
        yield
    finally:
        inside.pop()


def kept_after_fork(native: T) -> T:
    """Register an OpenVINO object so that a forked child process never frees it, and return the same object.

    Freeing it there would hang, since its destructor waits for threads that did not survive the fork.
    """
    _native[id(native)] = native
    return native


def _after_fork() -> None:
    """Bar OpenVINO in a forked child whose parent had used it, and keep its objects from being freed."""
    global is_unsafe, _is_forked
    if _has_threads:
        import ctypes

        is_unsafe = _is_forked = True
        for native in list(_native.values()):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))


@atexit.register
def _let_calls_finish() -> None:
    global is_unsafe
    is_unsafe = True
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while inside and not _is_forked and time.monotonic() < deadline:
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
