"""Runs the jobs that are waiting together as one batch. No job waits for others to arrive."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Work = TypeVar("Work")


@dataclass(eq=False)
class Job(Generic[Work]):
    work: Work
    # Only jobs with equal keys share a batch.
    key: Hashable
    # How much of a batch it fills. A job of 1 or more runs alone.
    share: float
    future: Future[Any] = field(default_factory=Future)


class Batcher(Generic[Work]):
    """`run` gives one result for each piece of work. It is called from `workers` threads at once."""

    def __init__(self, run: Callable[[list[Work]], Sequence[Any]], workers: int) -> None:
        self._run, self._idle = run, workers
        self._threads = ThreadPoolExecutor(workers, "ovdeploy-model")
        self._waiting: list[Job[Work]] = []
        self._lock = threading.Lock()

    def submit(self, jobs: Sequence[Job[Work]]) -> None:
        """Each job's future gets its result. A job whose future is cancelled before its turn is not run."""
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
            (job.future.set_exception if isinstance(outcome, Exception) else job.future.set_result)(outcome)

    def _take(self) -> list[Job[Work]]:
        """The oldest job and those like it, less a fair part for each other idle worker."""
        waiting = [job for job in self._waiting if not job.future.cancelled()]
        taken, filled = waiting[:1], sum(job.share for job in waiting[:1])
        most = -(-len(waiting) // self._idle)
        for job in waiting[1:]:
            if job.key == taken[0].key:
                if len(taken) == most or (filled := filled + job.share) > 1 + 1e-9:
                    break
                taken.append(job)
        gone = set(taken)
        self._waiting = [job for job in waiting if job not in gone]
        return [job for job in taken if job.future.set_running_or_notify_cancel()]

    def _outcomes(self, batch: list[Job[Work]]) -> Sequence[Any]:
        try:
            return self._run([job.work for job in batch])
        except Exception as error:
            if len(batch) == 1:
                return [error]
        # One request's bad values must not fail the others.
        return [outcome for job in batch for outcome in self._outcomes([job])]
