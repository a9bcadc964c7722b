"""How an image or a text becomes the model's tensors: one definition for every verb."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError
from ovdeploy.results import with_tuples

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
COLORS = ("RGB", "BGR", "L")
TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize, crop the centre, scale to 0–1, then normalise. Sizes are (height, width)."""

    # One number is the shorter side, with the aspect ratio kept; two are the exact size.
    resize: int | tuple[int, int] | None = None
    longest_side: int | None = None
    crop: tuple[int, int] | None = None
    interpolation: str = "bilinear"
    color: str = "RGB"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: str = "NCHW"
    # The graph normalises by itself, and takes uint8 pixels.
    embedded: bool = False
    # Libraries round differently. torchvision cuts the longer side down and rounds the crop's
    # offset; transformers rounds the offset down.
    rounding: str = "torchvision"
    kind: str = "image"

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels) or not all(map(math.isfinite, values)):
                raise InputError(
                    f"{name} is {_numbers(values)}, but the model's images have {self.channels} "
                    "channel(s): give one finite number, or one for each channel."
                )
        if min(self.std) <= 0:
            raise InputError(f"std is {_numbers(self.std)}; every value must be above zero.")
        if self.interpolation not in INTERPOLATIONS or self.color not in COLORS:
            raise InputError(f"Unknown interpolation '{self.interpolation}' or colour '{self.color}'.")

    @property
    def channels(self) -> int:
        return 1 if self.color == "L" else 3

    @property
    def size(self) -> tuple[int, int] | None:
        """The size of every result, or None where it follows the image."""
        return self.crop or (self.resize if isinstance(self.resize, tuple) else None)

    def __str__(self) -> str:
        steps = ["greyscale" if self.color == "L" else self.color]
        if isinstance(self.resize, tuple):
            steps.append(f"resize to {self.resize[0]}×{self.resize[1]} ({self.interpolation})")
        elif self.resize:
            limit = f", longer at most {self.longest_side}" if self.longest_side else ""
            steps.append(f"shorter side to {self.resize}{limit} ({self.interpolation})")
        if self.crop:
            steps.append(f"centre crop {self.crop[0]}×{self.crop[1]}")
        if any(self.mean) or set(self.std) != {1.0}:
            steps.append(f"mean {_numbers(self.mean)}, std {_numbers(self.std)}")
        else:
            steps.append("values in 0–1")
        return "; ".join(steps) + (" (normalised in the graph)" if self.embedded else "")


@dataclass(frozen=True)
class TextPreprocessing:
    """Tokenise with the bundle's tokenizer.json."""

    max_length: int
    pad_id: int = 0
    pad_side: str = "right"
    kind: str = "text"

    def __str__(self) -> str:
        return f"the bundle's tokenizer, at most {self.max_length} tokens"


Preprocessing = ImagePreprocessing | TextPreprocessing


def preprocessing_from_json(stored: Mapping[str, Any]) -> Preprocessing:
    fields = with_tuples(stored)
    return TextPreprocessing(**fields) if stored["kind"] == "text" else ImagePreprocessing(**fields)


def _numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.6g}" for value in values)
