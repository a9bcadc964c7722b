"""Dynamic activations, the step between INT8 and float: each token gets a range of its own as the model runs.

The weights and the products stay in INT8. The graph spells the scaling out, so it is the same on every CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.calibration.quantizer import set_limits
from ovdeploy.calibration.weights import Weights, add_to_bias
from ovdeploy.signature import Array


def make_dynamic(quantizer: ov.Node, layers: Sequence[ov.Node], centres: Array) -> None:
    """Rewire `quantizer` and the linear `layers` that read it, so that each token is quantized over its own range.

    `centres` holds one value for each channel. It is subtracted from the quantizer's input first, and the layers'
    biases are changed to make up for that.
    """
    values = quantizer.input_value(0)
    if centres.any():
        values = opset13.add(values, -centres.astype(np.float32)).output(0)
    reach = opset13.maximum(opset13.reduce_max(opset13.absolute(values), [-1], True), np.float32(1e-20))
    quantizer.input(0).replace_source_output(opset13.multiply(values, opset13.divide(np.float32(1), reach)).output(0))
    set_limits(quantizer, [np.array(limit, np.float32) for limit in (-128 / 127, 1) * 2])
    for layer in layers:
        weights = Weights.of(layer)
        assert weights is not None
        add_to_bias(layer, weights, weights.values[0, :, :, 0] @ centres)
        readers = layer.output(0).get_target_inputs()
        names = layer.output(0).get_names()
        restored = opset13.multiply(layer, reach)
        restored.set_friendly_name(f"{layer.get_friendly_name()}/range")
        for reader in readers:
            reader.replace_source_output(restored.output(0))
        layer.output(0).get_tensor().set_names(set())
        restored.output(0).get_tensor().set_names(names)
