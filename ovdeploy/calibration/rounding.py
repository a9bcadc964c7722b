"""Rounds a layer's weights so that their errors cancel in its output, as in GPTQ (Frantar et al., 2023).

Each weight's error is passed on to the weights not yet rounded, by how their inputs go together with its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import ThreadpoolController

from ovdeploy.calibration.statistics import Activation, SecondReading, Statistics, rows_of
from ovdeploy.calibration.weights import Weights
from ovdeploy.signature import Array

# Errors are passed on only within blocks of so many inputs, which keeps the cost in step with the layer's size.
_BLOCK = 384
# Within a block, so many inputs take the earlier errors in one matrix product.
_AT_ONCE = 32
# A covariance is estimated from about so many pixels or tokens...
ROWS = 3072
# ...of at least so many samples.
_LEAST_SAMPLES = 24
# This share of the mean variance is added to each input's, which keeps the matrix invertible.
_DAMPING = 0.01


@dataclass(frozen=True)
class Covariance:
    """The covariance of a layer's inputs, kept only within blocks of neighbouring inputs.

    Attributes:
        blocks: For each block, the sums of the products of its inputs.
        rows: The number of pixels or tokens that were summed.
    """

    blocks: list[Array]
    rows: int


def measure_covariances(
    reading: SecondReading,
    samples: int,
    layers: Sequence[tuple[Weights, Activation]],
    statistics: Mapping[Activation, Statistics],
) -> dict[str, Covariance]:
    """Return the covariance of each layer's inputs, on as many of the `samples` of `reading` as that takes."""
    readers = {(source, weights.kernel): weights for weights, source in layers}
    sources = list(dict.fromkeys(source for source, _ in readers))
    usual = np.median([statistics[source].counts.mean() for source in sources])
    count = min(max(math.ceil(ROWS / usual), _LEAST_SAMPLES), samples)
    rng = np.random.default_rng(0)
    drawn = {key: list[Array]() for key in readers}
    for feed, values in reading.runs(count):
        for (source, kernel), parts in drawn.items():
            mean = statistics[source].mean.astype(np.float32)
            most = -(-ROWS // count)
            if math.prod(kernel) > 1:
                parts.append(_patches(values[source], mean, kernel, most, rng))
            else:
                rows = rows_of(values[source], source[2], feed)
                parts.append(rows[rng.permutation(len(rows))[:most]] - mean)
    with single_threaded():
        found = {
            key: covariance_of(np.nan_to_num(np.concatenate(drawn.pop(key)), posinf=0, neginf=0)) for key in readers
        }
    return {weights.layer: found[source, weights.kernel] for weights, source in layers}


def single_threaded() -> AbstractContextManager[object]:
    """Return a context in which NumPy's BLAS uses one thread, which is faster on matrices this small."""
    return _libraries().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


_libraries = functools.cache(ThreadpoolController)


def _patches(values: Array, mean: Array, kernel: tuple[int, ...], most: int, rng: np.random.Generator) -> Array:
    """Return up to `most` random patches that a filter reads, one to a row, with the channels' means taken out.

    Maps that are smaller than the filter are padded.
    """
    short = [(0, max(size - has, 0)) for size, has in zip(kernel, values.shape[2:], strict=True)]
    values = np.pad(values, [(0, 0), (0, 0), *short]) if np.any(short) else values
    windows = sliding_window_view(values, kernel, tuple(range(2, values.ndim)))
    windows = np.moveaxis(windows, 1, -len(kernel) - 1)
    places = windows.shape[: -len(kernel) - 1]
    chosen = windows[np.unravel_index(rng.permutation(math.prod(places))[:most], places)]
    return np.asarray((chosen.reshape(len(chosen), len(mean), -1) - mean[:, None]).reshape(len(chosen), -1))


def covariance_of(rows: Array) -> Covariance:
    """Return the covariance of a layer's inputs, given one row of them for each pixel or token."""
    parts = np.array_split(rows, -(-rows.shape[1] // _BLOCK), 1)
    return Covariance([part.T @ part for part in parts], len(rows))


def round_together(values: Array, covariance: Covariance, scales: Array, largest: int) -> Array:
    """Return a layer's weights rounded to integers within ±`largest`, so that their errors cancel in its output.

    `values` has a row for each filter and a column for each input, and is already divided by the quantization step.
    `covariance` is that of the layer's inputs before they are divided by `scales`.
    """
    rounded = np.empty_like(values)
    start = 0
    for block in covariance.blocks:
        own = np.arange(start, start + len(block))
        start += len(block)
        matrix = block / np.outer(scales[own], scales[own])
        # The inputs that vary most go first, while the most weights are left to make up for them.
        order = np.argsort(-matrix.diagonal(), kind="stable")
        matrix = matrix[np.ix_(order, order)]
        # Few rows show ties between inputs that are only chance.
        damping = matrix.diagonal() * len(block) / max(covariance.rows, 1) / 4 + _DAMPING * matrix.diagonal().mean()
        matrix[np.diag_indices(len(block))] += damping + 1e-30
        with single_threaded():
            rounded[:, own[order]] = _round_in_turn(values.T[own[order]], matrix, largest).T
    return rounded


def _round_in_turn(columns: Array, matrix: Array, largest: int) -> Array:
    """Return the weights rounded to integers within ±`largest`, one input after another.

    `columns` has one row of weights for each input. Each row is adjusted to make up for the rounding errors of the rows
    before it, by the covariance `matrix` of the inputs.
    """
    upper = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
    # Each column's share of the errors before it. This form needs no inverse (Chee et al., 2023).
    shares = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
    errors = np.zeros_like(columns)
    for start in range(0, len(columns), _AT_ONCE):
        end = min(start + _AT_ONCE, len(columns))
        wanted = columns[start:end] + shares[start:end, :start] @ errors[:start]
        for index in range(start, end):
            nearest = np.rint(wanted[index - start] + shares[index, start:index] @ errors[start:index])
            errors[index] = columns[index] - np.minimum(np.maximum(nearest, -largest), largest)
    return np.asarray(np.rint(columns - errors))
