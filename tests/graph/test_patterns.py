"""The pattern finders, on graphs as OpenVINO converts them from torch."""

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13
from torch import nn
from torch.nn import functional
from torchvision.ops import SqueezeExcitation

import graphs
from ovdeploy.graph.attention import find_attention, has_attention
from ovdeploy.graph.gates import find_gates
from ovdeploy.graph.layers import find_linear_layers
from ovdeploy.graph.mlps import find_mlps
from ovdeploy.graph.nodes import constant_values
from ovdeploy.graph.postprocessing import tail_nodes

# Tracing warns of its own end, and of loops over a tensor.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")


class Layers(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.up = nn.Linear(8, 12)
        self.gate = nn.Linear(8, 12, bias=False)
        self.both = nn.Linear(8, 24)
        self.down = nn.Linear(12, 8)

    def forward(self, x):
        return self.formula(self, x)


def converted(module, shape=(2, 5, 8)):
    return ov.convert_model(module.eval(), example_input=torch.zeros(shape), input=[[-1, *shape[1:]]])


def width(layer):
    return layer.output.get_partial_shape()[-1].get_length()


def spelled_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


def gated_halves(layers, x):
    first, second = layers.both(x).chunk(2, -1)
    return layers.down(functional.gelu(first) * second)


def shared_neurons(layers, x):
    hidden = layers.up(x).relu()
    return layers.down(hidden), hidden


def test_a_linear_layer_comes_with_its_bias():
    module = Layers(lambda m, x: m.down(m.gate(x)) @ x.transpose(1, 2))
    model = converted(module)
    gate, down = find_linear_layers(model)
    assert gate.bias is None
    assert gate.output == down.input
    assert down.output.get_node().get_type_name() == "Add"
    bias = constant_values(down.bias.get_source_output().get_node())
    np.testing.assert_array_equal(bias.ravel(), module.down.bias.detach())


@pytest.mark.parametrize(
    ("formula", "widths", "is_gated"),
    [
        (lambda m, x: x + m.down(functional.gelu(m.up(x))), [12], False),
        (lambda m, x: m.down(spelled_out_gelu(m.up(x))), [12], False),
        (lambda m, x: m.down(functional.silu(m.gate(x)) * m.up(x)), [12, 12], True),
        (gated_halves, [24], True),
    ],
)
def test_an_mlp_is_found_in_each_form(formula, widths, is_gated):
    model = converted(Layers(formula))
    (mlp,) = find_mlps(model)
    assert [width(layer) for layer in mlp.up] == widths
    assert width(mlp.down) == 8
    assert mlp.is_gated == is_gated


@pytest.mark.parametrize(
    "formula", [lambda m, x: m.down(m.up(x)), lambda m, x: m.down(m.up(x).softmax(-1)), shared_neurons]
)
def test_layers_without_private_neurons_behind_an_activation_are_no_mlp(formula):
    assert find_mlps(converted(Layers(formula))) == []


def test_attention_is_found_fused_and_written_out():
    def both(x):
        x = opset13.scaled_dot_product_attention(x, x, x)
        scores = opset13.multiply(opset13.matmul(x, x, False, True), np.float32(0.3))
        return opset13.matmul(opset13.softmax(scores, -1), x, False, False)

    model = graphs.graph(both, (-1, 5, 8))
    fused, written = find_attention(model)
    assert fused.node.get_type_name() == "ScaledDotProductAttention"
    assert list(written.scoring.get_output_partial_shape(0))[1:] == [5, 5]
    assert list(written.mixing.get_output_partial_shape(0))[1:] == [5, 8]


def test_a_softmax_before_a_layer_is_no_attention():
    assert not has_attention(converted(Layers(lambda m, x: m.down(m.up(x).softmax(-1)))))


def linear_gate(layers, x):
    return layers.down(layers.up(x.mean((2, 3))).relu()).sigmoid()


@pytest.mark.parametrize(
    "module",
    [
        SqueezeExcitation(8, 4),
        SqueezeExcitation(8, 4, nn.SiLU, nn.Hardsigmoid),
        Layers(lambda m, x: x * linear_gate(m, x).view(-1, 8, 1, 1).expand_as(x)),
        Layers(lambda m, x: linear_gate(m, x)[:, :, None, None] * x),
    ],
)
def test_a_gate_is_found_in_each_form(module):
    model = converted(module, (2, 8, 6, 6))
    (gate,) = find_gates(model)
    assert [layer.get_output_partial_shape(0)[1] == 8 for layer in gate.layers] == [False, True]
    assert gate.product.output(0) == model.get_results()[0].input_value(0)


@pytest.mark.parametrize(
    "formula", [lambda m, x: x * m.down(m.up(x)).sigmoid(), lambda m, x: x.exp() * linear_gate(m, x)[..., None, None]]
)
def test_factors_that_do_not_come_from_the_pooled_map_are_no_gate(formula):
    assert find_gates(converted(Layers(formula), (2, 8, 8, 8))) == []


def test_the_tail_is_what_follows_the_last_layer_and_its_bias():
    model = graphs.graph(lambda x: opset13.exp(opset13.add(graphs.product(opset13.relu(x)), np.ones(3, np.float32))))
    assert [node.get_type_name() for node in tail_nodes(model)] == ["Exp"]
