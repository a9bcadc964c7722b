import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy import training
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.nncf_internals import quantizers, range_parameters
from ovdeploy.training.initialising import _windows, fit_weights

X = torch.tensor(tiny.tensors(tiny.pictures(96, seed=3)[0]))
CALLS = [Arguments((batch,), {}) for batch in X[:64].split(8)]


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def shifted_network():
    """Inputs far from zero turn each weight's rounding into a shift of the output."""
    torch.manual_seed(0)
    norm = WithActivation(16)
    nn.init.constant_(norm.bias, 4)
    layers = [nn.Conv2d(3, 16, 3, bias=False), norm, nn.Conv2d(16, 8, 1, bias=False), nn.BatchNorm2d(8)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 144, 5)).eval()


@torch.no_grad()
def test_it_cuts_the_error_on_other_samples():
    model = shifted_network()
    wrapped = training.wrap(model, X[:64].split(8))
    before = (wrapped(X[64:]) - model(X[64:])).square().mean()
    fit_weights(wrapped, CALLS, ())
    assert (wrapped(X[64:]) - model(X[64:])).square().mean() < before / 3
    assert all((layer.weight != 0).all() for layer in wrapped.modules() if isinstance(layer, nn.Conv2d))


def test_frozen_parameters_and_masked_layers_keep_their_values():
    model = shifted_network()
    model[5].weight.data[:, ::2] = 0
    wrapped = training.wrap(model, X[:64].split(8))
    before = {name: value.clone() for name, value in training.unwrap(wrapped).state_dict().items()}
    fit_weights(wrapped, CALLS, {"0.weight", "1.bias"})
    changed = {name for name, value in before.items() if not torch.equal(value, wrapped.state_dict()[name])}
    assert changed == {"2.weight", "3.bias", "5.bias", "8.weight", "8.bias"}


@pytest.mark.parametrize(("target", "is_full"), [(None, False), ("vnni", True)])
def test_weights_keep_to_seven_bits_however_far_training_narrows_their_ranges(model, target, is_full):
    wrapped = training.wrap(model, [X], target_device=target)
    for quantizer in (one for one in quantizers(wrapped).values() if one.per_channel):
        range_parameters(quantizer)[0].data *= 0.6
    training.save_checkpoint(wrapped, "m.safetensors")
    bundle = ovdeploy.export("m.safetensors", arch=tiny.ARCH, input_shape=tiny.SHAPE)
    assert bundle.manifest.full_range_weights == is_full


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), bias=False),
        nn.Conv1d(4, 6, 3, padding="same", dilation=2, bias=False),
        nn.Conv3d(4, 6, 3, padding=1, bias=False),
    ],
)
@pytest.mark.parametrize("side", [3, 7])
def test_the_windows_are_what_the_filters_read(layer, side):
    x = torch.randn(2, 4, *[side] * len(layer.kernel_size))
    products = _windows(layer, x).flatten(-len(layer.kernel_size) - 1) @ layer.weight.flatten(1).T
    torch.testing.assert_close(products.movedim(-1, 1), layer(x))


@torch.no_grad()
def test_a_filter_that_is_larger_than_its_map_keeps_its_centre():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1)), torch.randn(64, 16, 1, 1)
    model[0].weight[:, :, ::2] *= 0.01
    wrapped = training.wrap(model, [x])
    fit_weights(wrapped, [Arguments((x,), {})], ())
    assert (wrapped(x) - model(x)).std() < 0.03 * model(x).std()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1)

    def forward(self, x):
        return self.layers(x, src_key_padding_mask=(torch.arange(5) > 3).expand(len(x), 5))[:, 0]


@torch.no_grad()
def test_a_padding_mask_does_not_hide_an_encoders_layers():
    torch.manual_seed(0)
    x = torch.randn(32, 5, 8)
    wrapped = training.wrap(Encoder().eval(), [x])
    before = wrapped.layers.layers[0].linear1.weight.clone()
    fit_weights(wrapped, [Arguments((x,), {})], ())
    assert not torch.equal(wrapped.layers.layers[0].linear1.weight, before)
