"""Parses requests' JSON, and writes responses and errors as JSON."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pydantic
import pydantic_core
from starlette.responses import Response

from ovdeploy.errors import InputError
from ovdeploy.serving.limits import MAX_JSON_PARTS

_LONGEST_ERROR = 600
# Up to this size, JSON is read in less time than it is handed to a thread.
SMALL_BYTES = 16_384


class Message(pydantic.BaseModel):
    """The base of request bodies. It is strict, so that "3" or true is never taken for a number."""

    model_config = pydantic.ConfigDict(strict=True)


Parsed = TypeVar("Parsed", bound=Message)


def parse(kind: type[Parsed], text: bytes) -> Parsed:
    """Return the JSON in `text` as a message of this kind, or raise InputError with its first problem."""
    if len(text) > MAX_JSON_PARTS and sum(map(text.count, b"[{:")) > MAX_JSON_PARTS:
        raise InputError(
            f"The JSON has over {MAX_JSON_PARTS:,} lists, objects and keys. Send a tensor's data flat, or as bytes."
        )
    try:
        return kind.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise InputError(first_problem(error.errors(include_url=False, include_input=False))) from None


async def parsed(kind: type[Parsed], text: bytes) -> Parsed:
    """Return what `parse` does, working in another thread if the text would hold up the event loop."""
    return parse(kind, text) if len(text) <= SMALL_BYTES else await asyncio.to_thread(parse, kind, text)


def first_problem(errors: Sequence[Mapping[str, Any]]) -> str:
    place = ".".join(map(str, errors[0]["loc"]))
    return f"The request is not valid{f' at {place}' if place else ''}: {errors[0]['msg']}."


def to_json(data: Any) -> bytes:
    """Return `data` as strict JSON, in which NaN and infinity are null."""
    return pydantic_core.to_json(data, inf_nan_mode="null")


def json_response(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(data), status, headers, "application/json")


def error_response(path: str, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON error response with this status and message, for a request to `path`.

    Under /v1/ its `error` field is an object, as OpenAI's clients expect. Elsewhere it is the message itself.
    """
    # A message may quote the request, at any length.
    message = message if len(message) <= _LONGEST_ERROR else message[: _LONGEST_ERROR - 1] + "…"
    if not path.startswith("/v1/"):
        return json_response({"error": message}, status, headers)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return json_response({"error": {"message": message, "type": kind, "param": None, "code": None}}, status, headers)


def documented_parameters(in_path: Sequence[str], query: type[pydantic.BaseModel] | None = None) -> dict[str, Any]:
    """Return the description of a route's parameters for the OpenAPI page.

    The busy routes read their own, since FastAPI's checks of arguments take a third of the event loop's time.
    """
    listed = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in in_path]
    for name, schema in (query.model_json_schema()["properties"] if query else {}).items():
        listed.append({"name": name, "in": "query", "schema": schema, "description": schema["description"]})
    return {"parameters": listed}


def documented_body(kind: type[Message], others: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the description of a request body for the OpenAPI page.

    FastAPI cannot derive it, since the routes read their own bodies, within the limits and off the event loop.
    """
    content = {**(others or {}), "application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}
