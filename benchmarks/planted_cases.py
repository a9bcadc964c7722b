"""Tiny models and seeded data, each in two forms: with a fault planted, and without it as a control.

A sample is a grid of cells. Each cell has one feature for each class, and one more that no output uses. INT8 gives
all of a tensor's features one range, so a feature is lost if it lies far outside that range, or far inside it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

CLASSES = 4
GRIDS = {
    "classification": 1,
    "multi-label": 1,
    "regression": 1,
    "segmentation": 6,
    "detection": 2,
    "other": 6,
    "image-to-image": 12,
}
TASKS = tuple(GRIDS)
WITH_CLASSES = ("classification", "multi-label", "segmentation", "detection")
_BOXES = torch.tensor([[0.0, 0, 1, 1], [1, 0, 2, 1], [0, 1, 1, 2], [1, 1, 2, 2]])


class Net(nn.Module):
    """Output `k` is `scales[k] * feature k + offsets[k]`, by way of two layers, in the form that the task gives."""

    def __init__(self, task: str, scales: Any = 1.0, offsets: Any = 0.0, tail: Callable[..., Any] | None = None):
        super().__init__()
        self.task, self.tail = task, tail
        self.hidden, self.head = nn.Conv2d(CLASSES + 1, 2 * CLASSES, 1, bias=False), nn.Conv2d(2 * CLASSES, CLASSES, 1)
        picks = torch.eye(CLASSES, CLASSES + 1)
        self.hidden.weight.data[..., 0, 0] = torch.cat([picks, -picks])
        gains = torch.diag(torch.ones(CLASSES) * torch.tensor(scales).float())
        self.head.weight.data[..., 0, 0] = torch.cat([gains, -gains], 1)
        self.head.bias.data[:] = torch.tensor(offsets)

    def forward(self, x: torch.Tensor) -> Any:
        y = self.head(self.hidden(x).relu())
        if self.tail:
            y = self.tail(y)
        if self.task == "detection":
            scores, labels = y.flatten(2).softmax(1).max(1)
            return {"boxes": _BOXES.expand(x.shape[0], 4, 4), "scores": scores, "labels": labels}
        if self.task == "image-to-image":
            return y[:, 1:]
        return y.flatten(1) if GRIDS[self.task] == 1 else y


@dataclass(frozen=True)
class Case:
    model: Net
    # Draws so many inputs, with their targets.
    draw: Callable[[int], tuple[Any, Any]]
    count: int = 1000
    has_labels: bool = True
    names_task: bool = True
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def cells(task: str, rng: np.random.Generator, count: int, rare: float | None = None) -> tuple[Any, Any]:
    """Features and targets. With `rare`, the last class is in one sample of 200, and its feature has that value."""
    shape = (count, GRIDS[task], GRIDS[task])
    if task not in WITH_CLASSES:
        x = rng.uniform(-2, 2, (count, CLASSES + 1, *shape[1:]))
        return x.astype("f"), x[:, :CLASSES] + rng.normal(0, 0.3, x[:, :CLASSES].shape)
    classes = rng.integers(CLASSES - bool(rare), size=shape)
    if rare:
        classes[rng.permutation(count)[: count // 200], 0, 0] = CLASSES - 1
    marks = np.eye(CLASSES)[classes].transpose(0, 3, 1, 2)
    if task == "multi-label":
        marks[:, :2] = rng.random(marks[:, :2].shape) < 0.4
    x = rng.normal(0, 0.55, (count, CLASSES + 1, *shape[1:]))
    x[:, :CLASSES] += marks * [[[3.0]], [[3.0]], [[3.0]], [[rare or 3.0]]]
    if rare:
        x[:, CLASSES - 1] = np.where(marks[:, -1], x[:, CLASSES - 1], x[:, CLASSES - 1].clip(max=0))
    return x.astype("f"), marks if task == "multi-label" else classes


def plain(task: str, rng: np.random.Generator) -> Case:
    net = Net(task, 3.0, -4.5) if task in WITH_CLASSES else Net(task)
    return Case(net, lambda count: cells(task, rng, count), count=1000 if GRIDS[task] == 1 else 300)


def rare_class(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """Its feature lies far above the usual range, so the quantizer clips it to below the threshold."""
    peak = rng.uniform(14, 20) if planted else 3.0
    net = Net(task, 3.0, [-4.5, -4.5, -4.5, -1.5 * peak])
    return Case(net, lambda count: cells(task, rng, count, peak), count=4000 if GRIDS[task] == 1 else 3000)


def rare_class_without_labels(task: str, rng: np.random.Generator, planted: bool) -> Case:
    return dataclasses.replace(rare_class(task, rng, planted), has_labels=False)


def _with_small_feature(task: str, rng: np.random.Generator, size: float, scales: Any, offsets: Any = 0.0) -> Case:
    """The last output comes from a feature that is `size` times the others. Small ones round to nothing."""
    sizes = np.r_[np.ones(CLASSES - 1), size]

    def draw(count: int) -> tuple[Any, Any]:
        x, y = cells(task, rng, count)
        x[:, CLASSES - 1] *= size
        return x, y * np.reshape(scales, (-1, 1, 1)) + np.reshape(offsets, (-1, 1, 1))

    return dataclasses.replace(plain(task, rng), model=Net(task, scales / sizes, offsets), draw=draw)


def largest_column(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """One column's offset keeps it the largest, whatever becomes of the others."""
    case = _with_small_feature(task, rng, rng.uniform(0.001, 0.003) if planted else 1, np.ones(CLASSES), [400, 0, 0, 0])
    return dataclasses.replace(case, has_labels=False, names_task=False)


