"""Starts the processes that train one model together. The calling process is the first of them."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ovdeploy import journal
from ovdeploy.bundle.work_folders import clear_abandoned, scratch_folder
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.runtime.cpus import allowed_cpus, cpu_quota
from ovdeploy.settings.training import LAUNCHERS, FinetuneSettings
from ovdeploy.training.process_group import ProcessGroup
from ovdeploy.training.workers import open_workers, packed

# Within this context the group's processes are connected.
Join = Callable[[], contextlib.AbstractContextManager[object]]
Work = Callable[[Any, ProcessGroup, Join], Any]


@dataclass(frozen=True)
class Launcher:
    """Runs one piece of training work in one or several processes, each on its own cores.

    Attributes:
        processes: How many processes train together.
        cores: For each process, its cores: "0-3", "0-3+8-11", or their numbers. By default they are shared evenly.
        launcher: What starts the other processes: "local" or "ray".
    """

    processes: int = FinetuneSettings.processes
    cores: Sequence[str | Sequence[int]] | str | None = None
    launcher: str = FinetuneSettings.launcher

    def run(self, work: Work, job: Any, near: Path) -> Any:
        """Call `work(job, group, join)` in every process, and return the main process's result.

        `group` is that process's `ProcessGroup`, and the processes are connected inside `with join():`. They find each
        other through a temporary folder that is made in `near`, which all of them must be able to reach.
        """
        shares = self._shares()
        launcher = choose("launcher", self.launcher, LAUNCHERS)
        if group := ProcessGroup.from_torchrun():
            if len(shares) > 1:
                raise InputError("torchrun has started the processes already; leave out --processes and --cores.")
            with group.joined(None):
                return group.broadcast(work(job, group, contextlib.nullcontext))
        if len(shares) == 1:
            with _on_cores(shares[0] if self.cores else None):
                return work(job, ProcessGroup(), contextlib.nullcontext)
        content = packed((work, job))
        with scratch_folder(near) as folder, contextlib.ExitStack() as scope:
            # The other processes end by being killed, which may leave their work folders.
            scope.callback(clear_abandoned, near)
            pool = scope.enter_context(open_workers(launcher, len(shares) - 1))
            workers = [
                _Worker(ProcessGroup(rank, len(shares), rank), folder, cores if pool.are_local else None)
                for rank, cores in enumerate(shares)
            ]
            futures = [pool.submit(worker.group.rank, _run_worker, content, worker) for worker in workers[1:]]
            return work(job, workers[0].group, lambda: _joined_as_main(workers, futures))

    def _shares(self) -> list[list[int]]:
        """Return the numbers of the cores that each process gets."""
        process = psutil.Process()
        usable = process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(os.cpu_count() or 1))
        if not isinstance(self.processes, int) or self.processes < 1:
            raise InputError(f"--processes is {self.processes}; it must be 1 or more.")
        if not self.cores:
            bounds = [len(usable) * rank // self.processes for rank in range(self.processes + 1)]
            return [usable[bounds[rank] : max(bounds[rank + 1], bounds[rank] + 1)] for rank in range(self.processes)]
        shares = [
            _cores(part, usable) for part in (self.cores.split(",") if isinstance(self.cores, str) else self.cores)
        ]
        if self.processes not in (1, len(shares)):
            raise InputError(f"--cores lists {len(shares)} process(es), and --processes is {self.processes}.")
        return shares


def _cores(given: str | Sequence[int], usable: list[int]) -> list[int]:
    """Return the core numbers in one process's part of `--cores`, and refuse any that are not `usable`."""
    cores = [] if isinstance(given, str) else list(given)
    for span in given.split("+") if isinstance(given, str) else ():
        if not (match := re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", span)):
            raise InputError(f"--cores takes a range for each process, such as 0-3,4-7; got '{given}'.")
        cores += range(int(match[1]), int(match[2] or match[1]) + 1)
    if not cores or not set(cores) <= set(usable):
        raise InputError(f"--cores names {given}, and this process may use cores {usable[0]} to {usable[-1]}.")
    return cores


@dataclass(frozen=True)
class _Worker:
    """One training process, with its rank in `group`, the shared `folder` through which it connects, and its cores.

    `cores` is None if the processes are on several machines.
    """

    group: ProcessGroup
    folder: Path
    cores: list[int] | None

    @property
    def ready(self) -> Path:
        """The file that this process creates when it is about to join the others."""
        return self.folder / f"ready-{self.group.rank}"

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Connect this process to the others and pin it to its cores, for the length of the block."""
        self.ready.touch()
        with _on_loopback(bool(self.cores)), self.group.joined(self.folder / "store"), _on_cores(self.cores):
            yield


def _run_worker(content: bytes, worker: _Worker) -> None:
    """Unpickle the work and its job, and run it silently as one of the other processes."""
    # Only what the main process of this run pickled is ever unpickled.
    work, job = pickle.loads(content)
    # This process may end by being killed, so its temporary files go where the main one removes them.
    tempfile.tempdir = str(worker.folder)
    with journal.muted():
        work(job, worker.group, worker.joined)


@contextlib.contextmanager
def _joined_as_main(workers: list[_Worker], futures: list[Future[Any]]) -> Iterator[None]:
    """Wait for the other processes and connect the main one to them. If one of them fails, raise its error."""
    with journal.progress("Waiting for the other processes"):
        while not all(worker.ready.exists() for worker in workers[1:]):
            _raise_failure(futures)
            time.sleep(0.05)
    try:
        with workers[0].joined():
            yield
    except RuntimeError:
        # A lost connection says less than the process that was lost.
        wait(futures, timeout=5)
        _raise_failure(futures)
        raise
    wait(futures, timeout=30)


def _raise_failure(futures: list[Future[Any]]) -> None:
    """Raise an error that names the first of the other processes to have failed, if any has."""
    for rank, future in enumerate(futures, 1):
        if future.done() and (error := future.exception()):
            raise OvdeployError(
                f"Training process {rank} stopped: {gist(getattr(error, 'cause', error))}. If it was killed, as for "
                "lack of memory, --resume continues from the last epoch."
            ) from error


@contextlib.contextmanager
def _on_loopback(wanted: bool) -> Iterator[None]:
    """Make gloo, torch's library for connecting processes, listen only on the loopback interface during the block.

    Nothing changes if `wanted` is false, or if the user has set GLOO_SOCKET_IFNAME. Left alone, gloo listens on the
    address that the host's name has.
    """
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if not wanted or not interface or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


@contextlib.contextmanager
def _on_cores(cores: list[int] | None) -> Iterator[None]:
    """Run the block on these cores with one torch thread for each, or on all if `cores` is None.

    Under a CPU quota, the threads are only these cores' share of it.
    """
    process = psutil.Process()
    quota = cpu_quota()
    with contextlib.ExitStack() as scope:
        if cores or quota:
            scope.callback(torch.set_num_threads, torch.get_num_threads())
        if cores:
            torch.set_num_threads(max(len(cores) * quota // allowed_cpus(), 1) if quota else len(cores))
        elif quota:
            torch.set_num_threads(min(torch.get_num_threads(), quota))
        if cores and hasattr(process, "cpu_affinity"):
            scope.callback(_pin, process, process.cpu_affinity())
            _pin(process, cores)
        yield


def _pin(process: psutil.Process, cores: list[int]) -> None:
    """Restrict every thread of a process to these cores."""
    # On Linux each thread has an affinity of its own.
    for part in [thread.id for thread in process.threads()] if sys.platform == "linux" else [process.pid]:
        with contextlib.suppress(psutil.Error):
            psutil.Process(part).cpu_affinity(cores)
