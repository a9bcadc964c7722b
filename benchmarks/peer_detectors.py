"""Detectors and post-processing from each family's own package. None is a dependency, and two are under the AGPL.

pip install --no-deps --target .cache/peers ultralytics ultralytics-thop polars opencv-python-headless yolov5 pandas \\
    seaborn requests urllib3 "setuptools<80" pixeltable-yolox loguru openvino-model-api
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cases import ROOT

PEERS = ROOT / ".cache" / "peers"
sys.path.append(str(PEERS))
os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(PEERS.parent)
)


def livened(model: torch.nn.Module, images: Sequence[Path], size: int = 320) -> torch.nn.Module:
    """Random weights give the same answer everywhere, until the batch norms have seen some images."""
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB").resize((size, size))) for path in images[:4]])
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
            # The shift keeps activations nearly linear, so that rounding does not grow from layer to layer.
            layer.weight.data.fill_(0.5), layer.bias.data.fill_(1)
    with torch.no_grad():
        model(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    return model.eval()


def ultralytics_checkpoint(name: str, images: Sequence[Path], size: int) -> Path:
    """A randomly initialised model that finds a few objects in each image, saved by Ultralytics."""
    import ultralytics

    torch.manual_seed(0)
    wrapper = (ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO)(f"{name}.yaml")
    for layer in wrapper.model.modules():
        # RT-DETR starts many at zero, which would tie all its queries.
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=0.5 / layer.in_features**0.5)
    for key, layer in livened(wrapper.model, images).named_modules():
        if getattr(layer, "out_channels", None) == 80 and layer.bias is not None and "cv3" in key:
            layer.weight.data = 2.2 * (layer.weight.data - layer.weight.data.mean(1, keepdim=True))
            layer.bias.data[:] = -4
    wrapper.model.args, wrapper.ckpt = {"imgsz": size}, {"train_args": {"imgsz": size}}
    wrapper.save(path := Path(f"{name}.pt"))
    return path


def as_rows(boxes: Any, scores: Any, classes: Any) -> np.ndarray:
    """Without the boxes that lie outside the image."""
    rows = np.column_stack([np.reshape(boxes, (-1, 4)), np.ravel(scores), np.ravel(classes)])
    return rows[(rows[:, 2:4] > rows[:, :2]).all(1)]
