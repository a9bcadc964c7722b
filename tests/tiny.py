"""Tiny real models and data for the tests. It is also a file that `--arch` can name."""

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ("blue", "green", "red")
SIZE = 16
ARCH = f"{__file__}:TinyNet"
SHAPE = (1, 3, SIZE, SIZE)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return self.conv2(self.bn1(self.conv1(x)).relu()).relu()


class TinyNet(nn.Module):
    def __init__(self, classes=3, width=16):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


def pictures(count, seed):
    """Noise with a tint that tells the class, as uint8 NHWC, and the labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    pixels = rng.integers(0, 180, (count, SIZE, SIZE, 3))
    pixels[np.arange(count), :, :, 2 - labels] += 60
    return pixels.astype(np.uint8), labels


def tensors(pixels):
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)).astype(np.float32) / 255


def write_folder(folder, pixels, labels, names=CLASSES):
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{number:03}.png")
    return folder


def trained():
    torch.manual_seed(0)
    pixels, labels = pictures(192, seed=0)
    inputs, targets = torch.tensor(tensors(pixels)), torch.tensor(labels)
    model = TinyNet()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(80):
        rows = torch.randint(len(inputs), (48,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return model.eval()


def run_torch(model, *arrays):
    with torch.no_grad():
        return model(*map(torch.tensor, arrays)).numpy()
