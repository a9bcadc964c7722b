"""Keeps the masks and images of many predictions without holding them all in memory."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from typing import IO, Any

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.prediction import Prediction

MEMORY_BYTES = 8 << 20
_ALIGNMENT = 64


class PixelStore(contextlib.ExitStack):
    """Collects predictions, and moves their masks and images to a temporary file beyond the first few megabytes.

    Without `keeps_pixels`, those arrays are dropped instead.
    """

    def __init__(self, *, keeps_pixels: bool) -> None:
        super().__init__()
        self._keeps_pixels = keeps_pixels
        self._held = 0
        self._predictions: list[Prediction] = []
        self._file: IO[bytes] | None = None
        # The prediction's position and field; then the array's shape, type and place in the file.
        self._written: list[tuple[int, str, tuple[Any, Any, int]]] = []

    def add(self, prediction: Prediction) -> None:
        """Keep one more prediction."""
        gone: dict[str, Any] = {}
        for name, array in vars(prediction).items():
            if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.size:
                continue
            self._held += array.nbytes
            if self._keeps_pixels and self._held <= MEMORY_BYTES:
                continue
            gone[name] = None
            if self._keeps_pixels:
                self._write(name, array)
        self._predictions.append(dataclasses.replace(prediction, **gone) if gone else prediction)

    def _write(self, name: str, array: Array) -> None:
        """Append to the file the array in the field `name` of the prediction that is being added."""
        if self._file is None:
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._written.append((len(self._predictions), name, (array.shape, array.dtype, self._file.tell())))
        padding = bytes(-array.nbytes % _ALIGNMENT)
        self._file.writelines([np.ascontiguousarray(array).data, padding])

    def predictions(self) -> tuple[Prediction, ...]:
        """Return all the predictions, with the arrays that went to the file mapped back from it.

        The mapping outlives this store, and the file goes with the last array.
        """
        found = list(self._predictions)
        if self._file:
            self._file.flush()
            mapped = np.memmap(self._file, np.uint8, "r+")
            for position, name, (shape, dtype, offset) in self._written:
                field: dict[str, Any] = {name: np.ndarray(shape, dtype, mapped, offset)}
                found[position] = dataclasses.replace(found[position], **field)
        return tuple(found)