def small_beside_large(task: str, rng: np.random.Generator, planted: bool) -> Case:
    scales = np.r_[np.full(CLASSES - 1, rng.uniform(200, 640)), 0.25]
    case = _with_small_feature(task, rng, rng.uniform(0.001, 0.003) if planted else 1, scales)
    if task == "other":
        return dataclasses.replace(case, has_labels=False)
    return dataclasses.replace(case, options={"metric": "mse", "relative": True})


def lost_colour(task: str, rng: np.random.Generator, planted: bool) -> Case:
    case = _with_small_feature(task, rng, rng.uniform(0.001, 0.003) if planted else 1, np.ones(CLASSES))
    return dataclasses.replace(case, has_labels=bool(rng.integers(2)))


def loose_budget(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """The default budget, on an error that is far below it. The control asks for a relative one."""
    scales = np.full(CLASSES, rng.uniform(0.001, 0.01))
    case = _with_small_feature(task, rng, rng.uniform(0.001, 0.003) if planted else 1, scales)
    return dataclasses.replace(case, options={"metric": "mse", "relative": not planted})


def near_copies(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """All the data shows a few scenes, so it cannot vouch for others."""
    case = plain(task, rng)

    def draw(count: int) -> tuple[Any, Any]:
        x, y = case.draw(scenes := int(rng.integers(8, 16)))
        rows = np.arange(count) % scenes
        return x[rows] + rng.normal(0, 0.003, x[rows].shape).astype("f"), y[rows]

    return dataclasses.replace(case, draw=draw) if planted else case


def label_order(task: str, rng: np.random.Generator, planted: bool) -> Case:
    case, shift = plain(task, rng), int(rng.integers(1, CLASSES))

    def draw(count: int) -> tuple[Any, Any]:
        x, y = case.draw(count)
        return x, (y + shift) % CLASSES if y.ndim == 3 else np.roll(y, shift, 1)

    return dataclasses.replace(case, draw=draw) if planted else case


def white_masks(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """Masks of 0 and 255, and a foreground whose feature rounds to nothing."""
    size = rng.uniform(0.001, 0.003) if planted else 1

    def draw(count: int) -> tuple[Any, Any]:
        x, classes = cells(task, rng, count)
        x[:, CLASSES - 1] *= size
        return x, (classes == CLASSES - 1).astype("u1") * 255

    return Case(Net(task, [1, 1, 1, 3 / size], [0, 0, 0, -4.5], lambda y: y[:, -1:]), draw, count=300)


def not_finite(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """A logarithm of a small feature, which INT8 rounds to zero in one sample of 50."""
    case, least = plain(task, rng), 1e-4 if planted else 1.0

    def draw(count: int) -> tuple[Any, Any]:
        x, y = case.draw(count)
        x[:, CLASSES] = np.where(rng.random(x[:, 0].shape) < 0.02, least, 2.0)
        return x, y

    class WithLogarithm(Net):
        def forward(self, x: torch.Tensor) -> Any:
            self.tail = lambda y: y + 0.001 * self.side(x).log()
            return super().forward(x)

    net = WithLogarithm(task)
    net.load_state_dict(case.model.state_dict())
    net.side = nn.Conv2d(CLASSES + 1, 1, 1, bias=False)
    net.side.weight.data[0, :, 0, 0] = torch.eye(CLASSES + 1)[-1]
    return dataclasses.replace(case, model=net, draw=draw)


def other_cpu(task: str, rng: np.random.Generator, planted: bool) -> Case:
    """Full-range weights, loaded on a CPU without VNNI."""
    case = plain(task, rng)
    return dataclasses.replace(case, options={"target_device": "vnni"}) if planted else case


# Each kind of fault, and the tasks that it can occur in.
KINDS: dict[str, tuple[Callable[[str, np.random.Generator, bool], Case], tuple[str, ...]]] = {
    "a rare class is lost": (rare_class, WITH_CLASSES),
    "the same, without labels": (rare_class_without_labels, WITH_CLASSES),
    "the largest column stays": (largest_column, ("regression", "other")),
    "large numbers hide small ones": (small_beside_large, ("regression", "other")),
    "a colour channel is lost": (lost_colour, ("image-to-image",)),
    "the budget dwarfs the error": (loose_budget, ("regression", "other")),
    "near-copies": (near_copies, TASKS),
    "labels in another order": (label_order, TASKS),
    "masks of 0 and 255": (white_masks, ("segmentation",)),
    "NaN or infinity": (not_finite, TASKS),
    "full-range weights": (other_cpu, TASKS),
}
