"""Whether a device's INT8 sums saturate, which no OpenVINO property tells.

Without VNNI, x86 adds pairs of 8-bit products in 16 bits, and two products of 255 and 127 do not fit.
"""

from __future__ import annotations

import functools

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.devices import core

_CHANNELS = 32


def quantized(node: ov.Node, low: int, high: int) -> ov.Node:
    """`node` rounded to the integers from `low` to `high`."""
    limits = [opset13.constant(np.float32(limit)) for limit in (low, high, low, high)]
    return opset13.fake_quantize(node, *limits, high - low + 1)


@functools.cache
def saturates(device: str) -> bool:
    pixels = opset13.parameter([1, _CHANNELS, 4, 4], np.float32)
    weights = opset13.constant(np.full((_CHANNELS, _CHANNELS, 1, 1), 127, np.float32))
    layer = opset13.convolution(
        quantized(pixels, 0, 255), quantized(weights, -127, 127), [1, 1], [0, 0], [0, 0], [1, 1]
    )
    with lifecycle.in_openvino():
        compiled = core().compile_model(ov.Model([layer], [pixels]), device, {"INFERENCE_PRECISION_HINT": "f32"})
        total = compiled(np.full((1, _CHANNELS, 4, 4), 255, np.float32))[0].min()
    return bool(total < 0.99 * 255 * 127 * _CHANNELS)
