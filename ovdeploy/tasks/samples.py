"""A sample with its label, and the kinds of label that are more than an array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ovdeploy.signature import Array, Tensors

# In a mask: pixels that count for nothing, as in Pascal VOC.
UNLABELLED = 255


@dataclass(frozen=True)
class Objects:
    """An image's annotated objects; boxes are (left, top, right, bottom) in its own pixels."""

    boxes: Array
    classes: Array
    crowd: Array | None = None


@dataclass(frozen=True)
class Sample:
    """One item as the model takes it, with a batch axis of one where the model has a batch."""

    inputs: Tensors
    target: Any = None
    # From `Encoded`; None for ready tensors.
    context: Any = None
    name: str = ""
    # What the user grouped it by, such as a patient or a video.
    group: str | None = None
