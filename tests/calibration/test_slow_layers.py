"""Layers that INT8 would slow down stay in float."""

import numpy as np
import pytest
from openvino import opset13

import graphs
import ovdeploy
import tiny_text
from ovdeploy.calibration import slow_layers
from ovdeploy.calibration.slow_layers import slower_in_int8
from ovdeploy.graph.attention import find_attention
from ovdeploy.graph.operators import LAYOUT_CHANGES

WITHOUT_VNNI = 2.1


@pytest.fixture(autouse=True)
def _without_vnni(monkeypatch):
    monkeypatch.setattr(slow_layers, "int8_gain", lambda device: WITHOUT_VNNI)


def convolutions(*layers):
    """Return a graph of convolutions, each given as its input channels, output channels and size, and a feed for it."""

    def network(x):
        for index, (inputs, outputs, size) in enumerate(layers):
            filters = np.ones((outputs, inputs, size, size), np.float32)
            x = opset13.convolution(x, filters, [1, 1], [size // 2] * 2, [size // 2] * 2, [1, 1])
            x.set_friendly_name(f"layer{index}")
            x = opset13.relu(x)
        return x

    shape = (1, layers[0][0], 128, 128)
    return graphs.graph(network, shape), {"x": np.zeros(shape, np.float32)}


@pytest.mark.parametrize(("channels", "wanted"), [(1, {"layer0"}), (3, set())])
def test_a_wide_filter_on_one_channel_stays_in_float_since_int8_pads_it_to_four(channels, wanted):
    assert slower_in_int8(*convolutions((channels, 32, 7), (32, 16, 1)), "CPU", None) == wanted


def test_the_only_layer_is_quantized_as_asked():
    assert not slower_in_int8(*convolutions((1, 32, 7)), "CPU", None)


def test_a_layer_that_takes_no_notable_time_is_quantized_like_the_rest():
    assert not slower_in_int8(*convolutions((1, 32, 7), (32, 512, 5), (512, 64, 3)), "CPU", None)


@pytest.mark.parametrize(("target", "is_quantized"), [(None, False), ("vnni", True)])
def test_attention_is_quantized_only_for_a_device_with_an_int8_dot_product(text_bundle, target, is_quantized):
    options = {"target_device": target, "drop": 1, "confidence": 0.5, "output": "out.ov"}
    result = ovdeploy.quantize(text_bundle, list(tiny_text.TEXTS), **options)
    (attention,) = find_attention(result.bundle.read_model())
    queries = attention.scoring.input_value(0).get_node()
    while queries.get_type_name() in LAYOUT_CHANGES:
        queries = queries.input_value(0).get_node()
    assert (queries.get_type_name() == "FakeQuantize") == is_quantized
    assert not result.float_layers
