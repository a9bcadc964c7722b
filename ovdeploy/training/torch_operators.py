"""OpenVINO's operators in torch, so that gradients can pass through them.

Each function takes a node's attributes and then its inputs, and returns its output or a list of them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Attributes = Mapping[str, Any]
Operator = Callable[..., Tensor | Sequence[Tensor]]

_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
}


def _numbers(tensor: Tensor) -> list[int]:
    return tensor.reshape(-1).tolist()


def _plain(function: Callable[..., Tensor]) -> Operator:
    """Return the operator for a torch function that needs none of the node's attributes."""
    return lambda _, *inputs: function(*inputs)


def _reduction(function: Callable[..., Tensor]) -> Operator:
    return lambda attributes, x, axes: function(x, dim=_numbers(axes), keepdim=attributes["keep_dims"])


def _matmul(attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    if attributes["transpose_a"] and a.ndim > 1:
        a = a.mT
    if attributes["transpose_b"] and b.ndim > 1:
        b = b.mT
    return a @ b


def _attention(
    attributes: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Tensor
) -> Tensor:
    is_causal = attributes["causal"]
    # A scalar stands for no mask.
    if is_causal or (mask is not None and mask.ndim == 0):
        mask = None
    scale = float(rest[0]) if rest else None
    return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def _normalise(attributes: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    dims = sorted(axis % x.ndim for axis in _numbers(axes))
    is_inside = attributes["eps_mode"].upper() == "INSIDE_SQRT"
    if attributes["normalize_variance"] and is_inside and dims == list(range(dims[0], x.ndim)):
        return functional.layer_norm(x, x.shape[dims[0] :], eps=attributes["eps"])
    centred = x - x.mean(dims, keepdim=True)
    if not attributes["normalize_variance"]:
        return centred
    variance = centred.square().mean(dims, keepdim=True)
    spread: Tensor = (variance + attributes["eps"]).sqrt() if is_inside else variance.sqrt() + attributes["eps"]
    return centred / spread


def _unit_length(attributes: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    squares = x.square().sum(_numbers(axes), keepdim=True)
    is_added = attributes["eps_mode"].lower() == "add"
    return x * torch.rsqrt(squares + attributes["eps"] if is_added else squares.clamp(min=attributes["eps"]))


def _reshape(attributes: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    sizes = _numbers(shape)
    if attributes["special_zero"]:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


def _squeeze(_: Attributes, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze() if axes is None or not axes.numel() else x.squeeze(_numbers(axes))


def _unsqueeze(_: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in _numbers(axes)):
        x = x.unsqueeze(axis)
    return x


def _transpose(_: Attributes, x: Tensor, order: Tensor) -> Tensor:
    return x.permute(_numbers(order) or list(reversed(range(x.ndim))))


def _gather(attributes: Attributes, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    dim = int(axis) % x.ndim
    indices = indices.long() % x.shape[dim]
    batch_dims = attributes["batch_dims"]
    if batch_dims < 0:
        batch_dims += indices.ndim
    if batch_dims:
        inner = {"batch_dims": batch_dims - 1}
        rows = zip(x, indices, strict=True)
        return torch.stack([_gather(inner, row, own, torch.tensor(dim - 1)) for row, own in rows])
    return x.index_select(dim, indices.reshape(-1)).reshape(x.shape[:dim] + indices.shape + x.shape[dim + 1 :])


def _gather_elements(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = attributes["axis"]
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_nd(attributes: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    batch_dims = attributes["batch_dims"]
    if batch_dims:
        rows = zip(x, indices, strict=True)
        return torch.stack([_gather_nd({"batch_dims": batch_dims - 1}, row, own) for row, own in rows])
    return x[tuple(indices.long().unbind(-1))]


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    """Return a part of one axis. Unlike torch's own slices, it may step backwards."""
    places = range(x.shape[axis])[part]
    if places.step < 0:
        return x.index_select(axis, torch.tensor(places, dtype=torch.int64, device=x.device))
    return x[(*[slice(None)] * (axis % x.ndim), slice(places.start, places.stop, places.step))]


def _slice(
    _: Attributes, x: Tensor, starts: Tensor, stops: Tensor, steps: Tensor, axes: Tensor | None = None
) -> Tensor:
    dims = range(starts.numel()) if axes is None else _numbers(axes)
    for axis, *limits in zip(dims, _numbers(starts), _numbers(stops), _numbers(steps), strict=True):
        x = _sliced(x, axis, slice(*limits))
    return x


def _strided_slice(attributes: Attributes, x: Tensor, starts: Tensor, stops: Tensor, steps: Tensor) -> Tensor:
    def is_marked(mask: str, place: int) -> bool:
        return any(attributes[mask][place : place + 1])

    count = starts.numel()
    axis = 0
    for place, (start, stop, step) in enumerate(zip(*map(_numbers, (starts, stops, steps)), strict=True)):
        if is_marked("ellipsis_mask", place):
            axis = x.ndim - sum(not is_marked("new_axis_mask", later) for later in range(place + 1, count))
        elif is_marked("new_axis_mask", place):
            x = x.unsqueeze(axis)
            axis += 1
        elif is_marked("shrink_axis_mask", place):
            x = x.select(axis, start)
        else:
            first = None if is_marked("begin_mask", place) else start
            last = None if is_marked("end_mask", place) else stop
            x = _sliced(x, axis, slice(first, last, step))
            axis += 1
    return x


def _split_unevenly(_: Attributes, x: Tensor, axis: Tensor, lengths: Tensor) -> Sequence[Tensor]:
    sizes = _numbers(lengths)
    rest = x.shape[int(axis)] - sum(size for size in sizes if size >= 0)
    return torch.split(x, [rest if size < 0 else size for size in sizes], int(axis))


def _broadcast(_: Attributes, x: Tensor, shape: Tensor, *unused: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, _numbers(shape)))


def _pad(attributes: Attributes, x: Tensor, before: Tensor, after: Tensor, fill: Tensor | None = None) -> Tensor:
    amounts = torch.stack([before, after], 1).flip(0)
    mode = attributes["pad_mode"].lower()
    if mode == "constant":
        return functional.pad(x, _numbers(amounts), value=0.0 if fill is None else float(fill))
    return functional.pad(x, _numbers(amounts[: x.ndim - 2]), "replicate" if mode == "edge" else mode)


def _convolution(attributes: Attributes, x: Tensor, filters: Tensor) -> Tensor:
    rank = x.ndim - 2
    groups = filters.shape[0] if filters.ndim > x.ndim else 1
    filters = filters.reshape(-1, *filters.shape[-rank - 1 :])
    pads = list(zip(attributes["pads_begin"], attributes["pads_end"], strict=True))
    x = functional.pad(x, [amount for pair in reversed(pads) for amount in pair])
    strides = attributes["strides"]
    return torch.convolution(x, filters, None, strides, [0] * rank, attributes["dilations"], False, [0] * rank, groups)


def _gelu(attributes: Attributes, x: Tensor) -> Tensor:
    is_tanh = attributes.get("approximation_mode", "erf").lower() == "tanh"
    return functional.gelu(x, approximate="tanh" if is_tanh else "none")


def _swish(_: Attributes, x: Tensor, beta: Tensor | None = None) -> Tensor:
    return functional.silu(x) if beta is None else x * torch.sigmoid(beta * x)


def _clamp(attributes: Attributes, x: Tensor) -> Tensor:
    largest = torch.finfo(x.dtype).max
    return x.clamp(max(attributes["min"], -largest), min(attributes["max"], largest))


def _leaky_relu(_: Attributes, x: Tensor, slope: Tensor) -> Tensor:
    if slope.ndim == 1 and x.ndim > 1 and len(slope) == x.shape[1]:
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return torch.where(x < 0, slope * x, x)


def _choose(_: Attributes, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition.bool(), chosen, other)


def _top(attributes: Attributes, x: Tensor, count: Tensor) -> Sequence[Tensor]:
    values, indices = x.topk(int(count), attributes["axis"], largest=attributes["mode"].lower() == "max")
    if attributes["sort"].lower() == "index":
        indices, order = indices.sort(attributes["axis"])
        values = values.gather(attributes["axis"], order)
    return values, indices.to(_TYPES[attributes["index_element_type"]])


def _norm(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=keepdim)
    return length


# The operators that take and give floats.
DIFFERENTIABLE: dict[str, Operator] = {
    "Abs": _plain(torch.abs),
    "Add": _plain(torch.add),
    "Broadcast": _broadcast,
    "Clamp": _clamp,
    "Concat": lambda attributes, *parts: torch.cat(parts, attributes["axis"]),
    "Convert": lambda attributes, x: x.to(_TYPES[attributes["destination_type"]]),
    "ConvertLike": lambda _, x, like: x.to(like.dtype),
    "Convolution": _convolution,
    "Divide": _plain(torch.div),
    "Einsum": lambda attributes, *operands: torch.einsum(attributes["equation"], *operands),
    "Elu": lambda attributes, x: functional.elu(x, attributes["alpha"]),
    "Erf": _plain(torch.erf),
    "Exp": _plain(torch.exp),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gelu": _gelu,
    "GroupConvolution": _convolution,
    "HSigmoid": _plain(functional.hardsigmoid),
    "HSwish": _plain(functional.hardswish),
    "Log": _plain(torch.log),
    "LogSoftmax": lambda attributes, x: x.log_softmax(attributes["axis"]),
    "MatMul": _matmul,
    "Maximum": _plain(torch.maximum),
    "Minimum": _plain(torch.minimum),
    "Mish": _plain(functional.mish),
    "Multiply": _plain(torch.mul),
    "MVN": _normalise,
    "Negative": _plain(torch.neg),
    "NormalizeL2": _unit_length,
    "Pad": _pad,
    "Power": _plain(torch.pow),
    "PRelu": _leaky_relu,
    "ReduceL2": _reduction(_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": _reshape,
    "Roll": lambda _, x, shifts, axes: x.roll(_numbers(shifts.expand(axes.shape)), _numbers(axes)),
    "ScaledDotProductAttention": _attention,
    "Select": _choose,
    "Sigmoid": _plain(torch.sigmoid),
    "Slice": _slice,
    "Softmax": lambda attributes, x: x.softmax(attributes["axis"]),
    "SoftPlus": _plain(functional.softplus),
    "Split": lambda attributes, x, axis: x.chunk(attributes["num_splits"], int(axis)),
    "Sqrt": _plain(torch.sqrt),
    "SquaredDifference": lambda _, a, b: (a - b).square(),
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Subtract": _plain(torch.sub),
    "Swish": _swish,
    "Tanh": _plain(torch.tanh),
    "Tile": lambda _, x, repeats: x.tile(_numbers(repeats)),
    "TopK": _top,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "VariadicSplit": _split_unevenly,
}

# These need no gradient, but read large tensors, on which OpenVINO's reference code is slow.
WITHOUT_GRADIENT: dict[str, Operator] = {
    "IsNaN": _plain(torch.isnan),
    "ShapeOf": lambda attributes, x: torch.tensor(x.shape, dtype=_TYPES[attributes.get("output_type", "i64")]),
}
