"""Makes check inputs with other values for what steers a model: lengths, masks, offsets, ids and switches."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np

from ovdeploy.exporting.reference import Case, Extreme, Reference, are_offsets, is_mask
from ovdeploy.signature import Array, Tensors

# An integer may be a count, of steps or of elements to allocate.
_LARGEST_THRESHOLD = 10_000


def integer_cases(reference: Reference, example: Tensors, thresholds: Collection[int] | None = None) -> Iterator[Case]:
    """Yield check cases that each give one integer or mask input of the example other values.

    Values on which the original model fails are left out. `thresholds` holds the integers that the model's Python code
    compares its inputs with, and values around each are tried too. It is None if that code reads no input values.
    """
    sizes = {size for array in example.values() for size in array.shape}
    for name, array in example.items():
        variants: list[tuple[str, Array, Extreme | None]] = []
        if is_mask(array) and (array.dtype.kind != "f" or len(example) > 1):
            variants += [(told, mask, None) for told, mask in _masks(array, reference, left=thresholds is not None)]
        elif array.dtype == bool:
            variants.append(("negated", ~array, None))
        elif array.dtype.kind in "iu" and array.size:
            variants += _numbers(name, array, sizes, reference)
            limits = np.iinfo(array.dtype)
            near = {t + step for t in thresholds or () for step in (-1, 0, 1) if abs(t) <= _LARGEST_THRESHOLD}
            if thresholds is not None:
                near |= {int(array.max()) + 1, 2 * int(array.max()) + 3}
            variants += [
                (f"at {v}", np.full_like(array, v), None) for v in sorted(near) if limits.min <= v <= limits.max
            ]
        seen = {array.tobytes()}
        for told, values, extreme in variants:
            if values.tobytes() not in seen:
                seen.add(values.tobytes())
                case = reference.case(f"the example with '{name}' {told}", example | {name: np.asarray(values)})
                if case:
                    yield dataclasses.replace(case, extreme=extreme)


def _masks(like: Array, reference: Reference, *, left: bool) -> Iterator[tuple[str, Array]]:
    """Yield a description and a mask in the shape of `like`, for each of several patterns of padding.

    Models differ in whether 0 or 1 marks padding, so the first value of each row of `like` is taken to mark a real
    token. With `left`, a mask that is padded at the start is yielded too.
    """
    kept = like[..., :1].astype(bool)
    steps = np.arange(like.shape[-1])
    lengths = reference.rng.integers(1, max(len(steps), 2), kept.shape)
    patterns = {
        "without padding": np.ones(like.shape, bool),
        "padded at the end": steps < lengths,
        "with gaps": (reference.rng.random(like.shape) < 0.5) | (steps == 0),
    }
    if left:
        patterns["padded at the start"] = steps >= lengths
    for told, pattern in patterns.items():
        yield told, (pattern == kept).astype(like.dtype)


def _numbers(
    name: str, like: Array, sizes: Collection[int], reference: Reference
) -> Iterator[tuple[str, Array, Extreme | None]]:
    least = int(like.min())
    most = int(like.max())
    low = min(least, 1)
    # A length or an offset goes up to the size of some axis, and torch does not always check that.
    high = min(min((size for size in sizes if size >= max(most, 2)), default=most + 1), np.iinfo(like.dtype).max)
    if like.ndim < 2:
        first = like[:1] if are_offsets(like) and like.size > 1 else like.ravel()[:0]
        for value in dict.fromkeys((low, (low + high) // 2, high - 1, high)):
            values = np.full_like(like, value)
            values.flat[: first.size] = first
            yield f"at {value}", values, None
        for _ in range(2):
            values = reference.between(like, low, high)
            yield f"from {low} to {high}", values, None
        if not are_offsets(like):
            yield "in another order", np.flip(values), None
    elif low < least:
        yield f"from {low} to {most}", reference.between(like, low, most), None
    if least > 0:
        yield "ending in 0", _with_last(like, 0), Extreme((name,), axis=None, value=0, usual=1)
    if like.dtype.kind == "i" and least >= 0:
        # Division rounds these differently in some exporters. Odd values show it.
        below_zero = Extreme((name,), axis=None, value=-1, usual=0)
        yield "ending in -1", _with_last(like, -1), below_zero
        yield "negative", -like - 1, below_zero


def _with_last(like: Array, value: int) -> Array:
    values = like.copy()
    values.flat[-1] = value
    return values
