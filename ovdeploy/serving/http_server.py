"""Loads the models, and runs the application under uvicorn on a socket that is already bound."""

from __future__ import annotations

import contextlib
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import uvicorn

from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime.heap import release_memory
from ovdeploy.serving.app import create_app
from ovdeploy.serving.limits import GRACE_SECONDS, Limits
from ovdeploy.serving.memory import Memory
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.monitoring import Metrics
from ovdeploy.serving.service import Service
from ovdeploy.serving.uvicorn_internals import Connection

# Longer than clients and load balancers keep an idle connection, so that none is closed as they reuse it.
_KEEP_ALIVE_SECONDS = 75


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, metrics: Metrics, api_key: str | None) -> None:
        config = uvicorn.Config(
            create_app(service, metrics, api_key),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self.service = service
        self.on_start: Callable[[], object] = lambda: None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down on a signal, or exit at once on a second Ctrl-C.

        uvicorn's own handler raises the signal again at the end, but a service that was asked to stop has not failed.
        """
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


@contextlib.contextmanager
def loaded_server(
    bundles: Mapping[str, Bundle], limits: Limits, api_key: str | None, **runtime: Any
) -> Iterator[HttpServer]:
    """Load the bundles, and yield a server for them that is not running yet."""
    with contextlib.ExitStack() as scope:
        metrics = Metrics()
        memory = Memory(round(limits.max_memory * 1e6))
        models = {}
        for name, bundle in bundles.items():
            model = ServedModel(bundle, name, limits, metrics, memory.work, **runtime)
            models[name] = scope.enter_context(contextlib.closing(model))
        service = scope.enter_context(contextlib.closing(Service(models, limits, memory)))
        release_memory()
        yield HttpServer(service, metrics, api_key)
