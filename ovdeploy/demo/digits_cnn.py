"""A CNN for 32×32 greyscale digits, wide enough for its convolutions to outweigh the cost of a call."""

from collections import OrderedDict

from torch import nn


def digits_cnn() -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    widths = [(1, 32, 1), (32, 64, 2), (64, 128, 1), (128, 128, 2), (128, 128, 1)]
    for number, (before, after, stride) in enumerate(widths, 1):
        layers[f"conv{number}"] = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        layers[f"bn{number}"] = nn.BatchNorm2d(after)
        layers[f"relu{number}"] = nn.ReLU()
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(128, 10))
    return nn.Sequential(layers)
