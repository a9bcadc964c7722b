"""Logs what a model's Python code does with tensors' sizes in one forward pass.

Tracing keeps only the outcome of such code. So sizes are handed out as numbers that remember how they were computed,
and each comparison or rounding is logged with its formula. The formulas tell at which sizes an outcome changes.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

# A loop would otherwise log one line without end.
_MOST_REPEATS = 16
# A loop would otherwise build formulas too deep to evaluate.
_MOST_DEPTH = 24
_FROZEN = ("branch", "number", "pieces")


@dataclass(frozen=True)
class Place:
    """A line of the model's source code, with the name of the torch module that ran it ("" for the top-level model)."""

    module: str
    file: str
    line: int

    @property
    def in_library(self) -> bool:
        return "site-packages" in self.file or "dist-packages" in self.file

    def __str__(self) -> str:
        where = f"module '{self.module}'" if self.module else "the model's own forward"
        return f"{where} ({Path(self.file).name}, line {self.line})"


class Difference(NamedTuple):
    # A `Kind`, or "loop".
    kind: str
    place: Place


# A place, what happened there, and how often it had happened before.
Key = tuple[Place, str, int]
# "branch", "number" and the count of "pieces" are frozen by tracing; "division" is not.
Kind = Literal["branch", "number", "pieces", "division"]


@dataclass(frozen=True)
class Formula:
    # From the values of `reads`, which may be arrays.
    evaluate: Callable[[Mapping[Key, Any]], Any]
    reads: frozenset[Key] = frozenset()
    depth: int = 0


@dataclass(frozen=True)
class Use:
    kind: Kind
    formula: Formula
    outcome: float


class SizeLog:
    """A log of the sizes that a model's Python read in one forward pass, and of how it compared or rounded them.

    `locate` returns the line that is running, or None where that is not the model's own.
    """

    def __init__(self, locate: Callable[[], Place | None] = lambda: None) -> None:
        self._locate: Callable[[], Place | None] | None = locate
        self._repeats: Counter[tuple[Place, str]] = Counter()
        self.reads: dict[Key, int] = {}
        self.uses: dict[Key, Use] = {}
        # The calls to torch that each loop made.
        self.loops: Counter[Place] = Counter()
        # Rough costs of the pass, in elements: one that grows with the input, and one that does not.
        self.activations = 0
        self.weights = 0

    def close(self) -> None:
        """Stop logging, so that a size which the model kept for later behaves as a plain number."""
        self._locate = None

    def read(self, size: int, place: Place | None) -> int:
        """Log that the model read the tensor size `size` at `place`, and return an equal int that tracks how it is
        used.

        If `place` is None, or has read too many sizes already, nothing is logged and `size` is returned as it is.
        """
        key = self._key(place, "read")
        if key is None:
            return size
        self.reads[key] = size
        tracked: int = self._tracked(size, Formula(operator.itemgetter(key), frozenset([key])))
        return tracked

    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...], kind: Kind | None, at: Any = None) -> Any:
        """Return `function(*operands)`, where some operands are tensor sizes that this log tracks.

        A numeric result is tracked in turn. If `kind` is given, such as "branch" for a comparison, the call and its
        outcome are added to `uses`, under the line `at` or else the line that is running.
        """
        values = [_plain(operand) for operand in operands]
        result = function(*values)
        if self._locate is None or not isinstance(result, int | float):
            return result
        parts = [o.formula if getattr(o, "log", None) is self else _constant(_plain(o)) for o in operands]
        on_arrays = _ON_ARRAYS.get(function, function)
        formula = Formula(
            lambda sizes: on_arrays(*(part.evaluate(sizes) for part in parts)),
            frozenset().union(*(part.reads for part in parts)),
            1 + max(part.depth for part in parts),
        )
        if kind and formula.reads:
            key = self._key(at or self._locate(), function.__name__)
            if key:
                self.uses[key] = Use(kind, formula, result)
        return result if isinstance(result, bool) or formula.depth > _MOST_DEPTH else self._tracked(result, formula)

    @property
    def has_own_branches(self) -> bool:
        return any(use.kind == "branch" and not key[0].in_library for key, use in self.uses.items())

    def differences(self, other: SizeLog) -> list[Difference]:
        """Return the lines at which the model's Python code went another way in this run than in the `other` run.

        Each is a branch on a size, a size turned into a plain number, a count of split pieces, or a loop of another
        length. Tracing keeps only one outcome of these.
        """
        changed = [(key, use) for key, use in self.uses.items() if other.uses.get(key, use).outcome != use.outcome]
        found = [Difference(kind, key[0]) for kind in _FROZEN for key, use in changed if use.kind == kind]
        loops = (place for place in self.loops + other.loops if self.loops[place] != other.loops[place])
        return found + [Difference("loop", place) for place in loops]

    def _key(self, place: Place | None, what: str) -> Key | None:
        if place is None:
            return None
        self._repeats[place, what] += 1
        count = self._repeats[place, what]
        return (place, what, count) if count <= _MOST_REPEATS else None

    def _tracked(self, value: float, formula: Formula) -> Any:
        number = _Int(value) if isinstance(value, int) else _Float(value)
        number.log = self
        number.formula = formula
        return number


def _constant(value: float) -> Formula:
    return Formula(lambda _: value)


def _plain(number: Any) -> Any:
    if isinstance(number, _Tracked):
        return number.__getnewargs__()[0]  # type: ignore[attr-defined]
    return number


_ON_ARRAYS: dict[Any, Callable[..., Any]] = {
    bool: lambda x: np.not_equal(x, 0),
    int: np.trunc,
    float: np.float64,
    round: np.round,
    math.ceil: np.ceil,
    math.floor: np.floor,
}


def _method(function: Callable[..., Any], kind: Kind | None = None, *, reflected: bool = False) -> Any:
    def method(self: _Tracked, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        result = self.log.apply(function, (*others, self) if reflected else (self, *others), kind)
        # Python takes nothing but its own types from these.
        return _plain(result) if function in (int, float) else result

    return method


def _both_ways(function: Callable[..., Any], kind: Kind | None = None) -> tuple[Any, Any]:
    return _method(function, kind), _method(function, kind, reflected=True)


class _Tracked:
    log: SizeLog
    formula: Formula

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __rshift__ = _method(operator.rshift, "division")
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, "division")
    __mod__, __rmod__ = _both_ways(operator.mod, "division")
    __neg__ = _method(operator.neg)
    __abs__ = _method(abs)
    __lt__ = _method(operator.lt, "branch")
    __le__ = _method(operator.le, "branch")
    __gt__ = _method(operator.gt, "branch")
    __ge__ = _method(operator.ge, "branch")
    __eq__ = _method(operator.eq, "branch")
    __ne__ = _method(operator.ne, "branch")
    __bool__ = _method(bool, "branch")
    __int__ = _method(int, "number")
    __float__ = _method(float, "number")
    __round__ = _method(round, "number")
    __ceil__ = _method(math.ceil, "number")
    __floor__ = _method(math.floor, "number")

    def __hash__(self) -> int:
        return hash(_plain(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(_plain(self)), (_plain(self),)


class _Int(_Tracked, int):
    pass


class _Float(_Tracked, float):
    pass
