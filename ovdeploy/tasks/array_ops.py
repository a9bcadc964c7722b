"""The array operations that decoders are written against, once in NumPy and once as nodes of an OpenVINO graph.

Arrays and `Symbol`s already share their operators, indexing, `reshape`, `transpose`, `clip` and `max`. `ArrayOps` holds
the rest. With `NUMPY` a decoder computes its answer, and with `GRAPH` the same code builds the nodes that compute it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from openvino import opset13 as ops

from ovdeploy import symbolic
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.outputs import softmax

# A NumPy array or a `Symbol`, whichever the `ArrayOps` beside it works on.
Operand: TypeAlias = Any


class ArrayOps(Protocol):
    """The operations that NumPy and a graph spell differently. Decoders call it `xp`."""

    def real(self, values: Operand) -> Operand:
        """Convert values to the type that is computed in: float64 in NumPy, and float32 in a graph."""

    def vector(self, *numbers: Any) -> Operand:
        """Return a real vector of these numbers."""

    def arange(self, count: Any) -> Operand:
        """Return the numbers from 0 to `count - 1` as a real vector."""

    def size(self, values: Operand, axis: int) -> Any:
        """Return the length of an axis, as a number to compute with."""

    def fixed_size(self, values: Operand, axis: int) -> int | None:
        """Return the length of an axis, or None if it is known only when the graph runs."""

    def concatenate(self, parts: Sequence[Operand], axis: int) -> Operand:
        """Join arrays along an axis."""

    def equal(self, values: Operand, other: Any) -> Operand:
        """Return where `values` equal `other`."""

    def minimum(self, values: Operand, limit: Any) -> Operand:
        """Lower each value to `limit` where it is larger."""

    def maximum(self, values: Operand, limit: Any) -> Operand:
        """Raise each value to `limit` where it is smaller."""

    def either(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        """Return the whole of `chosen` if the single `condition` is true, and else the whole of `otherwise`."""

    def exp(self, values: Operand) -> Operand:
        """Return e to the power of each value."""

    def sigmoid(self, logits: Operand) -> Operand:
        """Turn each logit into a probability by itself."""

    def softmax(self, logits: Operand) -> Operand:
        """Turn logits into probabilities that sum to 1 along the last axis."""

    def running_count(self, flags: Operand) -> Operand:
        """Return, for each place in a vector of booleans, how many are true up to and including it."""

    def best_in_rows(self, table: Operand) -> tuple[Operand, Operand]:
        """Return each row's largest value, and its column. Of equal values the first wins."""

    def shortlist(self, scores: Operand, threshold: float) -> Any:
        """Return an index into `scores` that keeps every score of `threshold` or more, and perhaps lower ones too.

        NumPy keeps only those that reach it, which spares work. A graph keeps all, so that its shapes stay fixed.
        """

    def best_places(self, scores: Operand, count: Any, threshold: float) -> Operand:
        """Return the places of a vector's `count` best scores, best first. Any below `threshold` may be left out."""

    def row_and_column(self, places: Operand, width: Any) -> tuple[Operand, Operand]:
        """Convert places in a flattened table of this width to rows and columns."""


class _NumpyOps:
    """Computes each operation of `ArrayOps` at once, on NumPy arrays."""

    def real(self, values: Array) -> Array:
        return values.astype(np.float64)

    def vector(self, *numbers: float) -> Array:
        return np.array(numbers, np.float64)

    def arange(self, count: int) -> Array:
        return np.arange(count, dtype=np.float64)

    def size(self, values: Array, axis: int) -> int:
        return int(values.shape[axis])

    def fixed_size(self, values: Array, axis: int) -> int | None:
        return values.shape[axis] if values.ndim else None

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def equal(self, values: Array, other: Any) -> Operand:
        return values == other

    def minimum(self, values: Array, limit: Any) -> Operand:
        return np.minimum(values, limit)

    def maximum(self, values: Array, limit: Any) -> Operand:
        return np.maximum(values, limit)

    def either(self, condition: bool, chosen: Array, otherwise: Array) -> Array:
        return chosen if condition else otherwise

    def exp(self, values: Array) -> Operand:
        return np.exp(values)

    def sigmoid(self, logits: Array) -> Operand:
        # Unlike an exponential, this cannot overflow.
        return (1 + np.tanh(logits / 2)) / 2

    def softmax(self, logits: Array) -> Array:
        return softmax(logits)

    def running_count(self, flags: Array) -> Array:
        return flags.cumsum()

    def best_in_rows(self, table: Array) -> tuple[Array, Array]:
        return table.max(1), table.argmax(1)

    def shortlist(self, scores: Array, threshold: float) -> Array:
        return np.flatnonzero(scores >= threshold)

    def best_places(self, scores: Array, count: int, threshold: float) -> Operand:
        places = self.shortlist(scores, threshold)
        return places[np.argsort(-scores[places], kind="stable")[:count]]

    def row_and_column(self, places: Array, width: int) -> tuple[Array, Array]:
        return np.divmod(places, width)


class _GraphOps:
    """Adds nodes to a graph for each operation of `ArrayOps`."""

    def real(self, values: Symbol) -> Symbol:
        return values.astype(np.float32)

    def vector(self, *numbers: Any) -> Symbol:
        return symbolic.vector(*numbers)

    def arange(self, count: Any) -> Symbol:
        return symbolic.arange(count)

    def size(self, values: Symbol, axis: int) -> int | Symbol:
        return values.fixed_size(axis) or values.size(axis)

    def fixed_size(self, values: Symbol, axis: int) -> int | None:
        return values.fixed_size(axis)

    def concatenate(self, parts: Sequence[Symbol], axis: int) -> Symbol:
        return symbolic.concatenate(parts, axis)

    def equal(self, values: Symbol, other: Any) -> Symbol:
        return values.equals(other)

    def minimum(self, values: Symbol, limit: Any) -> Symbol:
        return values.at_most(limit)

    def maximum(self, values: Symbol, limit: Any) -> Symbol:
        return values.at_least(limit)

    def either(self, condition: Symbol, chosen: Symbol, otherwise: Symbol) -> Symbol:
        return symbolic.where(condition, chosen, otherwise)

    def exp(self, values: Symbol) -> Symbol:
        return values.apply(ops.exp)

    def sigmoid(self, logits: Symbol) -> Symbol:
        return logits.apply(ops.sigmoid)

    def softmax(self, logits: Symbol) -> Symbol:
        return logits.apply(ops.softmax, logits.ndim - 1)

    def running_count(self, flags: Symbol) -> Symbol:
        return self.real(flags).apply(ops.cum_sum, np.int64(0))

    def best_in_rows(self, table: Symbol) -> tuple[Symbol, Symbol]:
        best, columns = table.top(1, 1)
        return best[:, 0], columns[:, 0]

    def shortlist(self, scores: Symbol, threshold: float) -> slice:
        return slice(None)

    def best_places(self, scores: Symbol, count: Any, threshold: float) -> Symbol:
        _, places = scores.top(count, 0)
        return places

    def row_and_column(self, places: Symbol, width: Any) -> tuple[Symbol, Symbol]:
        rows = self.real(places) // width
        return rows, self.real(places) - rows * width


NUMPY: ArrayOps = _NumpyOps()
GRAPH: ArrayOps = _GraphOps()
