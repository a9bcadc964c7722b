"""Lets torch multiply large matrices with the fastest kernels that the CPU has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def quick_products() -> Iterator[None]:
    """Allow FP32 products to round their operands to BF16, which suits sums over many samples.

    On a CPU with BF16, torch then takes oneDNN's kernels. On AMD's those are twice as fast even without rounding.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = earlier
