"""The cost model's price for reading weights, which a smaller image does not lower."""

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.cost import estimate_cost


def share_left_by_half_the_side(int8_gain):
    def cost(side):
        x = opset13.parameter([1, 512, side, side], np.float32)
        layer = opset13.convolution(x, np.ones((512, 512, 3, 3), "f"), [1, 1], [1, 1], [1, 1], [1, 1])
        return estimate_cost(ov.Model([layer], [x]), int8_gain=int8_gain, as_if_quantized=True).total

    return cost(4) / cost(8)


def test_a_cpu_with_quicker_arithmetic_gains_less_from_a_smaller_image():
    assert 0.25 < share_left_by_half_the_side(2.1) < 0.35
    assert 0.5 < share_left_by_half_the_side(4.0) < 0.6
