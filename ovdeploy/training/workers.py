"""Other processes to run work in: on this machine, or wherever Ray puts them."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from typing import Any, Protocol

import psutil

from ovdeploy import journal
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.imports import import_extra
from ovdeploy.settings.training import LAUNCHERS


class Workers(Protocol):
    # Whether they all run on this machine.
    are_local: bool

    def submit(self, slot: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Work in one slot runs after the work before it, and a crash there leaves the other slots alone."""

    def stop(self, slot: int) -> None:
        """Kill what runs there."""


@contextlib.contextmanager
def open_workers(launcher: str, count: int) -> Iterator[Workers]:
    """Whatever still runs at the end is killed."""
    with contextlib.ExitStack() as scope:
        yield _Ray(count, scope) if choose("launcher", launcher, LAUNCHERS) == "ray" else _Local(scope)


def packed(job: Any) -> bytes:
    """The pickled job. One that cannot be pickled is refused before any work."""
    import cloudpickle

    try:
        content: bytes = cloudpickle.dumps(job)
    except Exception as error:
        raise InputError(
            f"Other processes need a copy of the model and the data, which cannot be made: {gist(error)}. "
            "Pass them as paths."
        ) from error
    return content


class _Local:
    """loky, unlike multiprocessing, does not run the caller's script again in each process."""

    are_local = True

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope, self._pools = scope, dict[int, Any]()

    def submit(self, slot: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        from loky import ProcessPoolExecutor

        with contextlib.suppress(KeyError, BrokenExecutor):
            return self._pools[slot].submit(function, *args)  # type: ignore[no-any-return]
        pool = self._pools[slot] = ProcessPoolExecutor(1, initializer=_die_with, initargs=(os.getpid(),))
        self._scope.callback(pool.shutdown, kill_workers=True)
        return pool.submit(function, *args)  # type: ignore[no-any-return]

    def stop(self, slot: int) -> None:
        self._pools.pop(slot).shutdown(kill_workers=True)


def _die_with(parent: int) -> None:
    def watch(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=(psutil.Process(parent),), daemon=True).start()


class _Ray:
    """Uses the Ray that is initialised or that RAY_ADDRESS names, else starts a private one on loopback."""

    def __init__(self, count: int, scope: contextlib.ExitStack) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        is_private = "RAY_ADDRESS" not in os.environ
        if is_private and "ray" not in sys.modules:
            # Ray's own switch for staying on this machine; it is read at import.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._ray, self._scope = import_extra("ray", "ray", "The Ray launcher"), scope
        if not self._ray.is_initialized():
            private = {"address": "local", "num_cpus": max(count, 1), "include_dashboard": False}
            with journal.progress("Starting Ray"), journal.quiet():
                self._ray.init(log_to_driver=False, **private if is_private else {})
            scope.callback(self._ray.shutdown)
        self._tasks: dict[int, Any] = {}
        self.are_local = len(self._ray.nodes()) == 1

    def submit(self, slot: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        task = self._ray.remote(max_retries=0)(_as_here).remote(str(Path.cwd()), sys.path, function, *args)
        self._tasks[slot] = task
        self._scope.callback(self._ray.cancel, task, force=True)
        return task.future()  # type: ignore[no-any-return]

    def stop(self, slot: int) -> None:
        self._ray.cancel(self._tasks[slot], force=True)


def _as_here(folder: str, search_path: list[str], function: Callable[..., Any], *args: Any) -> Any:
    """Jobs name their files by path, so every node must see the same file system."""
    os.chdir(folder)
    sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
    return function(*args)
