"""Prometheus metrics, and the log's line for each request."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovdeploy.runtime.several_graphs import stage_shares
from ovdeploy.serving.messages import error_response

log = logging.getLogger("ovdeploy.requests")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LONGEST_PATH = 200
# A stage's share is a moving average over about so many rows.
_RECENT_ROWS = 1000


class Metrics:
    """The service's Prometheus metrics.

    Labels take only the names of served models, their stages and routes, so no request can add a series without end.
    """

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "ovdeploy_requests", "Requests that have ended.", ["model", "route", "status"], registry=registry
        )
        self.queued = Gauge("ovdeploy_queued_requests", "Requests waiting or running.", ["model"], registry=registry)
        self.stage_answers = Counter(
            "ovdeploy_stage_answers", "Rows that a cascade's stage answered.", ["model", "stage"], registry=registry
        )
        self.stage_share = Gauge(
            "ovdeploy_stage_share", "The stage's share of the latest rows.", ["model", "stage"], registry=registry
        )

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"ovdeploy_{name}", text, ["model", *labels], buckets=buckets, registry=registry)

        self.request_seconds = histogram("request_seconds", "From the headers to the answer.", _SECONDS, "route")
        self.run_seconds = histogram("inference_seconds", "The time of each call of the model.", _SECONDS)
        self.batch_rows = histogram("batch_size", "The rows in each call of the model.", (1, 2, 4, 8, 16, 32, 64, 128))


class StageMetrics:
    """Exports where the inputs of one cascade leave. A drift in those shares shows that the inputs have changed.

    Args:
        metrics: The service's metrics.
        model: The model's name.
        counts: How many rows each stage has answered before the first request.
    """

    def __init__(self, metrics: Metrics, model: str, counts: Mapping[str, int]) -> None:
        self._counts = counts
        self._answers = {stage: metrics.stage_answers.labels(model, stage) for stage in counts}
        self._shares = {stage: metrics.stage_share.labels(model, stage) for stage in counts}
        self._recent = dict.fromkeys(counts, 0.0)
        self._updating = threading.Lock()

    def update(self, counts_now: Callable[[], Mapping[str, int]]) -> None:
        """Count the rows that were answered since the last update. `counts_now` gives each stage's total so far."""
        with self._updating:
            counts = counts_now()
            new = {stage: count - self._counts[stage] for stage, count in counts.items()}
            self._counts = counts
            kept = (1 - 1 / _RECENT_ROWS) ** sum(new.values())
            for stage, count in new.items():
                self._answers[stage].inc(count)
                self._recent[stage] = self._recent[stage] * kept + count
            for stage, share in stage_shares(self._recent).items():
                self._shares[stage].set(share)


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
