"""uvicorn's fast HTTP parser, with the limits on a request's headers that it lacks."""

from __future__ import annotations

import asyncio
import re
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ovdeploy.serving import limits
from ovdeploy.serving.messages import to_json

_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.IGNORECASE)
_END_OF_HEADERS = b"\r\n\r\n"


class Connection(HttpToolsProtocol):
    _is_between_requests = True
    # None unless headers have begun and not ended.
    _header_bytes: int | None = None
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        # Java's client and curl --http2 offer an upgrade to HTTP/2, and the parser would then skip the body.
        if self._is_between_requests and _UPGRADE.search(data, 0, end := data.find(_END_OF_HEADERS)):
            data = _UPGRADE.sub(b"", data[:end]) + data[end:]
        super().data_received(data)
        if self._header_bytes is None:
            return
        self._header_bytes += len(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES:
            self._refuse(431, f"The headers are over the limit of {limits.MAX_HEADER_BYTES:,} bytes.")
        elif self._header_timer is None:
            message = f"The headers took over {limits.STALL_SECONDS} s."
            self._header_timer = self.loop.call_later(limits.STALL_SECONDS, self._refuse, 408, message)

    def on_message_begin(self) -> None:
        self._is_between_requests = False
        self._header_bytes = 0
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        # Parsed, a short header takes twenty times its bytes.
        if len(self.headers) >= limits.MAX_HEADERS:
            self._refuse(431, f"The request has over {limits.MAX_HEADERS:,} headers.")
            raise ValueError("too many headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_bytes = self._header_timer = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP/1.1.")

    def _refuse(self, status: int, message: str) -> None:
        body = to_json({"error": message})
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\nconnection: close"
        if not self.transport.is_closing():
            self.transport.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
            self.transport.close()
