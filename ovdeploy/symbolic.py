"""Builds parts of an OpenVINO graph from NumPy-like expressions on `Symbol` objects, such as `x[:, 0] * 2`.

The operators of OpenVINO's own nodes would make every Python number a 64-bit constant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops

# The end of a slice that runs to the end of its axis.
_END = 2**31 - 1


def _operator(make: Callable[..., ov.Node], *, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    """Return an operator method for `Symbol`, such as `__add__`, that adds the two-input node which `make` builds.

    With `reflected`, the two operands change places, as `__rsub__` needs.
    """

    def method(self: Symbol, other: Any) -> Symbol:
        ports = self.port, symbol(other, self.dtype).port
        return Symbol(make(*(ports[::-1] if reflected else ports)))

    return method


class Symbol:
    """A tensor in an OpenVINO graph that is being built, which can be used much like a NumPy array.

    An operation such as `x + 1` computes nothing: it adds a node to the graph, and returns a Symbol for its output. A
    number or array in the operation becomes a constant of this tensor's type.
    """

    # So that an array on the left leaves the operation to this class.
    __array_ufunc__ = None

    def __init__(self, source: ov.Node | ov.Output) -> None:
        self.port: ov.Output = source.output(0) if isinstance(source, ov.Node) else source

    __add__ = __radd__ = _operator(ops.add)
    __mul__ = __rmul__ = _operator(ops.multiply)
    __sub__ = _operator(ops.subtract)
    __rsub__ = _operator(ops.subtract, reflected=True)
    __truediv__ = _operator(ops.divide)
    __rtruediv__ = _operator(ops.divide, reflected=True)
    __lt__ = _operator(ops.less)
    __le__ = _operator(ops.less_equal)
    __gt__ = _operator(ops.greater)
    __ge__ = _operator(ops.greater_equal)
    __and__ = _operator(ops.logical_and)
    __or__ = _operator(ops.logical_or)
    equals = _operator(ops.equal)
    differs = _operator(ops.not_equal)
    at_least = _operator(ops.maximum)
    at_most = _operator(ops.minimum)

    def __neg__(self) -> Symbol:
        return self.apply(ops.negative)

    def __invert__(self) -> Symbol:
        return self.apply(ops.logical_not)

    def __floordiv__(self, other: Any) -> Symbol:
        """Return a symbol for `self // other`, where both are whole numbers that are stored as floats."""
        # The half keeps an exact quotient from being rounded to just under it.
        quotient: Symbol = (self + 0.5) / other
        return quotient.floor()

    def __getitem__(self, key: Any) -> Symbol:
        """Return a symbol for `self[key]`, as in NumPy. `key` may hold integers, symbols, slices and None for a new
        axis.

        `...` is not supported, nor is a negative step.
        """
        result = self
        axis = 0
        for part in key if isinstance(key, tuple) else (key,):
            if part is None:
                result = result.apply(ops.unsqueeze, _ints(axis))
            elif not isinstance(part, slice):
                result = result.take(part, axis)
                continue
            elif part != slice(None):
                stop = _END if part.stop is None else part.stop
                result = result.apply(ops.slice, *map(_ints, (part.start or 0, stop, part.step or 1, axis)))
            axis += 1
        return result

    @property
    def dtype(self) -> Any:
        return self.port.get_element_type().to_dtype()

    @property
    def ndim(self) -> int:
        return len(self.port.get_partial_shape())

    def fixed_size(self, axis: int) -> int | None:
        """Return the length of an axis, or None if it is known only when the graph runs."""
        size = self.port.get_partial_shape()[axis % self.ndim]
        return size.get_length() if size.is_static else None

    def size(self, axis: int) -> Symbol:
        """Return a float32 symbol that gives the length of `axis` when the graph runs."""
        return self.apply(ops.shape_of).take(axis, 0).astype(np.float32)

    def apply(self, make: Callable[..., ov.Node], *operands: Any, **attributes: Any) -> Symbol:
        """Add the node that `make` builds from this tensor and the operands, and return its output."""
        return Symbol(make(self.port, *(x.port if isinstance(x, Symbol) else x for x in operands), **attributes))

    def astype(self, dtype: Any) -> Symbol:
        return self if self.dtype == dtype else self.apply(ops.convert, dtype)

    def take(self, indices: Any, axis: int = 0, batch_dims: int = 0) -> Symbol:
        """Return the entries at these indices along an axis."""
        return self.apply(ops.gather, symbol(indices, np.int64), np.int64(axis), batch_dims)

    def reshape(self, *sizes: Any) -> Symbol:
        """Return the tensor in another shape. A size of 0 keeps that axis as it is."""
        return self.apply(ops.reshape, _ints(*sizes), True)

    def transpose(self, *axes: int) -> Symbol:
        return self.apply(ops.transpose, _ints(*axes))

    def sum(self, axis: int, *, keepdims: bool = False) -> Symbol:
        return self.apply(ops.reduce_sum, _ints(axis), keepdims)

    def max(self, axis: int, *, keepdims: bool = False) -> Symbol:
        return self.apply(ops.reduce_max, _ints(axis), keepdims)

    def count(self, axis: int) -> Symbol:
        """Return how many values are true along an axis."""
        return self.astype(np.int32).sum(axis).astype(np.int64)

    def top(self, count: Any, axis: int) -> tuple[Symbol, Symbol]:
        """Return the `count` largest values along an axis in order, and their indices. Of equal ones the first wins."""
        node = ops.topk(self.port, symbol(count, np.int64).port, axis % self.ndim, "max", "value", "i64", stable=True)
        return Symbol(node.output(0)), Symbol(node.output(1))

    def argmax(self, axis: int) -> Symbol:
        return self.top(1, axis)[1].apply(ops.squeeze, _ints(axis))

    def floor(self) -> Symbol:
        return self.apply(ops.floor)

    def round(self, ties: str = "half_to_even") -> Symbol:
        return self.apply(ops.round, ties)

    def clip(self, low: float, high: float) -> Symbol:
        return self.apply(ops.clamp, low, high)


Symbols = dict[str, Symbol]


def symbol(value: Any, dtype: Any = np.float32) -> Symbol:
    """Return a number, an array or a symbol as a symbol of this type."""
    return value.astype(dtype) if isinstance(value, Symbol) else Symbol(ops.constant(np.asarray(value, dtype)))


def where(condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
    """Take each element from `chosen` where the condition is true, and from `otherwise` elsewhere."""
    dtype = next((side.dtype for side in (chosen, otherwise) if isinstance(side, Symbol)), np.float32)
    return condition.apply(ops.select, symbol(chosen, dtype), symbol(otherwise, dtype))


def concatenate(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    return Symbol(ops.concat([part.port for part in parts], axis))


def vector(*numbers: Any, dtype: Any = np.float32) -> Symbol:
    """Return a vector of these numbers, of which any may be a symbol."""
    if any(isinstance(number, Symbol) for number in numbers):
        return concatenate([symbol(number, dtype)[None] for number in numbers])
    return symbol(numbers, dtype)


def arange(count: Any) -> Symbol:
    """Return the numbers from 0 to `count - 1` as floats."""
    if not isinstance(count, Symbol):
        return symbol(np.arange(count))
    return Symbol(ops.range(np.int64(0), count.astype(np.int64).port, np.int64(1), "i64")).astype(np.float32)


def _ints(*numbers: Any) -> Symbol:
    return vector(*numbers, dtype=np.int64)
