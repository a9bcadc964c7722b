"""The cost model, on graphs whose order of speed is known."""

import numpy as np
import openvino as ov
import pytest
from openvino import opset13

import graphs
from ovdeploy.evaluation import cost
from ovdeploy.evaluation.cost import graph_cost
from ovdeploy.graph.multiply_adds import multiply_adds
from ovdeploy.runtime.devices import quantized


@pytest.fixture(autouse=True)
def _with_vnni(monkeypatch):
    monkeypatch.setattr(cost, "int8_gain", lambda device: 4.0)


def convolution(x, name, width=64, *, int8=False):
    filters = opset13.constant(np.ones((width, x.get_output_partial_shape(0)[1].get_length(), 3, 3), np.float32))
    sides = (quantized(x, 0, 255), quantized(filters, -127, 127)) if int8 else (x, filters)
    layer = opset13.convolution(*sides, [1, 1], [1, 1], [1, 1], [1, 1])
    layer.set_friendly_name(name)
    return opset13.relu(opset13.add(layer, np.ones((1, width, 1, 1), np.float32)))


def two_layers(first=False, second=False, width=64):
    return graphs.graph(
        lambda x: convolution(convolution(x, "first", width, int8=first), "second", int8=second), (-1, 64, -1, -1)
    )


def estimate(model, side=64, **options):
    return graph_cost(model, {"x": np.zeros((1, 64, side, side))}, "CPU", **options)


def test_each_layer_is_one_kernel_with_its_bias_and_activation():
    kernels = estimate(two_layers()).kernels
    assert list(kernels) == ["first", "second"] and kernels["first"] == kernels["second"]


def test_each_layer_in_int8_saves_its_own_time():
    plain, mixed, whole = (estimate(two_layers(*int8)) for int8 in [(False, False), (True, False), (True, True)])
    assert whole.total < mixed.total < plain.total
    assert mixed.kernels["second"] == plain.kernels["second"] and 3 < plain.total / whole.total < 4


def test_a_device_without_int8_arithmetic_gains_nothing(monkeypatch):
    monkeypatch.setattr(cost, "int8_gain", lambda device: 1.0)
    assert estimate(two_layers(True, True)).total >= estimate(two_layers()).total


def test_the_cost_follows_the_input_the_width_and_the_precision():
    whole = estimate(two_layers()).total
    assert whole / estimate(two_layers(), side=32).total == pytest.approx(4, rel=0.1)
    assert whole / estimate(two_layers(width=32)).total == pytest.approx(2, rel=0.1)
    assert 1.5 < whole / estimate(two_layers(), inference_precision="bf16").total < 2


@pytest.mark.parametrize(("rows", "is_faster"), [(1, True), (512, False)])
def test_integer_weights_help_only_where_reading_them_takes_the_time(rows, is_faster):
    def linear(weights):
        model = graphs.graph(lambda x: opset13.matmul(x, weights, False, False), (-1, 1024))
        return graph_cost(model, {"x": np.zeros((rows, 1024))}, "CPU").total

    packed = opset13.multiply(opset13.convert(np.ones((1024, 1024), np.int8), ov.Type.f32), np.float32(0.1))
    assert (linear(packed) < linear(opset13.constant(np.ones((1024, 1024), np.float32)))) == is_faster


def test_a_free_length_costs_time_at_every_node_and_most_on_short_inputs():
    def chain(x):
        for _ in range(10):
            x = opset13.reshape(
                opset13.relu(opset13.matmul(x, np.ones((4, 4), np.float32), False, False)), [0, 0, 4], True
            )
        return x

    def slowdown(tokens):
        feed = {"x": np.zeros((1, tokens, 4))}
        free, fixed = (graph_cost(graphs.graph(chain, (-1, length, 4)), feed, "CPU").total for length in (-1, tokens))
        return free / fixed

    assert slowdown(8) > 2 and 1 < slowdown(1_000_000) < 1.05


def test_a_size_that_depends_on_the_values_has_no_count_and_still_a_cost():
    def of_positive_rows(x):
        rows = opset13.gather(opset13.non_zero(opset13.reduce_sum(x, [1], False)), 0, 0)
        return graphs.product(opset13.gather(x, rows, 0))

    model = graphs.graph(of_positive_rows, (4, 8))
    layer = model.get_results()[0].input_value(0).get_node()
    assert multiply_adds(layer) is None
    assert graph_cost(model, {"x": np.zeros((4, 8))}, "CPU").kernels[layer.get_friendly_name()] > 0


@pytest.mark.parametrize(("gain", "least", "most"), [(2.1, 0.25, 0.35), (4.0, 0.5, 0.6)])
def test_quicker_arithmetic_gains_less_from_a_smaller_image_since_the_weights_stay(monkeypatch, gain, least, most):
    def cost_at(side):
        x = opset13.parameter([1, 512, side, side], np.float32)
        layer = opset13.convolution(x, np.ones((512, 512, 3, 3), "f"), [1, 1], [1, 1], [1, 1], [1, 1])
        return cost.cost_in_int8(ov.Model([layer], [x]), {"x": np.zeros((1, 512, side, side), "f")}, "CPU").total

    monkeypatch.setattr(cost, "int8_gain", lambda device: gain)
    assert least < cost_at(4) / cost_at(8) < most
