"""Gives a quantized LSTM the shared ranges that its kernel needs."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.calibration.quantizer import LIMIT_PORTS, set_limits
from ovdeploy.graph.nodes import back_through, constant_values, stored_constant
from ovdeploy.graph.operators import LAYOUT_CHANGES, RECURRENT_WEIGHTS
from ovdeploy.signature import Array

# The inputs that hold an LSTM's first hidden state and its first cell state.
_STATE_PORTS = (1, 2)


def fit_lstms_to_their_kernel(model: ov.Model, *, half_range: bool) -> None:
    """Change the ranges of each quantized LSTM in `model`, in place, to those that OpenVINO's INT8 kernel assumes.

    The kernel has one scale for both weight matrices and one for the input and the hidden state, and takes the first
    state as quantized already. NNCF's graph says none of this, and its outputs then come out far off. With
    `half_range`, the weights use only seven bits.
    """
    for layer in (node for node in model.get_ops() if node.get_type_name() == "LSTMSequence"):
        weights = [layer.input_value(port).get_node() for port in RECURRENT_WEIGHTS["LSTMSequence"]]
        values = _quantizer_before(layer.input_value(0).get_node())
        if values is not None and all(node.get_type_name() == "FakeQuantize" for node in weights):
            # NNCF's own protection against saturation skips recurrent layers.
            _share_range(weights, 2 if half_range else 1)
            _unquantize_stored_states(layer)
            _quantize_state_as(values, layer)
    model.validate_nodes_and_infer_types()


def _quantizer_before(node: ov.Node) -> ov.Node | None:
    """Return the quantizer that `node` is, or that it follows through reshaping alone; None if there is none."""
    node = back_through(node, LAYOUT_CHANGES)
    return node if node.get_type_name() == "FakeQuantize" else None


def _limits(quantizer: ov.Node) -> list[Array]:
    """Return a quantizer's input low, input high, output low and output high."""
    return [constant_values(quantizer.input_value(port).get_node()) for port in LIMIT_PORTS]


def _share_range(quantizers: list[ov.Node], headroom: int) -> None:
    """Give two quantizers the same limits: the wider of their own, times `headroom`."""
    wider = [np.where(abs(a) > abs(b), a, b) * headroom for a, b in zip(*map(_limits, quantizers), strict=True)]
    for quantizer in quantizers:
        set_limits(quantizer, wider)


def _unquantize_stored_states(layer: ov.Node) -> None:
    """Let an LSTM read its first states as they are stored, where NNCF has taken them for weights."""
    for port in _STATE_PORTS:
        quantizer = layer.input_value(port).get_node()
        if quantizer.get_type_name() == "FakeQuantize" and stored_constant(quantizer.input_value(0).get_node()):
            layer.input(port).replace_source_output(quantizer.input_value(0))


def _quantize_state_as(values: ov.Node, layer: ov.Node) -> None:
    """Give the input quantizer `values` of the LSTM `layer`, and its initial hidden state, one range that holds both.

    A quantizer is inserted on the initial state if it has none.
    """
    # The hidden state runs from -1 to 1, whatever the input does.
    reach = max(1.0, *(float(abs(limit).max()) for limit in _limits(values)))
    limits = [np.array(limit, np.float32) for limit in (-reach * 128 / 127, reach) * 2]
    set_limits(values, limits)
    state = layer.input_value(1)
    if (existing := _quantizer_before(state.get_node())) is not None:
        set_limits(existing, limits)
        return
    # With fixed shapes the first state folds into a constant, and a quantized constant there does not compile.
    source = values.input_value(0)
    axes = np.arange(len(source.get_partial_shape()))
    zero = opset13.clamp(opset13.reduce_max(source, axes), 0.0, 0.0)
    quantizer = opset13.fake_quantize(opset13.add(state, zero), *limits, 256)
    quantizer.set_friendly_name(f"{layer.get_friendly_name()}/fq_state")
    layer.input(1).replace_source_output(quantizer.output(0))
