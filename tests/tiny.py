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


class PatchDetector(nn.Module):
    """Finds the box around the red pixels, as class 1, and around the green ones, as class 2."""

    def __init__(self):
        super().__init__()
        self.colours = nn.Conv2d(3, 2, 1, bias=False)
        with torch.no_grad():
            self.colours.weight.copy_(torch.tensor([[1.0, -1, -1], [-1, 1, -1]])[:, :, None, None])

    def forward(self, x):
        found = (self.colours(x)[0] > 0.5).float()
        spans = []
        for present in (found.amax(1), found.amax(2)):
            places = torch.arange(present.shape[1]).float()
            spans.append(((places + (1 - present) * 1000).amin(1), ((places + 1) * present).amax(1)))
        boxes = torch.stack([spans[0][0], spans[1][0], spans[0][1], spans[1][1]], 1)
        return [
            {"boxes": boxes, "scores": found.amax((1, 2)) * torch.tensor([0.9, 0.8]), "labels": torch.tensor([1, 2])}
        ]


def patches(box, colour, size=(64, 128)):
    """A black image with one rectangle (left, top, right, bottom) in one colour channel."""
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2], colour] = 255
    return pixels


def photos(count, size=(32, 32)):
    """Smooth patches of colour, unlike each other."""
    coarse = np.random.default_rng(0).integers(30, 226, (count, 4, 4, 3), np.uint8)
    return np.stack([Image.fromarray(one).resize(size[::-1], Image.Resampling.BICUBIC) for one in coarse])


def write_pairs(folder, count, names=("lr/{}.png", "hr/{}.png")):
    large = photos(count)
    small = np.stack([Image.fromarray(one).reduce(2) for one in large])
    for name, side in zip(names, (small, large), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(side):
            Image.fromarray(pixels).save(folder / name.format(number))
    return small, large


def upscaler():
    """Repeats each pixel four times."""
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.PixelShuffle(2))
    model[0].weight.data[:], model[0].bias.data[:] = torch.eye(3).repeat_interleave(4, 0)[:, :, None, None], 0
    return model


def colour_segmenter():
    """A pixel's class is its brightest channel."""
    model = nn.Conv2d(3, 3, 1, bias=False)
    with torch.no_grad():
        model.weight.copy_(torch.eye(3)[:, :, None, None])
    return model
