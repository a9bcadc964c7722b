"""Checks of an image model's output beside its metric, such as for a colour cast, and ways to keep images small."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.image_form import ImageForm
from ovdeploy.tasks.metrics import Check, Parts
from ovdeploy.tasks.samples import Sample

# A colour is judged in blocks with sides of so many pixels.
_BLOCK = 8
# It is right in a block whose mean is within ten of 255 levels.
_VISIBLE_CAST = 10 / 255
# Of a large output, a grid of tiles stands for the float model's image, so that a thousand of them fit in memory.
# These are a tile's side in pixels, and the grid's side in tiles.
_TILE = 64
_TILES = 8


def colour_check(
    form: ImageForm,
    pair: Callable[[Tensors, Sample], tuple[Array, Array]],
    baseline_problem: Callable[[Sequence[Array]], str | None] | None = None,
) -> Check:
    """Return a `Check` that scores each colour channel by the share of its 8×8 blocks whose mean is near the target's.

    It catches a colour cast, which SSIM and PSNR hardly show. `pair` gives a sample's output image and its target.
    `baseline_problem` may say, from the float model's records, why its score cannot be trusted.
    """

    def record(outputs: Tensors, sample: Sample, _: Any) -> Array:
        """Return, for each channel, the share of right blocks, the squared error, and the target's two moments."""
        image, target = pair(outputs, sample)
        errors = image - target
        rows = (np.abs(_block_means(errors)) < _VISIBLE_CAST, np.square(errors), target, np.square(target))
        return np.stack([row.reshape(len(row), -1).mean(1, np.float64) for row in rows])

    def parts(records: Sequence[Array]) -> Parts:
        shares = np.stack([record[0] for record in records])
        return Parts.of_columns(shares, np.ones_like(shares))

    colours = form.in_model_order(np.array(["red", "green", "blue"]))
    return Check(
        lambda index: "the output" if form.shape[0] == 1 else f"the {colours[index]} channel",
        "share of correct levels",
        record,
        parts,
        baseline_problem,
        is_of_classes=False,
    )


def flat_map_problem(records: Sequence[Array]) -> str | None:
    """Return a message if the float model's depths are no better than a flat map, by `colour_check`'s records."""
    _, errors, means, squares = np.stack(records, 1)
    # A fit is never worse than a flat map.
    if not np.median(errors / np.maximum(squares - means**2, 1e-12)) > 0.9:
        return None
    return (
        f"The model's depths are no closer to the targets than a flat map, on {len(records):,} samples. Check "
        "that each target belongs to its image, and the preprocessing (--mean, --std)."
    )


def flat_colour_problem(records: Sequence[Array]) -> str | None:
    """Return a message if the float model's images are no better than one flat colour, by `colour_check`'s records."""
    _, errors, means, squares = np.stack(records, 1)
    error = errors.mean()
    guess = max((squares.mean(0) - means.mean(0) ** 2).mean(), 1e-10)
    if not error >= guess:
        return None
    return (
        f"The model has a PSNR of {-10 * math.log10(error):.1f} dB on {len(records):,} samples, and one flat "
        f"colour would have {-10 * math.log10(guess):.1f}. Likely causes: the output has another range "
        "(--output-range), the preprocessing is not that of training (--mean, --std), or the pairs do not match."
    )


def value_spread(values: Array) -> float:
    """Return the range of the finite values; if that is zero, their size; and if that is zero too, 1."""
    finite = values[np.isfinite(values)]
    return (float(np.ptp(finite)) or float(np.abs(finite).max()) or 1.0) if finite.size else 1.0


def compact(values: Array) -> Array:
    """Return the values as finite float16 numbers, to keep many images in memory."""
    return np.nan_to_num(values).clip(-6e4, 6e4).astype(np.float16)


def tiles_of(planes: Array) -> Array:
    """Cut an image into tiles, and return them as [channels, tile rows, tile columns, height, width].

    A side of up to 512 pixels stays whole. Of a longer one only eight evenly spaced tiles are kept, to save memory.
    """
    rows, columns = (
        np.linspace(0, size - _TILE, _TILES).astype(int)[:, None] + np.arange(_TILE)
        if size > _TILE * _TILES
        else np.arange(size)[None]
        for size in planes.shape[1:]
    )
    return planes.take(rows, 1).take(columns, 3).swapaxes(2, 3)


def _block_means(values: Array) -> Array:
    """Return the mean of each small block of pixels."""
    for axis in (-2, -1):
        starts = np.arange(0, max(values.shape[axis] - _BLOCK + 1, 1), _BLOCK)
        counts = np.diff(starts, append=values.shape[axis]).astype(np.float32)
        values = np.add.reduceat(values, starts, axis) / (counts[:, None] if axis == -2 else counts)
    return values
