"""One tiny detector of red and green patches, whose head is written in the form of each family."""

import numpy as np
import torch
from PIL import Image
from torch import nn

SIZE, STRIDES = (64, 96), (8, 16, 32)
GRID = torch.tensor([(x, y, s) for s in STRIDES for y in range(SIZE[0] // s) for x in range(SIZE[1] // s)]).float()
LABELS = ["red", "green", "blue"]
FAMILIES = ("yolov5", "yolov8", "yolox", "end-to-end", "ssd", "detr", "rt-detr")
_IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Head(nn.Module):
    """It takes its family's pixels. Dense heads give each patch twice: at 0.9, and a pixel to the right at 0.7."""

    def __init__(self, family):
        super().__init__()
        self.family, self.colours = family, nn.Conv2d(3, 3, 1, bias=False)
        self.colours.weight.data[..., 0, 0] = 2 * torch.eye(3) - 1

    def objects(self, x):
        if self.family in ("yolox", "ssd"):
            x = x.flip(1) / 255
        if self.family == "detr":
            x = x * _IMAGENET[1] + _IMAGENET[0]
        found, edges = (self.colours(x) > 0.45).float(), []
        for present in (found.amax(2), found.amax(3)):
            places = torch.arange(present.shape[2]).float()
            edges.append(((places + (1 - present) * 999).amin(2), ((places + 1) * present).amax(2)))
        (left, right), (top, bottom) = edges
        seen = found.amax((2, 3))[..., None]
        boxes = torch.stack([left, top, right, bottom], -1) * seen + torch.tensor([20.0, 20, 30, 30]) * (1 - seen)
        return boxes, 0.9 * seen * torch.eye(3) + 1e-4

    def forward(self, x):
        boxes, scores = self.objects(x)
        shares = boxes / torch.tensor(SIZE[::-1] * 2)
        classes, best = torch.arange(3.0)[:, None] + 0 * boxes[..., :1], scores.amax(2, keepdim=True)
        if self.family == "end-to-end":
            return torch.cat([boxes, best, classes], 2)
        if self.family == "ssd":
            rows = torch.cat([0 * best, classes, best, shares], 2)
            # What follows the end of the list is left over from earlier calls.
            return torch.cat([rows, -1 + 0 * rows[:, :1], 0.95 + 0 * rows[:, :1], rows[:, :1]], 1)[None]
        if self.family == "detr":
            return torch.cat([scores, 1 - best], 2).log(), centred(shares)
        if self.family == "rt-detr":
            return (scores / (1 - scores)).log(), centred(shares)
        rest = len(GRID) * (3 if self.family == "yolov5" else 1) - 6
        boxes = torch.cat([boxes, boxes + torch.tensor([1.0, 0, 1, 0]), boxes[:, :1].repeat(1, rest, 1)], 1)
        scores = torch.cat([scores, scores * 7 / 9, 0 * scores[:, :1].repeat(1, rest, 1)], 1)
        table = centred(boxes)
        if self.family == "yolov8":
            return torch.cat([table, scores], 2).transpose(1, 2)
        if self.family == "yolox":
            table = torch.cat([table[..., :2] / GRID[:, 2:] - GRID[:, :2], (table[..., 2:] / GRID[:, 2:]).log()], 2)
        return torch.cat([table, 0.95 + 0 * scores[..., :1], scores / 0.95], 2)


def centred(boxes):
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def decode_yolox(head):
    """As a user would write it, in place."""
    head[..., :2] = (head[..., :2] + GRID[:, :2]) * GRID[:, 2:]
    half = head[..., 2:4].exp() * GRID[:, 2:] / 2
    return torch.cat([head[..., :2] - half, head[..., :2] + half], 2), head[..., 4:5] * head[..., 5:]


def photo(objects, size=(256, 192)):
    """From pairs of a class and a box; `size` is (height, width)."""
    pixels = np.zeros((*size, 3), np.uint8)
    for colour, (left, top, right, bottom) in objects:
        pixels[top:bottom, left:right, colour] = 255
    return Image.fromarray(pixels)


def scenes(count, seed=0):
    """The objects of some photos: none, or up to three side by side."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        colours = rng.permutation(3)[: rng.integers(4)].tolist()
        tops = (4 * rng.integers(0, 24, 3)).tolist()
        yield [(c, (64 * n + 4, tops[n], 64 * n + 60, tops[n] + 120 + 4 * c)) for n, c in enumerate(colours)]
