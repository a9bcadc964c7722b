"""Keeps the masks and images of many predictions without holding them all in memory."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from typing import IO, Any

import numpy as np

from ovdeploy.tasks.prediction import Prediction

MEMORY_BYTES = 8 << 20
_ALIGNMENT = 64


class PixelStore(contextlib.ExitStack):
    """Beyond the first few megabytes, arrays go to a temporary file, and come back mapped from it."""

    def __init__(self, *, keeps_pixels: bool) -> None:
        super().__init__()
        self._keeps_pixels, self._held, self._predictions = keeps_pixels, 0, list[Prediction]()
        self._file: IO[bytes] | None = None
        # The prediction's position and field; then the array's shape, type and place in the file.
        self._written: list[tuple[int, str, tuple[Any, Any, int]]] = []

    def add(self, prediction: Prediction) -> None:
        gone: dict[str, Any] = {}
        for name, array in vars(prediction).items():
            if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.size:
                continue
            self._held += array.nbytes
            if self._keeps_pixels and self._held <= MEMORY_BYTES:
                continue
            gone[name] = None
            if self._keeps_pixels:
                file = self._file = self._file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._written.append((len(self._predictions), name, (array.shape, array.dtype, file.tell())))
                file.writelines([np.ascontiguousarray(array).data, bytes(-array.nbytes % _ALIGNMENT)])
        self._predictions.append(dataclasses.replace(prediction, **gone) if gone else prediction)

    def predictions(self) -> tuple[Prediction, ...]:
        """The mapping outlives this store, and the file goes with the last array."""
        found = list(self._predictions)
        if self._file:
            self._file.flush()
            mapped = np.memmap(self._file, np.uint8, "r+")
            for position, name, (shape, dtype, offset) in self._written:
                field: dict[str, Any] = {name: np.ndarray(shape, dtype, mapped, offset)}
                found[position] = dataclasses.replace(found[position], **field)
        return tuple(found)
