"""An OpenVINO graph in torch gives the outputs and the gradients of the torch model that it came from."""

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13
from torch import nn
from torch.nn import functional

from ovdeploy.errors import InputError
from ovdeploy.graph.layers import find_linear_layers
from ovdeploy.training.graph_module import GraphModule


def compile_model(model):
    return ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(6, 8)
        self.function = function

    def forward(self, x):
        return self.function(self.linear(x.sin()))


def attention(x):
    heads = x.reshape(x.shape[0], x.shape[1], 2, 4).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads * 2, -heads, is_causal=True)


def rotary(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1) * x[:, :1].tanh() + x[..., ::2].repeat(1, 1, 2)


FUNCTIONS = {
    "attention": attention,
    "rotary": rotary,
    "norms": lambda x: functional.normalize(functional.layer_norm(functional.gelu(x), [8]).mean(1), dim=-1),
    "masks": lambda x: torch.where(x > 0.1, x, x.clamp(-0.2, 0) / 3).softmax(1).amax(-1),
    "indices": lambda x: x.gather(2, x.argmax(2, keepdim=True))[:, -1].unsqueeze(0) + x.flip(1)[:, 0].sum(),
    "windows": lambda x: functional.pad(functional.silu(x).roll(1, 1), (1, 0, 0, 2)).split([4, 5], -1)[1].pow(2),
    "filters": lambda x: functional.conv1d(x.transpose(1, 2), torch.ones(8, 2, 3), padding=1, groups=4),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_outputs_and_gradients_are_torch_s_own(name):
    torch.manual_seed(0)
    original = Around(FUNCTIONS[name]).eval()
    graph = ov.convert_model(original, example_input=torch.randn(2, 5, 6), input=[-1, -1, 6])
    layer = find_linear_layers(graph)[0]
    module = GraphModule(graph, [layer.product], compile_model)
    weights = module.parameter(layer.product.input_value(1))

    x = torch.randn(3, 7, 6)
    wanted = original(x)
    (got,), (read,) = module({"x": x.numpy()}, [layer.input])
    direction = torch.randn(wanted.shape)
    wanted.backward(direction)
    got.backward(direction)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(read, x.sin(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(weights.grad, original.linear.weight.grad, atol=1e-4, rtol=1e-3)
    assert read.grad.abs().sum() > 0


def test_an_operator_without_a_gradient_is_named():
    x = opset13.parameter([2, 4], np.float32)
    product = opset13.matmul(x, np.eye(4, dtype=np.float32), False, False)
    graph = ov.Model([opset13.atan(product)], [x])
    with pytest.raises(InputError, match="operator Atan"):
        GraphModule(graph, [product], compile_model)
