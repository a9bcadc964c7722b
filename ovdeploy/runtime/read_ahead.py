"""Works on the next few items of a stream in other threads, within the threads that the user allowed."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from ovdeploy.runtime import devices, lifecycle

Item = TypeVar("Item")
Made = TypeVar("Made")
Arguments = ParamSpec("Arguments")

# Smaller files take more of Python's time than of the decoder's, so threads would only wait for each other.
PHOTO_BYTES = 8000
# Beyond these, they wait for the interpreter's lock.
_MOST_DECODERS = 16


class ThreadQuota:
    """Limits how many threads decode inputs and run the model at the same time, to `threads` in all.

    If `threads` is None or covers every processor, nothing is limited, since the system shares those out better.
    """

    def __init__(self, threads: int | None = None) -> None:
        devices.require_count("threads", threads)
        self.threads = min(threads or devices.usable_cpus(), devices.usable_cpus())
        self.is_limited = self.threads < devices.usable_cpus()
        self.decoders = min(self.threads, _MOST_DECODERS)
        self._free = threading.Semaphore(self.threads)
        self._turn = threading.Lock()

    def counted(self, work: Callable[Arguments, Made], threads: int = 1) -> Callable[Arguments, Made]:
        """Return a wrapper of `work` that waits until `threads` of the quota's threads are free, and holds them as it
        runs.

        If the quota sets no limit, return `work` itself.
        """

        def when_free(*arguments: Arguments.args, **named: Arguments.kwargs) -> Made:
            # After a fork the locks may be held by threads that are gone.
            lifecycle.require_safe()
            with contextlib.ExitStack() as taken:
                # One at a time, or two could each hold a part of what they need.
                with self._turn:
                    for _ in range(min(threads, self.threads)):
                        taken.enter_context(self._free)
                return work(*arguments, **named)

        return when_free if self.is_limited else work


def submitted(pool: ThreadPoolExecutor, work: Callable[[], Made]) -> Future[Made]:
    """Submit `work` to the thread pool, and return its future.

    If the pool takes no more work, as when Python is shutting down, run it in this thread and return a finished future.
    """
    try:
        return pool.submit(work)
    except RuntimeError:
        return _done(work)


def _done(work: Callable[[], Made]) -> Future[Made]:
    """Do `work` now, and return a finished future with its result or its error."""
    done: Future[Made] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


def read_ahead(
    make: Callable[[Item], Made], items: Iterable[Item], workers: int, can_wait: Callable[[Item], bool]
) -> Iterator[Made]:
    """Yield `make(item)` for each item in order, working on the next few in up to `workers` threads.

    Only items for which `can_wait(item)` is true go to another thread. Any other, such as a buffer that its source will
    overwrite, is processed in this thread before the next item is read.
    """
    if workers < 2:
        yield from map(make, items)
        return
    pending: deque[Future[Made]] = deque()

    def made(keep: int) -> Iterator[Made]:
        while len(pending) > keep:
            yield pending.popleft().result()

    source = iter(items)
    pool = ThreadPoolExecutor(workers, "ovdeploy-decode")
    try:
        while True:
            try:
                item = next(source)
            except Exception as stop:
                yield from made(keep=0)
                if isinstance(stop, StopIteration):
                    return
                raise
            if can_wait(item):
                # In the caller's context, where warnings are recorded.
                pending.append(submitted(pool, functools.partial(contextvars.copy_context().run, make, item)))
            elif pending:
                pending.append(_done(functools.partial(make, item)))
            else:
                yield make(item)
            yield from made(keep=2 * workers - 1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
