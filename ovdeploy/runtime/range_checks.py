"""Refuses inputs that take a model's integers out of range. OpenVINO would answer them wrongly, without an error.

It gives zeros for an index outside a table, computes 64-bit integers in 32 bits, and divides them as floats. Such an
integer may be computed from the inputs in any way, so the graph itself measures it: the compiled copy gets one more
output, with a row of (least, greatest, lowest allowed, highest allowed) for each check. The saved file is unchanged.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import InputError, IntegerRangeError, first_few
from ovdeploy.runtime.infer_requests import RANGE_CHECKS
from ovdeploy.signature import Array, Signature

# Every integer up to this is exact as a float32.
_EXACT = 2**24 - 1
# The greatest 32-bit integer, less room for the rounding of the checks themselves.
_LARGEST = 2**31 - 2**10
_DIVISIONS = frozenset({"Divide", "Mod", "FloorMod"})
_IN_FLOAT = frozenset({"Power", "Relu", "MatMul", "ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"})
# What these give is in range whatever the inputs hold, or is the model's own finding.
_ENDS = frozenset({"ShapeOf", "NonZero", "NonMaxSuppression", "Bucketize", "Convolution", "GroupConvolution"})
_PROBLEMS = {
    "index": "gives the index {value:,}, but the table or axis that it picks from has {size:,} entries. Indices there "
    "go from {low:,} to {high:,}; check the ids or the lengths.",
    "position": "needs position {value:,}, but the model's table has {size:,} positions. Shorten the input.",
    "float": "leads to an integer of about {value:,} in {operator}, which OpenVINO computes exactly only up to "
    "{high:,}. Do that arithmetic before the model, or renumber the values.",
    "overflow": "leads to an integer of about {value:,} in {operator}, where at most {high:,} keeps the result within "
    "the 32 bits that OpenVINO computes in. Do that arithmetic before the model, or renumber the values.",
}


class _Check(NamedTuple):
    """One range check to add to a graph: every value of the integer `tensor` must lie from `low` to `high`.

    `problem` is the kind of fault if one does not, such as "index" or "overflow".
    """

    problem: str
    tensor: ov.Output
    low: ov.Output
    high: ov.Output


class MeasuredRange(NamedTuple):
    """The nodes that measure one integer tensor which depends on the model's inputs.

    Attributes:
        problem: The kind of fault if it is out of range: "index", "position", "float" or "overflow".
        operator: The type of the node that would go wrong.
        inputs: The names of the model's inputs that it comes from.
        least: The output that gives its least value.
        greatest: The output that gives its greatest value.
        low: The output that gives the lowest value allowed.
        high: The output that gives the highest value allowed.
    """

    problem: str
    operator: str
    inputs: list[str]
    least: ov.Output
    greatest: ov.Output
    low: ov.Output
    high: ov.Output


def wants_range_checks(bundle: Bundle) -> bool:
    """Return whether to compile the model with checks for indices and integers that go out of range.

    Only a plain .xml file gets none, since it may rely on OpenVINO giving zeros for an index outside a table.
    """
    return bundle.path.suffix.lower() != ".xml"


def with_range_checks(model: ov.Model, signature: Signature) -> ov.Model:
    """Add an output to `model`, in place, that measures each integer tensor which could go out of range, and return it.

    A model with no such tensor is returned unchanged. `RangeChecks` reads the added output after each call.
    """
    ranges = measure_ranges(model, signature)
    if ranges:
        rows = [number for one in ranges for number in (one.least, one.greatest, one.low, one.high)]
        told = [(one.problem, one.operator, one.inputs) for one in ranges]
        output = ops.concat(rows, 0).output(0)
        output.set_names({RANGE_CHECKS + json.dumps(told)})
        model.add_results([ops.result(output)])
    return model


def measure_ranges(model: ov.Model, signature: Signature) -> list[MeasuredRange]:
    """Find the integer tensors that a model's inputs could take out of range, such as the indices into a table.

    Return a `MeasuredRange` for each, with new nodes that compute its least and greatest value and the bounds allowed.
    The nodes are not yet connected to any output of `model`.
    """
    # The inputs whose values, and whose sizes, each node's outputs come from.
    values = {p.get_name(): {spec.name} for p, spec in zip(model.get_parameters(), signature.inputs, strict=True)}
    sizes = {name: set(inputs) for name, inputs in values.items()}
    counted: set[str] = set()
    ranges = []
    for node in model.get_ordered_ops():
        name = node.get_name()
        kind = node.get_type_name()
        ports = node.input_values()
        sources = [port.get_node().get_name() for port in ports]
        sizes.setdefault(name, set()).update(*(sizes[source] for source in sources))
        steering = [set() if _is_ranking(p) else values[source] for p, source in zip(ports, sources, strict=True)]
        is_end = kind in _ENDS or (kind == "MatMul" and node.get_output_element_type(0).is_real())
        values.setdefault(name, set()).update(*(() if is_end else steering))
        if kind == "Range" or (not is_end and counted.intersection(sources)):
            counted.add(name)
        checks = list(_checks(node, steering, signature.embedding_rows)) if any(steering) else []
        inputs = steering[1] if kind.startswith("Gather") else set().union(*steering)
        if kind == "Gather" and not checks and sources[1] in counted and sizes[sources[1]] and not sizes[sources[0]]:
            checks = [c._replace(problem="position") for c in _index(node, ())]
            inputs = sizes[sources[1]]
        for check in checks:
            flat = _flat(check.tensor)
            least = _reduced(ops.reduce_min, flat, 0)
            greatest = _reduced(ops.reduce_max, flat, 0)
            ranges.append(
                MeasuredRange(
                    problem=check.problem,
                    operator=kind,
                    inputs=sorted(inputs),
                    least=least,
                    greatest=greatest,
                    low=check.low,
                    high=check.high,
                )
            )
    return ranges


class RangeChecks:
    """Reads the output that `with_range_checks` added to a model, and refuses a call that went out of range."""

    def __init__(self, name: str) -> None:
        self._told = json.loads(name.removeprefix(RANGE_CHECKS))

    def __call__(self, outputs: list[Array]) -> list[Array]:
        """Return the model's own outputs, or raise an InputError if the checks' output shows a value out of range."""
        numbers = outputs.pop().tolist()
        for row, (problem, operator, inputs) in enumerate(self._told):
            least, greatest, low, high = numbers[4 * row : 4 * row + 4]
            # Nothing is picked from an empty axis.
            if (least < low or greatest > high) and (low <= high or problem == "overflow"):
                value = greatest if greatest > high else least
                what = _PROBLEMS[problem].format(value=value, low=low, high=high, size=high + 1, operator=operator)
                error_class = IntegerRangeError if problem in ("float", "overflow") else InputError
                raise error_class(f"Input {first_few(map(repr, inputs), 3)} {what}")
        return outputs


def _is_ranking(port: ov.Output) -> bool:
    """Return whether `port` gives the indices of a TopK, which are always in range."""
    return bool(port.get_index() == 1 and port.get_node().get_type_name() == "TopK")


def _checks(node: ov.Node, steering: list[set[str]], embedding_rows: Collection[int]) -> Iterator[_Check]:
    """Yield the range checks that one node needs, such as that its indices are valid or that its sum fits in 32 bits.

    `steering` has, for each input of the node, the names of the model's inputs that its values depend on.
    `embedding_rows` has the lengths of the embedding tables, which take no negative index.
    """
    kind = node.get_type_name()
    ports = node.input_values()
    if kind in ("Gather", "GatherElements"):
        if steering[1]:
            yield from _index(node, embedding_rows)
    elif kind == "OneHot" and steering[0]:
        # ONNX defines zeros outside the depth. Only torch refuses that.
        depth = node.get_output_partial_shape(0)[-1]
        if depth.is_static and depth.get_length() in embedding_rows:
            yield _Check("index", ports[0], _number(0), _number(depth.get_length() - 1))
    elif node.get_output_size() and node.get_output_element_type(0) in (ov.Type.i64, ov.Type.i32):
        result = node.output(0)
        is_wide = node.get_output_element_type(0) == ov.Type.i64
        if kind in _DIVISIONS or kind in _IN_FLOAT:
            # A remainder takes its divisor's size only where the signs differ, and then shows in the result.
            for tensor in (ports[0], result) if kind != "Divide" else ports[:1]:
                yield _within("float", tensor, _number(_EXACT))
        elif kind in ("Add", "Subtract", "Multiply") and is_wide:
            own, other = ports if steering[0] else reversed(ports)
            room = (ops.divide if kind == "Multiply" else ops.subtract)(_number(_LARGEST), _magnitude(other))
            yield _within("overflow", own, room.output(0))
        elif kind == "BitwiseLeftShift" and is_wide:
            room = ops.divide(_number(_LARGEST), ops.power(_number(2), ops.minimum(_magnitude(ports[1]), _number(30))))
            yield _within("overflow", ports[0], room.output(0))
        elif kind == "CumSum" and is_wide:
            count = ops.maximum(ops.gather(ops.shape_of(result), _flat(ports[1]), _number(0)), _number(1))
            yield _within("overflow", ports[0], ops.divide(_number(_LARGEST), count).output(0))
        elif kind == "Convert" and is_wide and ports[0].get_element_type().is_real():
            yield _within("overflow", result, _number(_LARGEST))


def _index(node: ov.Node, embedding_rows: Collection[int]) -> Iterator[_Check]:
    """Yield the check that a Gather's indices lie inside the axis that it picks from."""
    table, indices = node.input_values()[:2]
    if node.get_type_name() == "GatherElements":
        axis = node.get_attributes()["axis"]
    elif node.input_value(2).get_node().get_type_name() == "Constant":
        axis = int(node.input_value(2).get_node().get_data().item())
    else:
        return
    size = _size(table, axis)
    shape = table.get_partial_shape()
    is_table = axis == 0 and shape.is_static and len(shape) == 2 and table.get_element_type().is_real()
    is_embedding = is_table and shape[0].get_length() in embedding_rows
    yield _Check("index", indices, _number(0) if is_embedding else ops.negative(size).output(0), _minus_one(size))


