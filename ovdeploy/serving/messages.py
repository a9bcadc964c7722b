"""The bases of requests' bodies, and responses and errors as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic
import pydantic_core
from starlette.responses import Response

BOM = b"\xef\xbb\xbf"
_LONGEST_ERROR = 600
# Up to this size, JSON is read in less time than it is handed to a thread.
SMALL_BYTES = 16_384


class Message(pydantic.BaseModel):
    """The base of request bodies. It is strict, so that "3" or true is never taken for a number."""

    model_config = pydantic.ConfigDict(strict=True)


class ClosedMessage(Message):
    """A body or a part of one that takes only the fields that it declares, since another could change the answer.

    A field that is null counts as left out.
    """

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        for name in fields:
            if name not in cls.model_fields:
                problem = "'{name}' is not supported; leave it out. The fields are {known}"
                context = {"name": name[:50], "known": ", ".join(cls.model_fields)}
                raise pydantic_core.PydanticCustomError("unknown_field", problem, context)
        return fields


class ImitatedRequest(ClosedMessage):
    """The base of the requests of other services' protocols, with their fields that change no answer."""

    model: str | None = pydantic.Field(None, description="It may be left out where only one model could answer.")
    user: str | None = pydantic.Field(None, description="It is not used.")
    priority: int | None = pydantic.Field(None, description="It is not used.")


@dataclass(frozen=True)
class FormPart:
    """A part of a multipart form: a file's name and bytes, or no name and a text."""

    field: str
    file_name: str | None
    value: str | bytes


def truncation(tokens: int) -> dict[str, int]:
    """Return the field that tells how many tokens were cut from an item, or none if it was read whole."""
    return {"truncated": tokens} if tokens else {}


def first_problem(errors: Sequence[Mapping[str, Any]]) -> str:
    place = ".".join(map(str, errors[0]["loc"]))
    return f"The request is not valid{f' at {place}' if place else ''}: {errors[0]['msg']}."


def to_json(data: Any) -> bytes:
    """Return `data` as strict JSON, in which NaN and infinity are null, and arrays are lists."""
    return pydantic_core.to_json(data, inf_nan_mode="null", fallback=np.ndarray.tolist)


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
