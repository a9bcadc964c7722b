"""Runs the float model once over the calibration samples, and keeps the statistics from which ranges are chosen."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Array, Signature, Tensors

# Of each activation, so many rows are kept, and more where that would be too few values.
_ROWS = 256
_VALUES = 16384
# No sample counts for more than this multiple of the median sample's energy.
_MAX_ENERGY_RATIO = 4
# The most memory in which activations wait to be read a second time.
_MOST_HELD_BYTES = 256 << 20

# A node's name, one of its outputs, and that output's channel axis, if it is known.
Activation = tuple[str, int, int | None]


@dataclass(frozen=True)
class Statistics:
    """A summary of one activation. Its arrays have the samples on their first axis, and any channels on their last.

    Attributes:
        lows: The least value.
        highs: The greatest value.
        means: The mean value.
        squares: The mean squared value.
        rows: A few of each sample's pixels or tokens, drawn at random.
        counts: How many pixels or tokens each sample has.
        pixels: The fewest that one item of a batch had.
    """

    lows: Array
    highs: Array
    means: Array
    squares: Array
    rows: Array
    counts: Array
    pixels: int

    @functools.cached_property
    def shares(self) -> Array:
        """The weight of each sample in the statistics, from 0 to 1.

        It is 1 unless the sample's values are far larger than most samples', in which case it would drown them out.
        """
        energies = self.squares.sum(1)
        most = _MAX_ENERGY_RATIO * np.median(energies)
        return np.asarray(most / np.maximum(energies, most) if most else np.ones(len(energies)))

    @functools.cached_property
    def mean(self) -> Array:
        """Each channel's mean over all samples."""
        return np.asarray(np.average(self.means, 0, self.counts * self.shares))

    @functools.cached_property
    def variance(self) -> Array:
        """Each channel's variance over all samples."""
        variance = np.average(self.squares, 0, self.counts * self.shares) - self.mean**2
        # Without the upper bound, rounding in the sums would pass for a constant channel's signal.
        return np.asarray(variance.clip(0, np.square(self.highs.max(0) - self.lows.min(0), dtype=np.float64) / 4))

    def clipping(self, low: Array, high: Array) -> Array:
        """Return the mean squared error from clipping each channel to `low` and `high`, by sample and channel.

        It is estimated from the few rows that were kept. Those may miss a rare extreme, so it is never less than what
        the sample's least and greatest values alone would add.
        """
        drawn = np.square(self.rows - self.rows.clip(low.astype(np.float32), high.astype(np.float32))).mean(1)
        extremes = np.square(np.maximum(self.highs - high, 0)) + np.square(np.maximum(low - self.lows, 0))
        return np.asarray(np.maximum(drawn, extremes / self.counts[:, None]) * self.shares[:, None])


def feeds_of(data: Indexed, signature: Signature) -> Iterator[Tensors]:
    """Return the model's inputs for each sample alone, so that none is padded to another's length.

    A model with a fixed batch size gets full batches of real samples.
    """
    size = signature.fixed_batch or 1
    if size == 1:
        return (sample.inputs for sample in data)
    return (stack([data[(start + row) % len(data)] for row in range(size)]) for start in range(0, len(data), size))