def _within(problem: str, tensor: ov.Output, most: ov.Output) -> _Check:
    return _Check(problem, tensor, ops.negative(most).output(0), most)


def _reduced(how: Callable[..., ov.Node], flat: ov.Output, neutral: int) -> ov.Output:
    """Return a graph output that reduces the vector `flat` to one value with `how`, which is reduce_min or reduce_max.

    The number `neutral` is appended to the vector first, so that an empty one has a result too.
    """
    return how(ops.concat([flat, _number(neutral)], 0), _number(0), True).output(0)


def _magnitude(tensor: ov.Output) -> ov.Node:
    """Return a node that gives the largest absolute value in a tensor, and at least 1."""
    flat = _flat(tensor)
    return ops.maximum(_reduced(ops.reduce_max, flat, 1), ops.negative(_reduced(ops.reduce_min, flat, 0)))


def _flat(tensor: ov.Output) -> ov.Output:
    return ops.reshape(ops.convert(tensor, ov.Type.i64), _number(-1), False).output(0)


def _size(tensor: ov.Output, axis: int) -> ov.Output:
    return ops.gather(ops.shape_of(tensor), _number(axis), _number(0)).output(0)


def _minus_one(number: ov.Output) -> ov.Output:
    return ops.subtract(number, _number(1)).output(0)


def _number(value: int) -> ov.Output:
    return ops.constant(np.array([value], np.int64)).output(0)
