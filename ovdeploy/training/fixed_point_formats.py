"""Defines signed fixed-point formats with a power-of-two scale, and finds each tensor's format by its name."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from ovdeploy.errors import InputError, nearest
from ovdeploy.graph.name_patterns import is_named

T = TypeVar("T")

MIN_BITS = 2
MAX_BITS = 32


@dataclass(frozen=True)
class Format:
    """A fixed-point format, whose values are `scale` times a signed integer.

    Attributes:
        bits: The width of the integer.
        scale: A power of two. If it is None, each tensor gets the finest that fits.
    """

    bits: int
    scale: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.bits, numbers.Integral) or not MIN_BITS <= self.bits <= MAX_BITS:
            raise InputError(f"A bit width is a whole number from {MIN_BITS} to {MAX_BITS}; got {self.bits!r}.")
        if self.scale is not None and (not isinstance(self.scale, numbers.Real) or math.frexp(self.scale)[0] != 0.5):
            raise InputError(f"A fixed-point scale is a power of two, such as 2**-7; got {self.scale!r}.")

    def rounded(self, tensor: torch.Tensor, whole: torch.Tensor | None = None) -> torch.Tensor:
        """Return `tensor` rounded to this format, with gradients that pass straight through.

        If `tensor` is a slice, `whole` is the tensor that it was cut from, and sets the scale.
        """
        if not tensor.numel():
            return tensor
        # Half precision cannot hold the integers of the wider formats.
        values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        top = 2 ** (self.bits - 1) - 1
        scale = self.scale or _finest_scale(values if whole is None else whole.detach(), top)
        grid = ((values / scale).round().clamp(-top - 1, top) * scale).to(tensor.dtype)
        # Adding an exact zero keeps the values on the grid; tensor + (grid - tensor) would not.
        return grid + (tensor - tensor.detach()) if tensor.requires_grad else grid


def _finest_scale(values: torch.Tensor, top: int) -> float:
    """Return the smallest power of two at which all the values fit in integers up to `top`."""
    mantissa, exponent = math.frexp(float(values.abs().max()) / top)
    return max(math.ldexp(1, exponent - (mantissa == 0.5)), torch.finfo(torch.float32).tiny)


class Formats:
    """Finds the fixed-point format of each tensor from its name, by the user's `bits` and `scale`.

    Each of those is one value for all tensors, or a mapping whose keys are tensor names, module names or globs. The
    last key that matches wins.
    """

    def __init__(self, bits: int | Mapping[str, int | None], scale: float | Mapping[str, float | None] | None) -> None:
        self._bits = dict(bits) if isinstance(bits, Mapping) else {"*": Format(bits).bits}
        self._scales = dict(scale) if isinstance(scale, Mapping) else {"*": scale}
        self._known: dict[str, Format | None] = {}
        # Made only to refuse a bad value now, and not in the step whose path first reaches it.
        for width in self._bits.values():
            Format(MAX_BITS if width is None else width)
        for step in self._scales.values():
            Format(MAX_BITS, step)

    def require_matches(self, names: Collection[str]) -> None:
        """Raise InputError if a key of the `bits` or `scale` mapping matches none of these tensor names."""
        for pattern in (*self._bits, *self._scales):
            if not any(is_named(name, [pattern]) for name in names):
                raise InputError(
                    f"'{pattern}' matches no parameter or BatchNorm statistic of the module.{nearest(pattern, names)}"
                )

    def of(self, name: str) -> Format | None:
        """Return the format of the named tensor, or None if it stays in float."""
        if name not in self._known:
            bits = _last_match(name, self._bits)
            self._known[name] = None if bits is None else Format(bits, _last_match(name, self._scales))
        return self._known[name]


def _last_match(name: str, choices: Mapping[str, T]) -> T | None:
    """Return the value of the last key of `choices` that matches `name`, or None if none does."""
    return next((choices[pattern] for pattern in reversed(list(choices)) if is_named(name, [pattern])), None)
