"""Runs the jobs that are waiting together as one batch. No job waits for others to arrive, and lanes take turns."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Work = TypeVar("Work")


@dataclass(eq=False)
class Job(Generic[Work]):
    """A piece of work that waits for its turn, and the future that gets its result."""

    work: Work
    # Only jobs with equal keys share a batch.
    key: Hashable
    # How much of a batch it fills. A job of 1 or more runs alone.
    share: float
    # Jobs keep their order only within a lane.
    lane: int = 0
    future: Future[Any] = field(default_factory=Future)


class Batcher(Generic[Work]):
    """Runs waiting jobs in batches, on a pool of threads.

    `run` gives one result for each piece of work, and is called from `workers` threads at once.
    """

    def __init__(self, run: Callable[[list[Work]], Sequence[Any]], workers: int) -> None:
        self._run = run
        self._idle = workers
        self._threads = ThreadPoolExecutor(workers, "ovdeploy-model")
        self._waiting: list[Job[Work]] = []
        # The lanes, from the one whose turn was longest ago.
        self._turns: list[int] = []
        self._lock = threading.Lock()

    def submit(self, jobs: Sequence[Job[Work]]) -> None:
        """Queue the jobs. Each one's future gets its result; one that is cancelled before its turn is not run."""
        with self._lock:
            self._waiting += jobs
        for _ in jobs:
            self._threads.submit(self._run_next)

    def close(self) -> None:
        self._threads.shutdown()

    def _run_next(self) -> None:
        with self._lock:
            batch = self._take()
            if not batch:
                return
            self._idle -= 1
        outcomes = self._outcomes(batch)
        with self._lock:
            self._idle += 1
        for job, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    def _take(self) -> list[Job[Work]]:
        """Remove the next batch from the queue, and return it: the next lane's oldest job, and others like it.

        It takes no more than an even share of that lane's jobs for each idle worker. Cancelled jobs are dropped.
        """
        self._waiting = [job for job in self._waiting if not job.future.cancelled()]
        if not self._waiting:
            return []
        lanes = {job.lane for job in self._waiting}
        turns = sorted(lanes.difference(self._turns)) + self._turns
        lane = next(own for own in turns if own in lanes)
        self._turns = [own for own in turns if own != lane] + [lane]
        waiting = [job for job in self._waiting if job.lane == lane]
        taken = waiting[:1]
        filled = sum(job.share for job in taken)
        most = math.ceil(len(waiting) / self._idle)
        for job in waiting[1:]:
            if job.key != taken[0].key:
                continue
            filled += job.share
            if len(taken) == most or filled > 1 + 1e-9:
                break
            taken.append(job)
        gone = set(taken)
        self._waiting = [job for job in self._waiting if job not in gone]
        return [job for job in taken if job.future.set_running_or_notify_cancel()]

    def _outcomes(self, batch: list[Job[Work]]) -> Sequence[Any]:
        """Run a batch, and return each job's result or exception."""
        try:
            return self._run([job.work for job in batch])
        except Exception as error:
            if len(batch) == 1:
                return [error]
        # One request's bad values must not fail the others.
        return [outcome for job in batch for outcome in self._outcomes([job])]
