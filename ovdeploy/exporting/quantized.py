"""Replaces NNCF's quantizers with modules that both ONNX exporters write as standard Q/DQ pairs.

NNCF's own export needs the legacy exporter, and leaves the graph in float on the direct route.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from ovdeploy.checkpoints.nncf_internals import quantizer_grid, quantizers
from ovdeploy.errors import InputError
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.signature import Tensors


class _Pair(torch.nn.Module):
    scale: torch.Tensor
    zero_point: torch.Tensor

    def __init__(self, quantizer: Any) -> None:
        super().__init__()
        self.low, self.high, scale, zero_point, self.axis = quantizer_grid(quantizer)
        if self.high - self.low > 255:
            raise InputError(f"A quantizer has {quantizer.num_bits} bits; Q/DQ ONNX and INT8 kernels take up to 8.")
        self.integers = torch.int8 if self.low < 0 else torch.uint8
        self.must_cut = (self.low, self.high) not in ((-128, 127), (0, 255))
        shape = (-1,) if self.axis is not None else ()
        self.register_buffer("scale", scale.detach().abs().reshape(shape))
        self.register_buffer("zero_point", zero_point.reshape(shape).to(self.integers))
        spread = quantizer.scale_shape if self.axis is not None else ()
        for name, level in (("lowest", self.low), ("highest", self.high)):
            self.register_buffer(name, ((level - self.zero_point.float()) * self.scale).reshape(spread))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(self.integers)
        if self.must_cut:
            # Q/DQ always spans eight bits, so a narrower range is cut first: for a weight, once and for all.
            cut = torch.minimum(torch.maximum(x, self.get_buffer("lowest")), self.get_buffer("highest"))
            if isinstance(x, torch.nn.Parameter):
                x.data, self.must_cut = cut, False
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


def with_qdq_pairs(flat: FlatModule, example: Tensors) -> FlatModule:
    exportable = copy.deepcopy(flat.inner)
    for name, quantizer in quantizers(exportable).items():
        parent, _, child = name.rpartition(".")
        exportable.get_submodule(parent).add_module(child, _Pair(quantizer))
    flat = flat.with_inner(exportable)
    # The first call cuts the weights.
    flat.run(example)
    return flat
