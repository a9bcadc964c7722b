"""Shares a fixed amount of memory among the requests, which wait for their part of it. Only the event loop uses it."""

from __future__ import annotations

import asyncio
from typing import Self

# A request leaves this much of its own size free, so that a smaller one always finds room beside it.
_SPARE = 0.25


class Room:
    """An amount of memory, in bytes."""

    def __init__(self, size: float) -> None:
        self.size = self.free = round(size)
        self.waiting = 0
        self._freed = asyncio.Event()

    async def wait_for_change(self) -> None:
        self.waiting += 1
        try:
            await self._freed.wait()
        finally:
            self.waiting -= 1

    def give_back(self, size: int) -> None:
        self.free += size
        if size > 0:
            self._freed.set()
            self._freed.clear()


class Lease:
    """The part of a room that one holder has, until its `with` block ends.

    One that is too large for the room counts as the most that fits, so it runs with only small ones beside it.
    """

    def __init__(self, room: Room) -> None:
        self._room = room
        self._largest = int(room.size / (1 + _SPARE))
        self.held = 0

    def could_hold(self, size: float) -> bool:
        return min(size, self._largest) * (1 + _SPARE) <= self._room.free + self.held

    async def wait_for(self, size: float) -> None:
        """Wait until the lease could hold `size` bytes.

        A holder that grows in steps waits for its final size before each, so that one of them can always finish.
        """
        while not self.could_hold(size):
            await self._room.wait_for_change()

    async def take(self, size: float) -> None:
        await self.wait_for(size)
        self.resize(size)

    def resize(self, size: float) -> None:
        """Count `size` bytes from now on, without waiting, for memory that is in use already."""
        size = min(int(size), self._largest)
        self._room.give_back(self.held - size)
        self.held = size

    def shrink(self, size: float) -> None:
        """Give back what is held beyond `size` bytes."""
        self.resize(min(size, self.held))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0)


class Memory:
    """The memory of all requests together, as one room for each stage.

    A request passes through them in this order, and waits only for a later one, so no two can block each other.

    Attributes:
        bodies: For the bodies as they were sent, once decompressed.
        parsed: For what is made of JSON and forms.
        work: For decoded files, tokens, outputs, and answers that have not been sent yet.
    """

    def __init__(self, size: int) -> None:
        self.bodies = Room(0.13 * size)
        self.parsed = Room(0.37 * size)
        self.work = Room(0.5 * size)
