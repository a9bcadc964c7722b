"""Replaces the loop in which Mask R-CNN pastes masks into the image, which OpenVINO cannot convert."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@contextlib.contextmanager
def masks_without_a_loop() -> Iterator[None]:
    """Replace torchvision's `paste_masks_in_image` during the `with` block by a version that has no loop.

    OpenVINO cannot convert Mask R-CNN's loop over masks. Nothing is done if torchvision's detectors are not imported.
    """
    transform: Any = sys.modules.get("torchvision.models.detection.transform")
    if transform is None:
        yield
        return
    original = transform.paste_masks_in_image
    transform.paste_masks_in_image = _pasted
    try:
        yield
    finally:
        transform.paste_masks_in_image = original


def _pasted(masks: Tensor, boxes: Tensor, size: Sequence[Any]) -> Tensor:
    """Resize each mask to its box and place it in an image of `size`, with matrix products in place of a loop."""
    side = int(masks.shape[-1]) + 2
    centres = (boxes[:, 2:] + boxes[:, :2]) * 0.5
    halves = (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (side / (side - 2))
    first, last = ((centres + sign * halves).to(torch.int64).float() for sign in (-1, 1))

    def weights(axis: int, length: Any) -> Tensor:
        places = torch.arange(length).float() - first[:, axis, None]
        width = (last - first + 1)[:, axis, None]
        sources = ((places + 0.5) * side / width.clamp(min=1) - 0.5).clamp(0, side - 1)
        is_inside = ((places >= 0) & (places < width)).float()
        return (1 - (sources[..., None] - torch.arange(side)).abs()).clamp(min=0) * is_inside[..., None]

    return (weights(1, size[0]) @ functional.pad(masks, (1,) * 4)[:, 0] @ weights(0, size[1]).transpose(1, 2))[:, None]
