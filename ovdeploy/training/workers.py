"""Runs work in other processes: on this machine, or wherever Ray puts them."""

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
    """A set of other processes, each of which is known by the number of its slot."""

    # Whether they all run on this machine.
    are_local: bool

    def submit(self, slot: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Start `function(*args)` in a slot, after that slot's earlier work, and return its future.

        A crash there leaves the other slots alone.
        """

    def stop(self, slot: int) -> None:
        """Kill the work that is running in a slot."""


@contextlib.contextmanager
def open_workers(launcher: str, count: int) -> Iterator[Workers]:
    """Yield `Workers` with room for `count` processes, and kill whatever still runs in them when the block ends.

    `launcher` is "local" for processes on this machine, or "ray".
    """
    with contextlib.ExitStack() as scope:
        yield _Ray(count, scope) if choose("launcher", launcher, LAUNCHERS) == "ray" else _Local(scope)


def packed(job: Any) -> bytes:
    """Return `job` pickled for another process, or refuse one that cannot be pickled."""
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
    """Workers on this machine. They use loky, which unlike multiprocessing does not run the caller's script again."""

    are_local = True

    def __init__(self, scope: contextlib.ExitStack) -> None:
        self._scope = scope
        self._pools = dict[int, Any]()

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
    """Start a thread that ends this process as soon as the process `parent` is gone."""

    def watch(process: psutil.Process) -> None:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=(psutil.Process(parent),), daemon=True).start()


class _Ray:
    """Runs work as Ray tasks.

    It uses the Ray that is already initialised or that RAY_ADDRESS names, or else starts a private one on loopback.
    """

    def __init__(self, count: int, scope: contextlib.ExitStack) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        is_private = "RAY_ADDRESS" not in os.environ
        if is_private and "ray" not in sys.modules:
            # Ray's own switch for staying on this machine; it is read at import.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        self._ray = import_extra("ray", "ray", "The Ray launcher")
        self._scope = scope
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
    """Return `function(*args)`, after changing to `folder` and adding `search_path` to the import path.

    A Ray worker runs this to get the caller's working folder and imports. Jobs name their files by path, so every node
    must see the same file system.
    """
    os.chdir(folder)
    sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
    return function(*args)
