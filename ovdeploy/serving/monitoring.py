"""Prometheus metrics, and the log's line for each request."""

from __future__ import annotations

import asyncio
import logging
import time
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovdeploy.serving.messages import error_response

log = logging.getLogger("ovdeploy.requests")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LONGEST_PATH = 200


class Metrics:
    """The service's Prometheus metrics.

    Labels take only the names of served models and of routes, so no request can add a series without end.
    """

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "ovdeploy_requests", "Requests that have ended.", ["model", "route", "status"], registry=registry
        )
        self.queued = Gauge("ovdeploy_queued_requests", "Requests waiting or running.", ["model"], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"ovdeploy_{name}", text, ["model", *labels], buckets=buckets, registry=registry)

        self.request_seconds = histogram("request_seconds", "From the headers to the answer.", _SECONDS, "route")
        self.run_seconds = histogram("inference_seconds", "The time of each call of the model.", _SECONDS)
        self.batch_rows = histogram("batch_size", "The rows in each call of the model.", (1, 2, 4, 8, 16, 32, 64, 128))


class Monitor:
    """Middleware that counts and logs every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = None
        state = scope.setdefault("state", {})

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        except asyncio.CancelledError:
            # uvicorn would log this as a bug.
            if status is None:
                message = "The server is stopping. Try again shortly."
                await error_response(scope["path"], 503, message, {"Connection": "close"})(
                    scope, receive, noting_status
                )
        finally:
            status = status or 500
            seconds = time.perf_counter() - started
            model = state.get("model", "")
            route = getattr(scope.get("route"), "path", "")
            self._metrics.requests.labels(model, route, status).inc()
            self._metrics.request_seconds.labels(model, route).observe(seconds)
            # Quoted, so that a path can neither end the line nor move a terminal's cursor.
            path = quote(scope["path"])[:_LONGEST_PATH]
            client = scope["client"][0] if scope["client"] else "-"
            log.info("%s %s %s %s %d %.1f ms", client, scope["method"], path, model or "-", status, seconds * 1000)
