"""Decides whether a trace is still right, although it keeps values that Python read from the example's tensors."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Collection, Sequence

import numpy as np

from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.observing import ForwardObserver
from ovdeploy.exporting.reference import Case
from ovdeploy.exporting.size_log import Place
from ovdeploy.exporting.value_log import ValueLog
from ovdeploy.signature import Tensors

_REPORTING = frozenset({"print", "warn", "warning", "warning_once", "info", "debug", "error", "log"})


def harmful_read(
    flat: FlatModule, example: Tensors, log: ValueLog, traced: Collection[tuple[str, int]], agreed: Sequence[Case]
) -> Place | None:
    """Return a line of the model at which tracing turned a tensor's value into a constant that may make the export
    wrong.

    An example is `if x.sum() > 0`. Return None if every such line is harmless. `log` holds the values that Python read
    when the model ran on `example`, and `traced` the (file, line) pairs that read a value during the trace. `agreed`
    are the cases on which the export matched the model; the model is run on them again to rule lines out.
    """
    places = dict.fromkeys(reading.place for reading in log.readings)
    doubtful = [
        place for place in places if (place.file, place.line) in traced and not _only_reports(place.file, place.line)
    ]
    for case in agreed:
        if not doubtful:
            break
        keeps_floats = all(np.array_equal(a, case.inputs[name]) for name, a in example.items() if a.dtype.kind == "f")
        if keeps_floats or any(place.in_library for place in doubtful):
            other = ForwardObserver.watch(flat, case.inputs).values
            doubtful = [place for place in doubtful if not _is_cleared(place, log, other, keeps_floats=keeps_floats)]
    return doubtful[0] if doubtful else None


def _is_cleared(place: Place, traced: ValueLog, other: ValueLog, *, keeps_floats: bool) -> bool:
    """Return whether it is shown to be harmless that the trace keeps the tensor value which Python read at `place`.

    `traced` logs the run on the example, and `other` a run on an input for which the export was still right. In a
    library's code, it is enough that the other run read another value there. Such a match may be luck, so the user's
    own code must meet more conditions: the two inputs have the same float tensors (`keeps_floats`) and differ only in
    masks or ids, the value is the bool of a branch, and the other run skipped some of the traced lines and ran no new
    one.
    """
    before, after = traced.values_at(place), other.values_at(place)
    if not after or set(before) == set(after):
        return False
    if place.in_library:
        return True
    is_one_branch = len(set(before)) == 1 and isinstance(before[0], bool)
    return keeps_floats and is_one_branch and other.lines < traced.lines


def _only_reports(file: str, line: int) -> bool:
    """Return whether a line of source only uses values to raise an error, to print or to log."""
    source = "".join(linecache.getlines(file))
    statements = [statement for statement in _statements(source) if _is_on(statement, line)]
    return bool(statements) and all(map(_reports, statements))


@functools.lru_cache(maxsize=8)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return []


def _is_on(statement: ast.stmt, line: int) -> bool:
    """Return whether the line number falls within the statement. Of an `if`, a loop or the like, only the header
    counts.
    """
    block = getattr(statement, "body", None)
    last = max(block[0].lineno - 1, statement.lineno) if block else statement.end_lineno or statement.lineno
    return statement.lineno <= line <= last


def _reports(statement: ast.stmt) -> bool:
    if any(isinstance(node, ast.Lambda | ast.NamedExpr) for node in ast.walk(statement)):
        return False
    if isinstance(statement, ast.If):
        blocks = statement.body, statement.orelse
        return any(map(_always_raises, blocks)) or all(_reports(inner) for block in blocks for inner in block)
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = statement.value.func
        return (called.attr if isinstance(called, ast.Attribute) else getattr(called, "id", "")) in _REPORTING
    return isinstance(statement, ast.Assert | ast.Raise | ast.Pass)


def _always_raises(block: Sequence[ast.stmt]) -> bool:
    leaves = (ast.Return, ast.Break, ast.Continue)
    has_way_out = any(isinstance(node, leaves) for statement in block for node in ast.walk(statement))
    return bool(block) and isinstance(block[-1], ast.Raise) and not has_way_out
