"""Estimates a request's work and memory before it is done, and divides it into parts that are quickly done."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from ovdeploy.serving.items import SizedImage
from ovdeploy.signature import Signature, Tensors

# So many characters or numbers are encoded in about the time that it takes to hand them to a thread and back.
QUICK_LENGTH = 1000
# So many make about one batch.
SHORT_LENGTH = 4000
# What a tokenizer needs for a character, which may be a token.
BYTES_PER_CHARACTER = 200
# An item takes as long as so many more characters.
_ITEM_LENGTH = 100
# So many characters are encoded together.
_PART_LENGTH = 32_000
# Four usual files make a short request, or one of so many pixels or bytes.
_SHORT_FILES = 4
_SHORT_PIXELS = 4_000_000
_SHORT_BYTES = 1_000_000


def length_of(item: Any) -> int:
    """Return the work of encoding a text, a pair of texts or a row, in characters."""
    if isinstance(item, tuple):
        return _ITEM_LENGTH + sum(map(len, item))
    return _ITEM_LENGTH + (len(item) if isinstance(item, Sized) else 0)


def parts_of(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield the indices of the items that are encoded together. They are of similar length, to need little padding."""
    part: list[int] = []
    filled = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if part and filled + lengths[index] > _PART_LENGTH:
            yield part
            part = []
            filled = 0
        part.append(index)
        filled += lengths[index]
    if part:
        yield part


def work_of_file(file: bytes | SizedImage) -> float:
    """Return a file's work, as a multiple of a short request's."""
    own = file.pixels / _SHORT_PIXELS if isinstance(file, SizedImage) else len(file) / _SHORT_BYTES
    return max(own, 1 / _SHORT_FILES)


def bytes_to_decode(file: bytes | SizedImage) -> int:
    return file.bytes_to_decode if isinstance(file, SizedImage) else len(file)


def bytes_to_hear(seconds: float, rate: int) -> int:
    """Return the memory for a clip's float samples, and for their overlapping windows."""
    return round(seconds * rate) * 4 * 3


def bytes_of(calls: Iterable[Tensors]) -> int:
    return sum(array.nbytes for call in calls for array in call.values())


def bytes_of_outputs(signature: Signature, inputs: Tensors) -> int:
    """Return about how large the outputs will be, taking each free axis to be as long as the first input's."""
    first = signature.inputs[0]
    shape = inputs[first.name].shape
    free = math.prod(size for size, own in zip(shape, first.shape, strict=False) if own is None)
    return sum(free * math.prod(filter(None, spec.shape)) * np.dtype(spec.dtype).itemsize for spec in signature.outputs)
