"""The ASGI application: its routes, its errors, the API key and the OpenAPI page."""

from __future__ import annotations

import hmac
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from ovdeploy.errors import InputError
from ovdeploy.serving.cohere_routes import EmbedRequest, RerankRequest, add_cohere_routes
from ovdeploy.serving.items import PredictRequest
from ovdeploy.serving.messages import error_response, first_problem
from ovdeploy.serving.monitoring import Metrics, Monitor
from ovdeploy.serving.openai_routes import EmbeddingsRequest, add_openai_routes
from ovdeploy.serving.predict_routes import add_predict_routes
from ovdeploy.serving.protocol_routes import add_protocol_routes
from ovdeploy.serving.service import Service
from ovdeploy.serving.tei_routes import TeiEmbedRequest, TeiRerankRequest, add_tei_routes
from ovdeploy.serving.tensors import InferRequest
from ovdeploy.serving.transcription_route import add_transcription_route
from ovdeploy.version import __version__

# Probes and browsers send no key, and these tell nothing of the models.
_OPEN_PATHS = ("/v2/health/", "/health", "/docs", "/openapi.json")
# nginx's status for a client that left. Only the log and the metrics see it.
_CLIENT_LEFT = 499
_BODIES = (
    InferRequest,
    PredictRequest,
    EmbeddingsRequest,
    RerankRequest,
    EmbedRequest,
    TeiRerankRequest,
    TeiEmbedRequest,
)


def create_app(service: Service, metrics: Metrics, api_key: str | None) -> FastAPI:
    """Return the application, with every route of the service."""
    app = FastAPIOffline(
        title="ovdeploy",
        version=__version__,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        responses={"4XX": {"description": "`error` says what is wrong."}, 503: {"description": "The queue is full."}},
    )
    add_protocol_routes(app, service)
    add_predict_routes(app, service)
    add_openai_routes(app, service)
    add_transcription_route(app, service)
    add_cohere_routes(app, service)
    add_tei_routes(app, service)

    @app.get("/metrics", tags=["Monitoring"], response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for kind in (InputError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explained)
    if api_key:
        app.add_middleware(_RequireKey, key=api_key)
    app.add_middleware(Monitor, metrics=metrics)
    _complete(app.openapi(), has_key=bool(api_key))
    return app


async def _explained(request: Request, error: Exception) -> Response:
    """Turn an error into a JSON response with the right status."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        # The router's own errors have only the status's name.
        is_of_route = error.detail in ("Not Found", "Method Not Allowed")
        message = f"There is no route {request.method} {path}. See /docs." if is_of_route else error.detail
        return error_response(path, error.status_code, message, error.headers)
    if isinstance(error, RequestValidationError):
        return error_response(path, 400, first_problem(error.errors()))
    if isinstance(error, InputError):
        return error_response(path, 400, str(error))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_LEFT)
    # uvicorn logs the traceback, and then closes the connection.
    message = "This is a bug in ovdeploy; please report it with the server's log."
    return error_response(path, 500, message, {"Connection": "close"})


class _RequireKey:
    """Middleware that answers 401 to a request without the API key. Health checks and the API's docs need none."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), self._key)
        if has_key or scope["path"].startswith(_OPEN_PATHS):
            await self._app(scope, receive, send)
        else:
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            await error_response(scope["path"], 401, message, {"WWW-Authenticate": "Bearer"})(scope, receive, send)


def _complete(schema: dict[str, Any], *, has_key: bool) -> None:
    """Add to the OpenAPI schema what FastAPI cannot see: the bodies that routes read themselves, and the key."""
    _, found = models_json_schema(
        [(body, "validation") for body in _BODIES], ref_template="#/components/schemas/{model}"
    )
    components = schema.setdefault("components", {})
    components.setdefault("schemas", {}).update(found["$defs"])
    if has_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
