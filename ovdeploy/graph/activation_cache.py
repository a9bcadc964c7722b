"""Keeps the activations of many samples, in memory up to a limit and in files beyond it."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

import numpy as np

from ovdeploy.graph.blocks import TensorId
from ovdeploy.signature import Array

# What Python needs to hold one array, beside its values. It decides how many small ones fit, such as shapes.
_ARRAY_OVERHEAD = 256


class ActivationCache:
    """Holds one array for each tensor and sample. The arrays of a tensor may differ in shape.

    Args:
        folder: An empty folder for the arrays that do not fit in memory. The caller removes it afterwards.
        memory_bytes: The most memory that the arrays may take together.
    """

    def __init__(self, folder: Path, memory_bytes: int) -> None:
        self._folder = folder
        self._free_bytes = memory_bytes
        self._in_memory: dict[TensorId, dict[int, Array]] = {}

    def put(self, tensor: TensorId, sample: int, array: Array) -> None:
        """Store a copy of a tensor's array for one sample: in memory if there is room, and otherwise in a file.

        To replace arrays that are stored already, call `drop` first.
        """
        if _footprint(array) <= self._free_bytes:
            self._in_memory.setdefault(tensor, {})[sample] = array.copy()
            self._free_bytes -= _footprint(array)
        else:
            self._folder_of(tensor).mkdir(exist_ok=True)
            np.save(self._file_of(tensor, sample), array, allow_pickle=False)

    def get(self, tensor: TensorId, sample: int) -> Array:
        """Return one sample's array, which the caller must not change."""
        array: Array | None = self._in_memory.get(tensor, {}).get(sample)
        if array is None:
            array = np.load(self._file_of(tensor, sample))
        return array

    def drop(self, tensor: TensorId) -> None:
        """Forget a tensor's arrays for all samples, and free their memory and files."""
        self._free_bytes += sum(map(_footprint, self._in_memory.pop(tensor, {}).values()))
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder_of(tensor))

    def _folder_of(self, tensor: TensorId) -> Path:
        place, index = tensor
        return self._folder / f"{place}-{index}"

    def _file_of(self, tensor: TensorId, sample: int) -> Path:
        return self._folder_of(tensor) / f"{sample}.npy"


def _footprint(array: Array) -> int:
    """Return the bytes that an array takes in memory."""
    return array.nbytes + _ARRAY_OVERHEAD
