"""The 20-layer CIFAR-10 network of He et al. (2016), section 4.2, as an example of `--arch`.

ovdeploy export resnet20-cifar10.th --arch samples/resnet20.py:resnet20 --input-shape 1,3,32,32 \
    --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
"""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.added_channels = after - before
        self.conv1 = nn.Conv2d(before, after, 3, stride=2 if self.added_channels else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.added_channels:
            # The shortcut has no weights: it subsamples by two and zero-pads the channels.
            half = self.added_channels // 2
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, half, half))
        return (residual + x).relu()


class ResNet20(nn.Module):
    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16)
        self.layer2 = _stage(16, 32)
        self.layer3 = _stage(32, 64)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(features.mean((2, 3)))


def _stage(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(Block(before, after), Block(after, after), Block(after, after))


def resnet20(num_classes: int = 10) -> nn.Module:
    return ResNet20(num_classes)