def activations_of(
    model: ov.Model, signature: Signature, data: Indexed, wanted: Sequence[Activation], title: str
) -> Iterator[tuple[Tensors, list[Array]]]:
    """Run the graph on the samples, and yield each run's inputs together with the values of the `wanted` activations.

    The values are a list in the order of `wanted`. `title` labels the progress bar.
    """
    model = model.clone()
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    exposed = ov.Model([nodes[name].output(index) for name, index, _ in wanted], model.get_parameters(), "statistics")
    engine = Engine.of_any_outputs(exposed, signature, Settings(mode="throughput"))
    waiting = deque[Tensors]()

    def feeds() -> Iterator[Tensors]:
        for feed in feeds_of(data, signature):
            waiting.append(feed)
            yield feed

    for outputs in journal.track(engine.map(feeds()), title, -(-len(data) // (signature.fixed_batch or 1))):
        yield waiting.popleft(), list(outputs.values())


def rows_of(values: Array, axis: int | None, feed: Tensors) -> Array:
    """Return an activation as a matrix with a row for each pixel or token, and a column for each channel along `axis`.

    Tokens that the `attention_mask` in the model's inputs `feed` marks as padding are left out. If `axis` is None, all
    values go into one column.
    """
    mask = feed.get("attention_mask")
    if mask is not None and values.ndim == 3 and axis != 1 and values.shape[:2] == mask.shape and not mask.all():
        values = values[mask != 0]
        axis = None if axis is None else 1
    return values.reshape(-1, 1) if axis is None else np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


class SecondReading:
    """Gives some activations of the first samples once more. Those that fit in memory are not computed again.

    Args:
        model: The float graph.
        signature: The graph's inputs and outputs.
        data: The samples.
        wanted: The activations of the first reading. Running the same graph again gives the very same values.
        needed: Those of them that are read a second time.
    """

    def __init__(
        self,
        model: ov.Model,
        signature: Signature,
        data: Indexed,
        wanted: Sequence[Activation],
        needed: Collection[Activation],
    ) -> None:
        self._run = functools.partial(activations_of, model, signature, wanted=wanted, title="Fitting the weights")
        self._batch = signature.fixed_batch or 1
        self._data = data
        self._wanted = wanted
        self._needed = needed
        self._held = deque[tuple[Tensors, dict[Activation, Array]]]()
        self._bytes_offered = 0

    def hold(self, feed: Tensors, outputs: Sequence[Array]) -> None:
        """Hold the next run of the first reading, if there is room."""
        values = self._needed_of(outputs)
        self._bytes_offered += sum(array.nbytes for array in values.values())
        if self._bytes_offered <= _MOST_HELD_BYTES:
            self._held.append((feed, values))

    def release(self) -> None:
        """Free the memory of the runs that are held."""
        self._held.clear()

    def runs(self, samples: int) -> Iterator[tuple[Tensors, dict[Activation, Array]]]:
        """Yield the inputs and the needed activations of each run that it takes to cover the first `samples`."""
        count = -(-samples // self._batch)
        held = min(len(self._held), count)
        for _ in range(held):
            yield self._held.popleft()
        self.release()
        if held < count:
            # A last batch is filled up from the first samples, as in the first reading.
            rest = [index % len(self._data) for index in range(held * self._batch, count * self._batch)]
            yield from ((feed, self._needed_of(outputs)) for feed, outputs in self._run(self._data.subset(rest)))

    def _needed_of(self, outputs: Sequence[Array]) -> dict[Activation, Array]:
        return {key: values for key, values in zip(self._wanted, outputs, strict=True) if key in self._needed}


def collect(
    model: ov.Model,
    signature: Signature,
    data: Indexed,
    wanted: Sequence[Activation],
    second: SecondReading | None = None,
) -> dict[Activation, Statistics]:
    """Run the graph on the samples, and return the statistics of each wanted activation. `second` is shown each run."""
    if not wanted:
        return {}
    rng = np.random.default_rng(0)
    found = {activation: list[tuple[Array, ...]]() for activation in wanted}
    count = -(-len(data) // (signature.fixed_batch or 1))
    for feed, outputs in activations_of(model, signature, data, wanted, f"Calibrating on {len(data)} samples"):
        if second:
            second.hold(feed, outputs)
        for activation, values in zip(wanted, outputs, strict=True):
            rows = rows_of(values, activation[2], feed)
            drawn = -(-max(_ROWS, _VALUES // rows.shape[1]) // count)
            found[activation].append(_summary(rows, rng.random(drawn)))
    return {key: _joined(found.pop(key), signature.fixed_batch or 1) for key in wanted}


def _joined(summaries: list[tuple[Array, ...]], batch: int) -> Statistics:
    """Stack the summaries of all feeds into one activation's statistics."""
    lows, highs, means, squares, rows, counts = map(np.array, zip(*summaries, strict=True))
    return Statistics(
        lows=lows,
        highs=highs,
        means=means,
        squares=squares,
        rows=rows,
        counts=counts,
        pixels=int(counts.min()) // batch,
    )


def _summary(rows: Array, places: Array) -> tuple[Array, ...]:
    """Return the minimum, maximum, mean and mean square of each column of `rows`, a few of the rows, and their count.

    `places` are random numbers from 0 to 1 that choose the rows to keep.
    """
    rows = rows if len(rows) else np.zeros((1, rows.shape[1]), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.einsum("ij,ij->j", rows, rows)
        if not np.isfinite(squares).all():
            # As where attention masks scores with -inf, or with the lowest float.
            rows = np.where(np.abs(rows) < 1e15, rows, 0)
            squares = np.einsum("ij,ij->j", rows, rows)
    sums = np.einsum("ij->j", rows)
    drawn = rows[(places * len(rows)).astype(int)]
    means, squares = (total.astype(np.float64) / len(rows) for total in (sums, squares))
    return rows.min(0), rows.max(0), means, squares, drawn, np.array(len(rows))
