"""Makes random stand-ins for an example call, which may be a sample of the user's data and so is never stored.

An export traces and checks the model on its example. So a stand-in keeps what those need: the shapes and types, the
rough range of the numbers, and the kind of each tensor, such as a padding mask, lengths or offsets.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.checkpoints.trees import flatten, unflatten
from ovdeploy.errors import InputError

# With fewer different rows than this, the range of a column would tell of one row.
_ROWS_FOR_COLUMN_RANGES = 8
# An additive mask hides a position with a number at least this far below zero.
_HIDDEN = -1e4


class CalibrationCall(Arguments):
    """The arguments of one real calibration batch, which a quantized module keeps as its example input.

    Pickling stores random values of the same form instead, so that the user's data is never saved.
    """

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return Arguments, tuple(stand_in_for(self) or Arguments((), {}))

    def __deepcopy__(self, _: Any) -> CalibrationCall:
        return self


def stand_in_for(call: Arguments) -> Arguments | None:
    """Return a copy of a model's example arguments with each tensor replaced by a made-up one of the same kind.

    Return None if the arguments hold objects that cannot be stored, or text that may be the user's data.
    """
    arguments = [*call.args, *call.kwargs.values()]
    # A word such as "eval" chooses what forward does.
    if any(_holds_text(item) for item in arguments if not (isinstance(item, str) and item.isalpha())):
        return None
    try:
        return _with_other_tensors(call, _random_like)
    except InputError:
        return None


def with_ids_that_fit(call: Arguments, module: torch.nn.Module) -> Arguments:
    """Return example arguments that the module can run on, by lowering made-up ids that are too large for it.

    If the module fails on `call` but runs once the ids are clamped to at most 1, return the clamped arguments.
    Otherwise return `call` unchanged. Random ids can overrun one of the module's embedding tables.
    """
    if not any(_has_large_ids(tensor) for tensor in _tensors_in(call)) or _runs(module, call):
        return call

    def with_small_ids(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.clamp(max=1) if _has_large_ids(tensor) else tensor for tensor in tensors]

    smaller = _with_other_tensors(call, with_small_ids)
    return smaller if _runs(module, smaller) else call


def _has_large_ids(tensor: torch.Tensor) -> bool:
    is_signed_integer = tensor.dtype in (torch.int16, torch.int32, torch.int64)
    return is_signed_integer and tensor.ndim > 1 and bool((tensor > 1).any())


def _runs(module: torch.nn.Module, call: Arguments) -> bool:
    # A forward may change its module and its inputs, and can fail in any way.
    with contextlib.suppress(Exception), torch.no_grad(), runnable(module):
        args, kwargs = copy.deepcopy(call)
        copy.deepcopy(module).eval()(*args, **kwargs)
        return True
    return False


def _holds_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_text(item) for item in value.values())
    if isinstance(value, list | tuple):
        return any(_holds_text(item) for item in value)
    return isinstance(value, str)


def _tensors_in(call: Arguments) -> list[torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    flatten(tuple(call), tensors, "")
    return list(tensors.values())


def _with_other_tensors(
    call: Arguments, replace: Callable[[Collection[torch.Tensor]], list[torch.Tensor]]
) -> Arguments:
    tensors: dict[str, torch.Tensor] = {}
    form = flatten(tuple(call), tensors, "")
    return Arguments(*unflatten(form, dict(zip(tensors, replace(tensors.values()), strict=True))))


def _random_like(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    sizes = {size for tensor in tensors for size in tensor.shape}
    made = []
    for tensor in tensors:
        # Of complex numbers, the real parts give the range.
        values = tensor.detach().to_dense().cpu().real.double()
        if values.numel() == 0:
            other = values
        elif len(tensors) > 1 and _is_mask(values, tensor.dtype):
            other = _mask_like(values)
        elif values.ndim == 1 and not tensor.is_floating_point() and _counts_positions(values, sizes):
            other = _positions_like(values, sizes)
        elif values.ndim == 2 and len(values.unique(dim=0)) >= _ROWS_FOR_COLUMN_RANGES:
            other = torch.stack([_numbers_like(column, generator) for column in values.T], dim=1)
        else:
            other = _numbers_like(values, generator)
        made.append(other.to(tensor.dtype))
    return made


def _is_mask(values: torch.Tensor, dtype: torch.dtype) -> bool:
    if values.ndim < 2 and dtype != torch.bool:
        return False
    return bool(((values == 0) | (values == 1)).all() or ((values == 0) | (values <= _HIDDEN)).all())


def _mask_like(mask: torch.Tensor) -> torch.Tensor:
    """Return a made-up attention mask of the same shape, which does not reveal the real samples' lengths.

    A uniform or causal mask stays as it is. Any other becomes a mask with padding only in the second half of its last
    row. Some padding must stay, since a trace without it may drop the mask.
    """
    if len(mask.unique()) == 1:
        return mask
    rows = mask.reshape(-1, mask.shape[-1])
    # Either value may mean padding. The longest sample has none.
    whole_rows = rows[(rows == rows[:, :1]).all(dim=1)]
    kept = whole_rows[0, 0] if len(whole_rows) else rows[0, 0]
    hidden = rows[rows != kept][0]
    causal = torch.where(torch.ones(mask.shape[-1], mask.shape[-1], dtype=torch.bool).tril(), kept, hidden)
    if mask.shape[-2:] == causal.shape and bool((mask == causal).all()):
        return causal.expand(mask.shape).clone()
    padded = kept.expand(rows.shape).clone()
    padded[-1, math.ceil(rows.shape[1] / 2) :] = hidden
    return padded.reshape(mask.shape)


def _counts_positions(values: torch.Tensor, sizes: Collection[int]) -> bool:
    """Return whether the integers may be sequence lengths or offsets along an axis with one of these `sizes`."""
    are_lengths = values.min() >= 1 and int(values.max()) in sizes
    are_offsets = values[0] == 0 and bool((values.diff() >= 0).all()) and 1 < values[-1] <= max(sizes)
    return bool(are_lengths or are_offsets)


def _positions_like(values: torch.Tensor, sizes: Collection[int]) -> torch.Tensor:
    most = int(values.max())
    if values[0] == 0:
        last = most if most in sizes else _round_down(most)
        return torch.linspace(0, last, len(values)).round()
    # Falling, as pack_padded_sequence wants them.
    return torch.linspace(most, math.ceil(most / 2), len(values)).round()


def _numbers_like(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a random tensor with the shape of `values` and roughly their range, in whole numbers if they are.

    The range is rounded first, so that the result reveals no real value.
    """
    finite = values[values.isfinite()]
    if finite.numel() == 0:
        return torch.zeros_like(values)
    least = float(finite.min())
    most = float(finite.max())
    if bool((finite == finite.round()).all()):
        # They may be ids or counts, for which 0 is not always valid.
        low = 1 if least >= 1 else -_round_down(int(-least))
        high = max(_round_down(int(max(most, 0))), low)
        return (torch.rand(values.shape, generator=generator, dtype=torch.float64) * (high - low + 1)).floor() + low
    mean = float(finite.mean())
    deviation = float(finite.std(correction=0))
    step = 10.0 ** math.floor(math.log10(deviation or abs(mean)))
    centre = round(mean / step) * step
    spread = round(deviation / step) * step
    drawn = centre + spread * torch.randn(values.shape, generator=generator, dtype=torch.float64)
    return drawn.clamp(math.ceil(least / step) * step, math.floor(most / step) * step) if spread else drawn


def _round_down(count: int) -> int:
    """Return the largest of 0, 1, 3, 7, 15 and so on that is at most `count`, within what float64 holds exactly."""
    return (1 << ((min(count, 1 << 52) + 1).bit_length() - 1)) - 1
