"""What the routes share: finding a request's model, and seeing a request through from its body to its answer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ovdeploy.errors import InputError, first_few
from ovdeploy.serving.body import Body
from ovdeploy.serving.lanes import LaneThreads
from ovdeploy.serving.limits import Limits
from ovdeploy.serving.long_answers import LongAnswer
from ovdeploy.serving.memory import Memory
from ovdeploy.serving.models import ServedModel

Respond = Callable[[Body], Coroutine[Any, Any, Response]]


class Service:
    """Holds the served models by name, and the memory that their requests share."""

    def __init__(self, models: Mapping[str, ServedModel], limits: Limits, memory: Memory) -> None:
        self.models = models
        self.limits = limits
        self.memory = memory
        # Parsing holds the interpreter's lock, so more threads would gain nothing.
        self._parsers = LaneThreads(1, "ovdeploy-parse")

    def close(self) -> None:
        self._parsers.close()

    def model(
        self, request: Request, name: str | None, is_suited: Callable[[ServedModel], bool] = lambda _: True
    ) -> ServedModel:
        """Return the served model called `name`, and note its name on `request` for the log and the metrics.

        Without a name it is the only model, or the only one that `is_suited`; where that leaves a choice, raise
        InputError. An unknown name raises a 404.
        """
        if name is None:
            names = [own for own, model in self.models.items() if is_suited(model)] or list(self.models)
            if len(names) > 1:
                raise InputError(f"Name a model; this server has {first_few(names, 20)}.")
            name = names[0]
        if name not in self.models:
            raise HTTPException(
                404,
                f"There is no model '{name:.100}'; this server has {first_few(self.models, 20)}. Give the client "
                "that name, as its model or model_name.",
            )
        request.state.model = name
        return self.models[name]

    async def answer(self, request: Request, respond: Respond, model: ServedModel | None = None) -> Response:
        """Receive the request's body, and return the response of `await respond(body)`.

        `respond` is cancelled if the client disconnects first. A full queue refuses the request before its upload.
        Where only the body names the `model`, that takes every queue to be full.
        """
        _require_room([model] if model else self.models.values())
        with Body(request, self.limits, self.memory, self._parsers) as body:
            # Uploads take no place in a queue, so that slow clients cannot fill one.
            await body.receive(most_waiting=len(self.models) * self.limits.max_queue)
            response = await _unless_client_leaves(request, respond(body))
        return LongAnswer.if_long(response, self.memory.work)


def _require_room(models: Iterable[ServedModel]) -> None:
    if not any(model.has_room for model in models):
        next(iter(models)).require_room()


async def _unless_client_leaves(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Return the result of `work`, but cancel it if the client disconnects first.

    After the body, the only message that can come is that the connection has closed.
    """
    answering = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            answering.cancel()
            # Its memory is free only once its threads have let go of it.
            await asyncio.wait([answering])
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()
        # A failed task and this frame would hold each other, and so the body, until the next full collection.
        del answering
