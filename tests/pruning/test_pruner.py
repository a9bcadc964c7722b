import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune as torch_prune

import tiny
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.pruning.choosing import multiply_adds, next_block
from ovdeploy.pruning.pruner import Probes, Pruned, Pruner
from ovdeploy.pruning.thinning import thin
from resnet20 import resnet20

CALL = Arguments((torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)),), {})


class Branches(nn.Module):
    """A residual, a concatenation, a depthwise layer, a flattening and a split."""

    def __init__(self):
        super().__init__()
        self.stem, self.residual = nn.Conv2d(3, 24, 3, 2), nn.Conv2d(24, 24, 1)
        self.left, self.right = nn.Conv2d(24, 20, 1), nn.Conv2d(24, 32, 1)
        self.depthwise, self.norm = nn.Conv2d(52, 52, 3, groups=52), nn.BatchNorm2d(52)
        self.gated, self.last = nn.Conv2d(52, 32, 1), nn.Conv2d(16, 16, 3)
        self.head = nn.Linear(16 * 9, 16)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.residual(x)
        x = self.gated(self.norm(self.depthwise(torch.cat([self.left(x), self.right(x)], 1))).relu())
        return self.head(self.last(x[:, :16] * x[:, 16:].sigmoid()).relu().flatten(1))


def test_channels_go_across_residual_concatenated_and_depthwise_connections():
    model = Branches().eval()
    pruner, pruned = Pruner(model, CALL), Pruned(model)
    assert pruner.left_alone.keys() == {"gated", "head"}
    while further := pruner.step(pruned, 1e12, Probes([CALL], "logits")):
        pruned = further
    small = pruned.module
    assert [layer.out_channels for layer in (small.stem, small.residual, small.left, small.right, small.last)] == [
        8
    ] * 5
    assert (small.depthwise.groups, small.norm.num_features, small.head.in_features) == (16, 16, 72)
    assert small(*CALL.args).shape == (4, 16) and model.stem.out_channels == 24
    assert pruner.saved(pruned) == pytest.approx(pruner.most_saved)


def test_a_zero_padded_shortcut_is_found_though_the_pruned_model_would_run():
    pruner = Pruner(resnet20().eval(), CALL, ignore=["layer3.2"])
    assert [group.name for group in pruner.groups] == [f"layer{a}.{b}.conv1" for a in "123" for b in "012"][:-1]


def test_multiply_adds_are_counted_as_published():
    assert multiply_adds(resnet20(), Arguments((torch.zeros(1, 3, 32, 32),), {})).total() == 40_551_040


@pytest.mark.parametrize(
    ("width", "align", "block"), [(8, None, 0), (20, None, 4), (64, None, 8), (72, None, 8), (128, None, 16), (3, 1, 1)]
)
def test_widths_stay_aligned(width, align, block):
    assert next_block(width, align) == block


def test_the_channels_that_matter_least_go_first_whatever_their_weights(model):
    model = copy.deepcopy(model)
    # Large weights, behind a ReLU that never opens.
    model.blocks[1].bn1.bias.data[4:12] = -1e3
    model.blocks[1].conv2.weight.data[:, 4:12] = 9
    pruned = Pruner(model, CALL).step(Pruned(model), 1, Probes([CALL], "logits"))
    assert {name: sorted(gone) for name, gone in pruned.steps[0][1].items()} == {"blocks.1.conv1": list(range(4, 12))}
    torch.testing.assert_close(pruned.module(*CALL.args), model(*CALL.args))


def test_the_remaining_channels_stand_in_for_their_twins():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3)).requires_grad_(False)
    for parameter in model[0].parameters():
        parameter[8:] = parameter[:8] / 10
    model[2].weight[:, 8:] = model[2].weight[:, :8]
    pruned = Pruner(model, CALL).step(Pruned(model), 1, Probes([CALL] * 4, "values"))
    assert (pruned.module(*CALL.args) - model(*CALL.args)).std() < 0.01 * model(*CALL.args).std()


def thinned(model):
    other = Arguments((torch.randn(2, 3, 16, 16),), {})
    result = thin(model, Pruner(model, CALL).groups, [CALL, other]).module
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(result(x), model(x), atol=1e-4, rtol=1e-4)
    return result


def mask(layer, axis):
    torch_prune.remove(torch_prune.ln_structured(layer, "weight", 0.5, 1, axis), "weight")


def test_masked_filters_leave_constants_that_one_channel_carries_past_zero_padding():
    model = tiny.TinyNet().eval()
    model.blocks[0].bn1.bias.data.uniform_(0.5, 1)
    mask(model.blocks[0].conv1, 0)
    mask(model.blocks[1].conv2, 0)
    mask(model.blocks[1].conv2, 1)
    small = thinned(model)
    assert (small.blocks[0].conv1.out_channels, small.blocks[1].conv1.out_channels, small.head.in_features) == (9, 8, 8)


def test_a_residual_channel_goes_only_if_all_its_makers_are_masked():
    model = Branches().eval()
    for layer in (model.stem, model.left, model.last):
        mask(layer, 0)
    small = thinned(model)
    assert (small.stem.out_channels, small.left.out_channels, small.last.out_channels) == (24, 10, 8)
