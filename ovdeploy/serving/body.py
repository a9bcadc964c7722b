"""Receives and parses a request's body, within the limits on its size and on the memory of all requests."""

from __future__ import annotations

import asyncio
import contextlib
import io
import sys
import zlib
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from ovdeploy.errors import InputError
from ovdeploy.serving import limits
from ovdeploy.serving.json_reader import JsonReader, Parsed, most_bytes_for
from ovdeploy.serving.lanes import LaneThreads, lane_of
from ovdeploy.serving.limits import Limits
from ovdeploy.serving.memory import Lease, Memory
from ovdeploy.serving.messages import SMALL_BYTES, FormPart

T = TypeVar("T")
# zlib's setting that reads both a gzip and a deflate header.
_EITHER_HEADER = zlib.MAX_WBITS | 32
# So many bytes make a short request, and are decompressed in one step.
_SHORT_BYTES = 500_000
# A body of unknown length waits for room only once it has ended or has this many bytes, and then as the largest would.
_UNCOUNTED_BYTES = 100_000
# What one step of the event loop reads of a form. Some bytes take the parser far longer than others.
_FORM_STEP = 65_536


class Body(contextlib.ExitStack):
    """One request's body. It holds the memory of its bytes, and of what was parsed of them, until it is closed."""

    def __init__(self, request: Request, allowed: Limits, memory: Memory, parsers: LaneThreads) -> None:
        super().__init__()
        self.content = b""
        self.headers = request.headers
        self._request = request
        self._has_more = True
        self._limits = allowed
        self._parsers = parsers
        self._bodies = memory.bodies
        self._received = self.enter_context(Lease(memory.bodies))
        self._parsed = self.enter_context(Lease(memory.parsed))
        self.callback(setattr, self, "content", b"")

    @property
    def lane(self) -> int:
        """The lane for work that grows with the body's length."""
        return lane_of(len(self.content) / _SHORT_BYTES)

    @property
    def is_form(self) -> bool:
        return self.headers.get("content-type", "").lower().startswith("multipart/form-data")

    async def receive(self, most_waiting: int) -> None:
        """Read the body into `content`, and decompress it. While there is no room for it, its client has to wait.

        Raise an HTTP error if it is too large, stalls, or finds no room in time, or if `most_waiting` others wait.
        """
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise InputError(f"The Content-Encoding is '{encoding}'; send the body plain, or in gzip or deflate.")
        declared = int(self.headers.get("content-length", 0))
        self._check_size(declared)
        is_plain = encoding == "identity"
        length = declared if is_plain else 0
        with io.BytesIO() as content:
            async for piece in self._sent() if is_plain else self._inflated(encoding):
                size = content.tell() + len(piece)
                self._check_size(size)
                if length or size > _UNCOUNTED_BYTES:
                    await self._hold(size, length or self._limits.body_bytes, most_waiting)
                content.write(piece)
            await self._hold(content.tell(), content.tell(), most_waiting)
            self.content = content.getvalue()

    async def message(self, kind: type[Parsed]) -> Parsed:
        """Return the body's JSON as a message of this kind, or raise InputError with its first problem."""
        return await self.read_json(lambda reader: reader.message(kind, self.content))

    async def read_json(self, read: Callable[[JsonReader], T], length: int | None = None) -> T:
        """Return what `read` makes with a reader of the body's JSON, which is its first `length` bytes or all of it.

        Long JSON waits for memory, and is read in another thread.
        """
        reader = JsonReader()
        length = len(self.content) if length is None else length
        if length <= SMALL_BYTES:
            return read(reader)
        await self._parsed.take(most_bytes_for(length))
        reading = asyncio.ensure_future(self._parsers.run(lane_of(length / _SHORT_BYTES), read, reader))
        try:
            made = await asyncio.shield(reading)
        except asyncio.CancelledError:
            reader.is_abandoned = True
            reading.cancel()
            await asyncio.wait([reading])
            raise
        finally:
            del reading
        self._parsed.shrink(reader.size)
        return made

    async def form(self) -> list[FormPart]:
        """Return the parts of a multipart form in their order, or raise InputError if it is damaged."""
        content = self.content

        async def steps() -> AsyncGenerator[bytes]:
            for start in range(0, len(content), _FORM_STEP):
                yield content[start : start + _FORM_STEP]
                await asyncio.sleep(0)

        # A text may take four bytes for each that it came in, and a part is copied once.
        await self._parsed.take(5 * len(content))
        most = self._limits.most_items(are_texts=True)
        parser = MultiPartParser(self.headers, steps(), max_files=most, max_fields=most, max_part_size=len(content))
        # The body is in memory already, and a service may have no disk to write to.
        parser.spool_max_size = len(content)
        try:
            found = (await parser.parse()).multi_items()
        except MultiPartException as error:
            raise InputError(f"The form cannot be read: {error.message}") from error
        # The parser drops a part that was cut short, without a word.
        if b"--%s--" % parse_options_header(self.headers["content-type"])[1][b"boundary"] not in content:
            raise InputError("The form cannot be read: it ends before its closing boundary.")
        parts = []
        for field, part in found:
            if isinstance(part, str):
                parts.append(FormPart(field, None, part))
            else:
                parts.append(FormPart(field, part.filename, await part.read()))
                await part.close()
        self._parsed.shrink(sum(sys.getsizeof(part.value) for part in parts))
        return parts

    async def _sent(self) -> AsyncGenerator[bytes]:
        """Yield the body's bytes as they arrive."""
        size = 0
        while self._has_more:
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    message = await self._request.receive()
            except TimeoutError:
                problem = f"No more of the body came for {limits.STALL_SECONDS} s."
                raise HTTPException(408, problem, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._has_more = message["more_body"]
            size += len(message["body"])
            self._check_size(size)
            yield message["body"]

    async def _inflated(self, encoding: str) -> AsyncGenerator[bytes]:
        """Yield the decompressed body in pieces of a bounded size."""
        stream = zlib.decompressobj(_EITHER_HEADER)
        async for rest in self._sent():
            is_full = False
            while rest or is_full:
                if is_full and not self._has_more and await self._request.is_disconnected():
                    raise ClientDisconnect
                try:
                    piece = await asyncio.to_thread(stream.decompress, rest, _SHORT_BYTES)
                except zlib.error as error:
                    raise InputError(f"The body is not valid {encoding}: {error}.") from error
                if stream.unused_data:
                    raise InputError(f"The body is not one whole {encoding} stream.")
                rest = stream.unconsumed_tail
                is_full = len(piece) == _SHORT_BYTES
                yield piece
        if not stream.eof:
            raise InputError(f"The body is not one whole {encoding} stream.")

    async def _hold(self, size: int, whole: int, most_waiting: int) -> None:
        """Hold memory for the first `size` bytes of the body, once there is room for the `whole` of it."""
        if size <= self._received.held:
            return
        if not self._received.could_hold(whole):
            busy = (503, "Too many uploads are under way. Try again shortly.", {"Retry-After": "1"})
            if self._bodies.waiting >= most_waiting:
                raise HTTPException(*busy)
            try:
                async with asyncio.timeout(limits.STALL_SECONDS):
                    await self._received.wait_for(whole)
            except TimeoutError:
                raise HTTPException(*busy) from None
        self._received.resize(size)

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.body_bytes):
            raise HTTPException(413, f"The body is over the limit of {most:,} bytes. Send less, or raise --max-body.")
