"""Fits a caller's inputs to the model: their types, their shapes and their batch size.

OpenVINO itself casts silently, and reuses an input that is left out.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.errors import InputError, IntegerRangeError
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape, to_array

_INT32_MIN = -(2**31)
_INT32_MAX = 2**31 - 1
_BATCHES_WAITED_FOR = 16
WIDE_INTEGERS = ("int64", "uint64", "uint32")


class InputChecker:
    """A callable that checks a caller's inputs, and returns them as arrays in the model's order and types.

    It raises InputError if an input is missing, or has a wrong shape, type or value.

    Args:
        signature: What the model takes.
        any_batch: Whether to allow any batch size, because the caller splits batches to fit the model.
        narrow_integers: Whether integers must fit in 32 bits, in which OpenVINO computes 64-bit ones.
    """

    def __init__(self, signature: Signature, *, any_batch: bool, narrow_integers: bool) -> None:
        self._signature = signature
        self._any_batch = any_batch
        specs = signature.inputs
        self._wide = [i for i, spec in enumerate(specs) if narrow_integers and spec.dtype in WIDE_INTEGERS]
        names = [spec.name for spec in specs]
        self._limits = [(names.index(limit.input), limit) for limit in signature.limits]
        # Otherwise an input passes if one of its shape and type has.
        self.reads_values = bool(self._wide) or any(limit.axis is None for limit in signature.limits)
        self._shares_batch = len(specs) > 1 and signature.batched
        # The shapes and types that last passed, which most calls repeat.
        self._passed: list[tuple[tuple[int, ...], np.dtype[Any]]] = []

    def __call__(self, inputs: Any) -> list[Array]:
        if type(inputs) is np.ndarray and self._passed == [(inputs.shape, inputs.dtype)]:
            arrays = [inputs]
        else:
            arrays = list(by_position(self._signature, inputs))
            if self._passed != [type(value) is np.ndarray and (value.shape, value.dtype) for value in arrays]:
                arrays = self._in_full(arrays)
        for index in self._wide:
            _require_32_bits(self._signature.inputs[index], arrays[index])
        for index, limit in self._limits:
            if (outlier := limit.outlier(arrays[index])) is not None:
                remedy = "Check the values" if limit.axis is None else "Pad or cut the input, or export at that size"
                raise InputError(f"In this model {limit}, not {outlier:,}: {limit.reason}. {remedy}.")
        return arrays

    def _in_full(self, values: Sequence[Any]) -> list[Array]:
        specs = self._signature.inputs
        arrays = [checked(spec, value, any_batch=self._any_batch) for spec, value in zip(specs, values, strict=True)]
        for spec, array in zip(specs, arrays, strict=True):
            if array.size == 0 and not may_be_empty(spec):
                raise InputError(
                    f"Input '{spec.name}' is empty: its shape is {format_shape(array.shape)}. Give at least one value."
                )
        if (self._shares_batch or self._any_batch) and len({len(array) for array in arrays}) > 1:
            sizes = ", ".join(f"{spec.name} {len(array)}" for spec, array in zip(specs, arrays, strict=True))
            raise InputError(f"The inputs have different batch sizes: {sizes}.")
        self._passed = [(array.shape, array.dtype) for array in arrays]
        return arrays


def may_be_empty(spec: TensorSpec) -> bool:
    """Return whether the model was exported with this input empty. Any other empty input is refused.

    OpenVINO skips a layer whose input is empty, and so would answer with what the call before left in its output.
    """
    return 0 in spec.shape or 0 in (spec.example_shape or ())


def _require_32_bits(spec: TensorSpec, array: Array) -> None:
    # Read without its sign, a negative number is huge. So one look passes the usual ids and masks.
    if not array.size or (array.itemsize == 8 and array.view(np.uint64).max() <= _INT32_MAX):
        return
    if not _INT32_MIN <= int(array.min()) <= int(array.max()) <= _INT32_MAX:
        raise IntegerRangeError(
            f"Input '{spec.name}' has values from {array.min()} to {array.max()}, but OpenVINO computes {spec.dtype} "
            f"in 32 bits, up to {_INT32_MAX:,}. Renumber or scale the values before the model."
        )


def by_position(signature: Signature, inputs: Any) -> Sequence[Any]:
    """Return the caller's `inputs` as a list in the order of the model's inputs.

    `inputs` is one tensor, a tuple or list of tensors, or a mapping by name. Raise InputError if any is missing or
    extra.
    """
    names = [spec.name for spec in signature.inputs]
    if type(inputs) is dict and list(inputs) == names:
        return list(inputs.values())
    if isinstance(inputs, Mapping):
        # Tokenizers give these even to models that have no use for them.
        spare = ("token_type_ids",) if "input_ids" in names else ()
        missing = [f"'{name}' is missing" for name in names if name not in inputs]
        unknown = [f"'{name}' is not one of them" for name in inputs if name not in (*names, *spare)]
        if missing or unknown:
            raise InputError(f"The model's inputs are {', '.join(names)}: {', '.join(missing + unknown)}.")
        return [inputs[name] for name in names]
    # A plain number may stand for an input of no axes.
    scalars = int | float if len(names) > 1 else ()
    several = isinstance(inputs, tuple | list) and all(hasattr(x, "shape") or isinstance(x, scalars) for x in inputs)
    values = inputs if several else [inputs]
    if len(values) != len(names):
        raise InputError(f"The model takes {len(names)} input(s) ({', '.join(names)}), not {len(values)}.")
    return list(values)


def checked(spec: TensorSpec, value: Any, *, any_batch: bool = False) -> Array:
    """Return `value` as a NumPy array of the type that the model's input `spec` needs.

    Raise InputError if its shape does not fit, or if its type cannot be converted safely, such as float64 to float32.
    With `any_batch`, the first axis may have any size.
    """
    array = to_array(value)
    wanted = np.dtype(spec.dtype)
    if array.dtype != wanted:
        # Python's own numbers have no type of the caller's choosing.
        plain_numbers = not hasattr(value, "dtype") and array.dtype.kind in "iuf" and wanted.kind == "f"
        array = array.astype(wanted) if plain_numbers else _cast(spec, array)
    allowed = dataclasses.replace(spec, shape=(None, *spec.shape[1:])) if any_batch else spec
    if not allowed.fits(array.shape) or (array.size == 0 and spec.batch_axis == 0 and len(array) == 0):
        raise InputError(
            f"Input '{spec.name}' has shape {format_shape(array.shape)}, but the model wants "
            f"{spec.shapes_in_words}{_shape_hint(allowed, array.shape)}."
        )
    return array


def _cast(spec: TensorSpec, array: Array) -> Array:
    wanted = np.dtype(spec.dtype)
    if array.dtype.kind == wanted.kind == "f" and array.dtype.itemsize <= wanted.itemsize:
        return array.astype(wanted)
    if array.dtype.kind in "iu" and wanted.kind in "iu":
        limits = np.iinfo(wanted)
        if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise InputError(
                f"Input '{spec.name}' has values from {array.min()} to {array.max()}, which do not fit "
                f"the model's {wanted}."
            )
        return array.astype(wanted)
    advice = f"Convert it with .astype('{wanted}') if that is meant"
    if array.dtype.kind in "OSU" or (array.dtype == np.uint8 and array.ndim >= 3):
        advice = "For images, files and texts use predict(), which does the preprocessing"
    raise InputError(f"Input '{spec.name}' is {array.dtype}, but the model wants {wanted}. {advice}.")


def _shape_hint(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    """Return advice for an input that lacks its batch axis or has its channels in the wrong place, or else ""."""
    if spec.fits((1, *shape)):
        return ": it lacks the batch axis; pass x[None]"
    if len(shape) == 4 and shape[0]:
        batch, first, second, third = shape
        if spec.fits((batch, third, first, second)):
            return ": it looks like NHWC; the model wants NCHW. Pass x.transpose(0, 3, 1, 2)"
        if spec.fits((batch, second, third, first)):
            return ": it looks like NCHW; the model wants NHWC. Pass x.transpose(0, 2, 3, 1)"
    return ""


def split(arrays: Sequence[Array], size: int) -> Iterator[list[Array]]:
    """Yield a batch in parts of exactly `size` rows. The last part is filled with repeats of the last row."""
    total = len(arrays[0])
    for start in range(0, total, size):
        rows = np.arange(start, start + size).clip(max=total - 1)
        yield [array[rows] for array in arrays]


def groups(samples: Iterable[list[Array]], size: int, patience: int = 0) -> Iterator[dict[int, list[Array]]]:
    """Yield groups of up to `size` samples whose arrays have the same shapes, each sample under its position.

    A group that is not full waits until `patience` samples of other shapes have come since its first. If reading
    `samples` raises, the unfinished groups are yielded first, and then the error is raised.
    """
    waiting: dict[tuple[tuple[int, ...], ...], dict[int, list[Array]]] = {}
    try:
        for position, sample in enumerate(samples):
            own = tuple(array.shape for array in sample)
            waiting.setdefault(own, {})[position] = sample
            for shapes, group in list(waiting.items()):
                others = position + 1 - next(iter(group)) - len(group)
                if len(group) == size or others > patience:
                    yield waiting.pop(shapes)
    except Exception:
        yield from waiting.values()
        raise
    yield from waiting.values()


def in_batches(
    run: Callable[[Iterator[list[Array]]], Iterator[Tensors]],
    samples: Iterable[list[Array]],
    size: int,
    signature: Signature,
) -> Iterator[Tensors]:
    """Stack single samples into batches of exactly `size`, pass those to `run`, and yield each sample's own outputs.

    `run` takes an iterator of batches and yields each batch's outputs. A short batch is filled with repeats of its last
    row, whose outputs are dropped.
    """
    positions: deque[list[int]] = deque()
    # Samples of a few shapes are sorted by shape, or else most batches would be short.
    patience = _BATCHES_WAITED_FOR * size if signature.other_shapes else 0

    def batches() -> Iterator[list[Array]]:
        for group in groups(samples, size, patience):
            positions.append(list(group))
            yield from split([np.concatenate(rows) for rows in zip(*group.values(), strict=True)], size)

    finished: dict[int, Tensors] = {}
    delivered = 0
    for outputs in run(batches()):
        for row, position in enumerate(positions.popleft()):
            finished[position] = {
                spec.name: outputs[spec.name].take([row], spec.batch_axis) for spec in signature.outputs
            }
        while delivered in finished:
            yield finished.pop(delivered)
            delivered += 1


def joined(
    parts: Iterable[Sequence[Array]], signature: Signature, total: int, squeezed: Collection[str] = ()
) -> Tensors:
    """Join the outputs of a batch that was run in several parts, and return them by name.

    Only the first `total` rows are kept, since the rest were filler. The outputs named in `squeezed` have no batch
    axis, so their parts are stacked along a new one.
    """
    outputs = {}
    for spec, pieces in zip(signature.outputs, zip(*parts, strict=True), strict=True):
        if spec.name in squeezed:
            outputs[spec.name] = np.stack(pieces)
        else:
            outputs[spec.name] = np.concatenate(pieces, spec.batch_axis).take(np.arange(total), spec.batch_axis)
    return outputs


def may_be_squeezed(signature: Signature) -> bool:
    """Return whether the model takes a batch of one, yet has an output without a batch axis."""
    takes_one = all(spec.batch_axis == 0 and spec.shape[0] == 1 for spec in signature.inputs)
    return takes_one and not signature.batched


def squeezed_outputs(model: ov.Model, signature: Signature) -> frozenset[str]:
    """Return the names of the outputs that lost their batch axis to a squeeze(), in a model exported at batch size 1.

    The set is empty if any output lacks a batch axis for another reason. At a larger batch, torch would keep that axis.
    """
    lacking = {
        spec.name: port for spec, port in zip(signature.outputs, model.outputs, strict=True) if spec.batch_axis is None
    }
    explained = all(port.partial_shape.is_static and _follows_squeeze(port) for port in lacking.values())
    return frozenset(lacking if explained else ())


def _follows_squeeze(port: ov.Output) -> bool:
    """Return whether a Squeeze on the way to `port` removed a leading axis of size one."""
    waiting = [port.get_node()]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node.get_name() in seen or node.get_type_name().startswith("Reduce"):
            continue
        seen.add(node.get_name())
        for source in node.input_values():
            shape = source.get_partial_shape()
            has_batch = shape.rank.is_static and len(shape) > 1 and shape[0] == 1
            if has_batch and node.get_type_name() == "Squeeze":
                return True
            if not has_batch:
                waiting.append(source.get_node())
    return False
