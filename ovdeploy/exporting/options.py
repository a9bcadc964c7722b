"""Declares the options of `export`, which every verb that exports first takes too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from ovdeploy.bundle.folder import StrPath
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.data.options import DataOptions


class ImageOptions(TypedDict, total=False):
    """The options of `export` that say how an image is resized and normalised."""

    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: int | Sequence[int] | None
    crop: int | Sequence[int] | None
    interpolation: str | None
    channel_order: str | None
    pixel_range: float | Sequence[float] | None
    letterbox: bool | None
    fast_decode: bool
    embed_preprocessing: bool


class ConversionOptions(ImageOptions, total=False):
    """The options of `export` that say what the model's inputs and outputs are, and how it is converted."""

    input_shape: Any
    fixed_batch: bool
    sample_rate: int | None
    language: str | None
    task: str | None
    output_range: Sequence[float] | str | None
    decoder: str | Callable[..., Any] | None
    score_threshold: float | None
    nms_threshold: float | None
    exit_thresholds: float | Sequence[float] | None
    labels: StrPath | Sequence[str] | None
    softmax: bool
    postprocess: bool
    weights_dtype: str
    route: str | None


class ExportOptions(LoadOptions, ConversionOptions, DataOptions, total=False):
    """All keyword options of `export`: how to load the model, convert it, and read the data that checks it."""


class ModelOptions(ExportOptions, total=False):
    """The options of a verb that may export its model first: those of `export`, and an example input."""

    example: Any
