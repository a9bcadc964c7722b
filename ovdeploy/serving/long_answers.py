"""Sends a long answer as fast as its client reads it, and counts its memory until then."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ovdeploy.serving import limits
from ovdeploy.serving.memory import Lease, Room

# The server buffers all that it is handed, so it gets no more than this at a time.
_STEP = 500_000


class LongAnswer(Response):
    """A response whose pieces may be made only as they are sent.

    Args:
        pieces: The body.
        size: The memory that they hold.
        room: Where that counts. While answers that nobody reads fill it, no long work begins.
        headers: The response's headers. Without a Content-Length, it is sent in chunks.
    """

    def __init__(self, pieces: Iterable[bytes], size: int, room: Room, headers: Mapping[str, str]) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(headers)
        self._pieces = pieces
        # It counts at once. Otherwise long work takes the room that its request just left, and short work finds none.
        self._lease = Lease(room)
        self._lease.resize(size)
        # A request may be cancelled before its answer is sent.
        weakref.finalize(self, self._lease.resize, 0)

    @classmethod
    def if_long(cls, response: Response, room: Room) -> Response:
        """Return a response that is complete as a LongAnswer, unless it is short."""
        if isinstance(response, cls) or len(response.body) <= _STEP:
            return response
        return cls([bytes(response.body)], len(response.body), room, response.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        leaving = asyncio.ensure_future(receive())
        try:
            with self._lease:
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                for step in (piece[at : at + _STEP] for piece in self._pieces for at in range(0, len(piece), _STEP)):
                    async with asyncio.timeout(limits.STALL_SECONDS):
                        await send({"type": "http.response.body", "body": step, "more_body": True})
                    await asyncio.sleep(0)
                    if leaving.done():
                        return
                await send({"type": "http.response.body", "body": b""})
        except TimeoutError:
            # The server closes a connection whose answer is left unfinished.
            return
        finally:
            leaving.cancel()
