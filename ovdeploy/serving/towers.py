"""Serves the text tower of an image and text model, which is loaded when a request first needs it."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.serving.items import starts_as_image
from ovdeploy.signature import Array
from ovdeploy.tasks.answers import embedder_of

if TYPE_CHECKING:
    from ovdeploy.serving.models import ServedModel

# The vectors of so many lists of candidates are kept, since a client asks with the same ones again.
_KEPT_LISTS = 8


class TextTower:
    """A served model's text tower, which has a queue of its own.

    Args:
        load: Compiles the tower. It is called once, in another thread.
    """

    def __init__(self, load: Callable[[], ServedModel]) -> None:
        self._load = load
        self._loading = threading.Lock()
        self._model: ServedModel | None = None
        self._kept = OrderedDict[tuple[str, ...], Array]()

    def close(self) -> None:
        with self._loading:
            if self._model:
                self._model.close()

    async def model(self) -> ServedModel:
        """Return the tower as a served model."""
        return self._model or await asyncio.to_thread(self._loaded)

    def _loaded(self) -> ServedModel:
        with self._loading:
            self._model = self._model or self._load()
            return self._model

    async def vectors(self, candidates: tuple[str, ...]) -> Array:
        """Return a row for each candidate."""
        if not all(map(str.strip, candidates)):
            raise InputError("A candidate is empty.")
        if candidates not in self._kept:
            model = await self.model()
            embedder = embedder_of(model.task)
            with model.admitted():
                items = await model.items_from(candidates)
                rows = await model.each(items, lambda _, outputs: embedder.embedding(outputs))
            self._kept[candidates] = np.stack(rows)
        self._kept.move_to_end(candidates)
        while len(self._kept) > _KEPT_LISTS:
            self._kept.popitem(last=False)
        return self._kept[candidates]


async def tower_for(model: ServedModel, values: Sequence[Any]) -> ServedModel:
    """Return the model that embeds these values of a request: the text tower for texts, if there is one."""
    if model.text_tower is None:
        return model
    are_images = set(map(starts_as_image, values))
    if len(are_images) > 1:
        raise InputError("The request has both texts and images. Send each kind in a request of its own.")
    return model if True in are_images else await model.text_tower.model()
