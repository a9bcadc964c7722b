"""Cuts the box decoding and NMS off torchvision's one-stage detectors, for `--no-postprocess`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.errors import InputError
from ovdeploy.tasks.base import Task


class _RawHeads(torch.nn.Module):
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.backbone = detector.backbone
        self.head = detector.head
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(detector.transform, f"image_{name}"))[:, None, None])

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.backbone((images - self.get_buffer("mean")) / self.get_buffer("std"))
        outputs: dict[str, torch.Tensor] = self.head(
            list(features.values()) if isinstance(features, dict) else [features]
        )
        return outputs


def without_postprocessing(model: TorchModel) -> TorchModel:
    """Return torchvision's SSD, RetinaNet or FCOS as a model that gives the raw outputs of its heads."""
    if not all(hasattr(model.module, part) for part in ("transform", "backbone", "head", "anchor_generator")):
        raise InputError(
            f"--no-postprocess is for torchvision's SSD, RetinaNet and FCOS, not {model.architecture}. "
            "For another detector, name a wrapper that returns the raw outputs with --arch."
        )
    metadata = dataclasses.replace(model.metadata, task=Task.name, labels=None)
    return TorchModel(_RawHeads(model.module).eval(), model.architecture, metadata)
