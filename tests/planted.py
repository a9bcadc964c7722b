"""Tiny models that plain INT8 damages in one known way, each with its data."""

import numpy as np
import torch
from torch import nn

import ovdeploy


def linear(weight, bias=0.0):
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    layer.bias.data[:] = torch.tensor(bias)
    return layer


def exported(model, inputs, **options):
    return ovdeploy.export(model, torch.tensor(inputs[:1]), output="m.ov", **options)


def rare_spikes(count=4000, every=200, classes=2):
    """The last class is marked by a spike in feature 0, which ranges from means over samples clip away."""
    rng = np.random.default_rng(1)
    inputs, is_rare = rng.uniform(-3, 3, (count, 12)).astype("f"), np.arange(count) % every == 3
    inputs[is_rare, 0] = rng.uniform(9, 12, is_rare.sum())
    inputs[np.arange(count), 1 + rng.integers(classes - 1, size=count)] = 3.5
    head, bias = np.zeros((classes, 12)), [2.5] * (classes - 1) + [0.0]
    head[np.arange(classes), [*range(1, classes), 0]] = 1
    model = nn.Sequential(linear(np.eye(12)), nn.ReLU(), linear(head, bias))
    return model, inputs, model(torch.tensor(inputs)).argmax(1).numpy()


class Rounded(nn.Module):
    """A layer whose small column rounds to nothing, since it is quantized together with a large one."""

    def __init__(self, columns=3, large=400.0):
        super().__init__()
        weight = np.zeros((columns, 8))
        weight[np.arange(columns), np.arange(columns)] = large
        weight[-1, columns - 1], weight[-1, 7] = 0.001, 1
        self.layer = linear(weight)

    def forward(self, x):
        return self.layer(x)

    @staticmethod
    def inputs(count=800):
        """Feature 7 is zero, so its weight sets the last column's range and adds nothing to it."""
        return (np.random.default_rng(2).normal(size=(count, 8)) * [1, 1, 1, 1, 1, 1, 1, 0]).astype("f")


def with_cancelling_weights(weights, factor, blocks):
    """Each block's weakest channel becomes a copy of its strongest, and huge weights on the two cancel.

    They set every filter's range, and no scale for a channel helps, as both are live. Training can narrow the range.
    """
    changed = {name: tensor.clone() for name, tensor in weights.items()}
    for block in blocks:
        filters = changed[f"{block}.conv2.weight"]
        weakest, *_, strongest = (changed[f"{block}.bn1.weight"].abs() * filters.abs().sum((0, 2, 3))).argsort()
        for name in ("conv1.weight", "bn1.weight", "bn1.bias", "bn1.running_mean", "bn1.running_var"):
            changed[f"{block}.{name}"][weakest] = changed[f"{block}.{name}"][strongest]
        filters[:, weakest] = 0
        huge = factor * filters.abs().amax((1, 2, 3))
        filters[:, weakest, 1, 1], filters[:, strongest, 1, 1] = huge, -huge
    return changed
