"""What the routes share: finding a request's model, and reading its body within the limits."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ovdeploy.errors import InputError, first_few
from ovdeploy.serving.limits import STALL_SECONDS, Limits
from ovdeploy.serving.models import ServedModel

# zlib's setting that reads both a gzip and a deflate header.
_EITHER_HEADER = zlib.MAX_WBITS | 32


class Service:
    """Holds the served models by name, and reads the bodies of requests within the limits on size and total memory."""

    def __init__(self, models: Mapping[str, ServedModel], limits: Limits) -> None:
        self.models = models
        self.limits = limits
        # Uploads take no place in a queue, so that slow clients cannot fill one. Together they may hold no more
        # memory than full queues could.
        self._free_bytes = (len(models) * limits.max_queue + 1) * limits.body_bytes

    def model(self, request: Request, name: str | None) -> ServedModel:
        """Return the served model called `name`, and note its name on `request` for the log and the metrics.

        `name` may be None if only one model is served; with several, that raises InputError. An unknown name raises a
        404.
        """
        served = first_few(self.models, 20)
        if name is None and len(self.models) > 1:
            raise InputError(f"Name a model; this server has {served}.")
        if name is not None and name not in self.models:
            raise HTTPException(404, f"There is no model '{name:.100}'; this server has {served}.")
        request.state.model = name = name or next(iter(self.models))
        return self.models[name]

    def require_some_room(self) -> None:
        """Refuse a request if every model's queue is full, before the body that names its model is read."""
        if not any(model.has_room for model in self.models.values()):
            next(iter(self.models.values())).require_room()

    async def answer(self, request: Request, respond: Callable[[bytes], Coroutine[Any, Any, Response]]) -> Response:
        """Read the request's body, decompress it if needed, and return the response of `await respond(body)`.

        Raise an HTTP error if the body is too large or stalls, or if uploads hold too much memory. If the client
        disconnects first, `respond` is cancelled.
        """
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise InputError(f"The Content-Encoding is '{encoding}'; send the body plain, or in gzip or deflate.")
        self._check_size(int(request.headers.get("content-length", 0)))
        held = 0
        chunks: list[bytes] = []

        def hold(size: int) -> None:
            nonlocal held
            self._check_size(size)
            if size - held > self._free_bytes:
                raise HTTPException(503, "Too many uploads are under way. Try again shortly.", {"Retry-After": "1"})
            self._free_bytes -= size - held
            held = size

        try:
            try:
                async with asyncio.timeout(STALL_SECONDS) as timer:
                    async for chunk in request.stream():
                        hold(held + len(chunk))
                        chunks.append(chunk)
                        timer.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                body = b"".join(chunks)
            except TimeoutError:
                message = f"No more of the body came for {STALL_SECONDS} s."
                raise HTTPException(408, message, {"Connection": "close"}) from None
            finally:
                chunks.clear()
            if encoding != "identity":
                body = await asyncio.to_thread(self._inflated, body, encoding)
                hold(len(body))
            return await _unless_client_leaves(request, respond(body))
        finally:
            self._free_bytes += held

    def _check_size(self, size: int) -> None:
        if size > (most := self.limits.body_bytes):
            raise HTTPException(413, f"The body is over the limit of {most:,} bytes. Send less, or raise --max-body.")

    def _inflated(self, body: bytes, encoding: str) -> bytes:
        stream = zlib.decompressobj(_EITHER_HEADER)
        try:
            plain = stream.decompress(body, self.limits.body_bytes + 1)
        except zlib.error as error:
            raise InputError(f"The body is not valid {encoding}: {error}.") from error
        self._check_size(len(plain))
        if not stream.eof or stream.unused_data:
            raise InputError(f"The body is not one whole {encoding} stream.")
        return plain


async def _unless_client_leaves(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Return the result of `work`, but cancel it if the client disconnects first.

    After the body, the only message that can come is that the connection has closed.
    """
    answering = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()
        # A failed task and this frame would hold each other, and so the body, until the next full collection.
        del answering
