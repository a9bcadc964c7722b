import pytest
import torch
from torch import nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.training.layers import feeding_no_layer, layers_of


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Gate(nn.Module):
    def forward(self, x):
        return Through.apply(x)


@pytest.mark.parametrize("ending", [torch.clone, torch.detach, torch.argmax])
def test_heads_are_found_behind_custom_autograd_functions_whose_graph_is_freed(ending):
    model = nn.Sequential(nn.Linear(2, 2), Gate(), nn.Linear(2, 2), Gate(), nn.Linear(2, 2), Gate())
    model.register_forward_hook(lambda _, args, output: ending(output))
    call = Arguments((torch.ones(1, 2),), {})
    assert feeding_no_layer(model, layers_of(model), call) == ["4"]
    assert feeding_no_layer(model, {name: model[int(name)] for name in "135"}, call) == ["5"]
