"""Computes NNCF's quantizers in plain torch, so that training needs no compiler.

These functions take the place of its C++ and CUDA extensions, and touch each tensor half as often as its own fallback.
"""

from __future__ import annotations

import torch
from torch import Tensor


def forward(x: Tensor, low: Tensor, span: Tensor, levels: int) -> Tensor:
    """Round `x` to the nearest of `levels` evenly spaced values, from `low` to `low + span`."""
    scale = (levels - 1) / span.float()
    return _integers(x, low, scale, levels).div_(scale).to(x.dtype)


def backward(
    gradient: Tensor, x: Tensor, low: Tensor, span: Tensor, levels: int, level_low: int, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a quantizer's straight-through gradients for its input, its range's low end and its range's width."""
    scale = (levels - 1) / span.float()
    high = low + span
    if low.numel() == 1:
        passed = torch.ops.aten.hardtanh_backward(gradient, x, low.item(), high.item())
    else:
        passed = gradient * (x.clamp(low, high) == x)
    # What the output moves when the whole grid is stretched: rounding error inside the range, the bound outside.
    stretch = _integers(x, low, scale, levels).div_(scale).mul_(gradient).addcmul_(passed, x, value=-1)
    total = stretch.sum_to_size(low.shape)
    if level_low < 0:
        # A signed symmetric range has one parameter, its high end.
        return passed, torch.zeros_like(low), total / high
    if not low.any():
        return passed, torch.zeros_like(low), total / span
    clipped = gradient.sum_to_size(low.shape) - passed.sum_to_size(low.shape)
    return passed, clipped, (total - low * clipped) / span


def _integers(x: Tensor, low: Tensor, scale: Tensor, levels: int) -> Tensor:
    least = (low * scale).round()
    scaled = x.float() * scale
    if least.numel() == 1:
        return scaled.clamp_(least.item(), least.item() + levels - 1).round_()
    return scaled.clamp_(least, least + levels - 1).round_()
