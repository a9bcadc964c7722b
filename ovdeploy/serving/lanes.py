"""Sorts requests into lanes by their amount of work, so that short ones never queue behind long ones."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# Each lane takes requests up to so many times as long as the one before it.
_STEP = 8


def lane_of(work: float) -> int:
    """Return the lane for an amount of work, in a unit of which a short request has at most one."""
    return math.ceil(math.log(max(work, 1), _STEP))


class LaneThreads:
    """A pool of threads for each lane."""

    def __init__(self, threads: int, name: str) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(threads, name))

    async def run(self, lane: int, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result. If cancelled, drop the call, or wait for it if it has begun.

        Its caller thus holds the memory that it uses until it has ended.
        """
        call = self._pools[lane].submit(function, *arguments)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            if not call.cancel():
                with contextlib.suppress(Exception):
                    await asyncio.wrap_future(call)
            raise
        finally:
            # A failed call and this frame would hold each other, and so its arguments, until a full collection.
            del call

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown()
