"""Works on the next few items of a stream in other threads."""

from __future__ import annotations

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")


def submitted(pool: ThreadPoolExecutor, work: Callable[[], Made]) -> Future[Made]:
    """Does the work in this thread once the main one has ended, when Python's pools take no more."""
    try:
        return pool.submit(work)
    except RuntimeError:
        done: Future[Made] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done


def read_ahead(
    make: Callable[[Item], Made], items: Iterable[Item], workers: int, can_wait: Callable[[Item], bool]
) -> Iterator[Made]:
    """`map(make, items)`, in order, with at most twice `workers` items under way.

    An item that cannot wait, such as a buffer that its source will overwrite, is made before the next is taken.
    """
    if workers < 2:
        yield from map(make, items)
        return
    pending: deque[Future[Made]] = deque()

    def made(keep: int) -> Iterator[Made]:
        while len(pending) > keep:
            yield pending.popleft().result()

    source, pool = iter(items), ThreadPoolExecutor(workers, "ovdeploy-decode")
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
                yield from made(keep=2 * workers - 1)
            else:
                yield from made(keep=0)
                yield make(item)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
