import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ovdeploy
import tiny
from ovdeploy.training.fixed_point import fixed_point

IMAGES = torch.tensor(tiny.tensors(tiny.pictures(24, seed=3)[0]))
LABELS = torch.arange(24) % 3


class ToGrid(torch.autograd.Function):
    """The definition, written apart from the product's."""

    @staticmethod
    def forward(ctx, tensor, bits):
        peak = tensor.abs().max().item()
        step = 2.0 ** math.ceil(math.log2(peak / (2 ** (bits - 1) - 1))) if peak else 1.0
        return torch.round(tensor / step) * step

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class FixedConv(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, ToGrid.apply(self.weight, 4), ToGrid.apply(self.bias, 12))


class FixedNorm(nn.BatchNorm2d):
    def forward(self, x):
        statistics = (self.running_mean, self.running_var)
        statistics = statistics if self.training else [ToGrid.apply(tensor, 8) for tensor in statistics]
        weight, bias = ToGrid.apply(self.weight, 8), ToGrid.apply(self.bias, 12)
        return functional.batch_norm(x, *statistics, weight, bias, self.training)


class FixedLinear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, ToGrid.apply(self.weight, 8), ToGrid.apply(self.bias, 12))


def network(conv, norm, linear):
    torch.manual_seed(0)
    return nn.Sequential(conv(3, 8, 3), norm(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(8, 3))


def five_steps(model):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3), []
    for _ in range(5):
        optimizer.zero_grad()
        logits = model.train()(IMAGES)
        loss = functional.cross_entropy(logits, LABELS)
        loss.backward()
        optimizer.step()
        seen += [logits, loss, model.eval()(IMAGES)]
    return seen


def test_five_sgd_steps_equal_those_of_explicit_fixed_point_layers_exactly():
    plain, explicit = network(nn.Conv2d, nn.BatchNorm2d, nn.Linear), network(FixedConv, FixedNorm, FixedLinear)
    in_float = five_steps(copy.deepcopy(plain))
    with fixed_point(plain, {"*": 8, "0.weight": 4, "*.bias": 12}) as simulation:
        simulated = five_steps(plain)
    for got, wanted, unrounded in zip(simulated, five_steps(explicit), in_float, strict=True):
        assert torch.equal(got, wanted)
        assert not torch.equal(got, unrounded)
    assert all(map(torch.equal, plain.parameters(), explicit.parameters()))
    assert torch.equal(plain[1].running_var, explicit[1].running_var)
    assert plain[1].running_mean.any()
    assert simulation.layers == {"Conv2d": ("0",), "BatchNorm2d": ("1",), "Linear": ("5",)}


def test_a_given_scale_saturates_and_a_width_of_none_stays_in_float():
    layer = nn.Linear(1, 4)
    layer.load_state_dict({"weight": torch.tensor([[0.3], [-0.4], [5], [-5]]), "bias": torch.full((4,), 0.01)})
    with fixed_point(layer, {"*": 3, "bias": None}, scale=0.25):
        assert torch.equal(layer(torch.ones(1)), torch.tensor([0.25, -0.5, 0.75, -1]) + 0.01)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_module_is_as_it_was_after_an_error_and_so_is_a_copy_made_inside(model, error):
    def fail(*_):
        raise error

    own, wanted = copy.deepcopy(model), model(IMAGES)
    with pytest.raises(error), fixed_point(own, 3):
        assert not torch.equal(own(IMAGES), wanted)
        assert torch.equal(pickle.loads(pickle.dumps(own))(IMAGES), wanted)
        with own.head.register_forward_pre_hook(fail):
            own(IMAGES)
    assert torch.equal(own(IMAGES), wanted)


class Supernet(nn.Module):
    """A choice of kernel, and a width that slices shared weights and statistics."""

    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Conv2d(3, 8, size, padding=size // 2) for size in (1, 3, 5))
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8, 3)
        self.path = (0, 8)

    def forward(self, x):
        choice, width = self.path
        norm = self.norm
        shared = (tensor[:width] for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
        x = functional.batch_norm(self.choices[choice](x)[:, :width], *shared, self.training)
        return functional.linear(x.relu().mean((2, 3)), self.head.weight[:, :width], self.head.bias)


def test_a_supernet_trains_on_changing_paths_and_its_chosen_subnet_exports():
    net, rng = Supernet(), random.Random(0)
    unused, optimizer = net.choices[2].weight.clone(), torch.optim.SGD(net.parameters(), 0.1)
    with fixed_point(net, 5) as simulation:
        for _ in range(8):
            net.path = (rng.choice((0, 1)), rng.choice((4, 6)))
            optimizer.zero_grad()
            functional.cross_entropy(net(IMAGES), LABELS).backward()
            optimizer.step()
        net.eval().path = (1, 6)
        simulated = tiny.run_torch(net, IMAGES.numpy())
    assert sorted(simulation.layers["Conv2d"]) == ["choices.0", "choices.1"]
    assert torch.equal(net.choices[2].weight, unused)
    assert (net.norm.running_mean != 0).tolist() == [True] * 6 + [False] * 2
    bundle = ovdeploy.export(simulation.rounded_copy(), IMAGES[:1])
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(IMAGES.numpy()), simulated, atol=1e-5)
    assert np.abs(tiny.run_torch(net, IMAGES.numpy()) - simulated).max() > 1e-3
    assert [layer.name for layer in ovdeploy.inspect(bundle).layers if layer.kind == "convolution"] == ["choices.1"]


@pytest.mark.parametrize(
    "make", [lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), lambda: nn.LSTM(8, 8, 2)]
)
def test_fused_attention_and_recurrent_layers_are_reached(make):
    layer, x = make().eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        with fixed_point(layer, 4) as simulation:
            simulated = layer(x)[0]
        torch.testing.assert_close(simulated, simulation.rounded_copy()(x)[0])
        assert not torch.allclose(simulated, layer(x)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 1}, "from 2 to 32"),
        ({"bits": {"head": 7.5}}, "whole number"),
        ({"scale": 0.1}, "power of two"),
        ({"bits": {"head.wieght": 8}}, "Did you mean 'head.weight'"),
    ],
)
def test_bad_formats_are_refused_on_entry(model, arguments, message):
    with pytest.raises(ovdeploy.InputError, match=message), fixed_point(model, **arguments):
        pass
