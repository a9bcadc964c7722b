"""Defines the torch module that both ONNX exporters write as a QuantizeLinear and a DequantizeLinear node."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ovdeploy.errors import InputError


class Grid(NamedTuple):
    """The values that a quantizer rounds to: (n - zero_point) * scale, for each integer n from `low` to `high`.

    `axis` is the channel axis if each channel has its own scale, and None if the tensor has one scale.
    """

    low: int
    high: int
    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int | None


class QdqPair(torch.nn.Module):
    """A module that rounds a tensor to a quantizer's grid, and is exported as QuantizeLinear and DequantizeLinear."""

    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(self, grid: Grid, rank: int) -> None:
        """Set the pair up to round tensors that have `rank` axes to `grid`."""
        super().__init__()
        self.low, self.high, scale, zero_point, self.axis = grid
        if self.high - self.low > 255:
            raise InputError(
                f"A quantizer has {(self.high - self.low).bit_length()} bits; Q/DQ ONNX and INT8 kernels take up to 8. "
                "Train with 8 bits or fewer, or export the float model."
            )
        self.integers = torch.int8 if self.low < 0 else torch.uint8
        self.must_cut = (self.low, self.high) not in ((-128, 127), (0, 255))
        shape = (-1,) if self.axis is not None else ()
        self.register_buffer("scale", scale.detach().abs().reshape(shape))
        self.register_buffer("zero_point", zero_point.reshape(shape).to(self.integers))
        spread = () if self.axis is None else tuple(-1 if axis == self.axis else 1 for axis in range(rank))
        for name, level in (("lowest", self.low), ("highest", self.high)):
            self.register_buffer(name, ((level - self.zero_point.float()) * self.scale).reshape(spread))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(self.integers)
        if self.must_cut:
            # Q/DQ always spans eight bits, so a narrower range is cut first: for a weight, once and for all.
            cut = torch.minimum(torch.maximum(x, self.get_buffer("lowest")), self.get_buffer("highest"))
            if isinstance(x, torch.nn.Parameter):
                x.data = cut
                self.must_cut = False
            x = cut
        if torch.compiler.is_exporting():
            attributes: dict[str, Any] = {} if self.axis is None else {"axis": self.axis}
            for operator, dtype in (("QuantizeLinear", self.integers), ("DequantizeLinear", torch.float32)):
                inputs = (x, self.scale, self.zero_point)
                x = torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=dtype, shape=x.shape)
            return x
        zero_point = self.zero_point.int()
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, zero_point, limits.min, limits.max)
        return torch.fake_quantize_per_channel_affine(x, self.scale, zero_point, self.axis, limits.min, limits.max)
