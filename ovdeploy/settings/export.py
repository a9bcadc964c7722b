"""The settings of `export`, which every verb that exports first takes too."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ovdeploy.built_in_tasks import BUILT_IN_TASKS
from ovdeploy.settings.fields import Holds, StrPath, setting
from ovdeploy.settings.parsing import (
    fractions,
    key_values,
    literal,
    numbers,
    size,
)


@dataclass(frozen=True)
class LoadingSettings:
    """How a checkpoint's architecture is built, and which of its weights are loaded."""

    arch: str | None = setting(
        None,
        "A checkpoint's architecture: torchvision:NAME, timm:NAME, module:factory or file.py:factory.",
        metavar="SPEC",
        holds=Holds.CODE,
    )
    arch_args: Mapping[str, Any] | None = setting(
        None,
        "An argument for the --arch factory; repeatable.",
        type=list[str],
        metavar="KEY=VALUE",
        parse=partial(key_values, "num_classes=10", literal),
        flag="arch-arg",
        holds=Holds.WORDS,
    )
    key: str | None = setting(None, "The checkpoint entry that holds the weights.", metavar="NAME", holds=Holds.PUBLIC)
    trust_pickle: bool = setting(False, "Unpickle a whole module, which runs code from the file.")
    float_weights: bool = setting(False, "Load the weights without the checkpoint's NNCF quantizers.")


@dataclass(frozen=True)
class InputSettings:
    """The tensors that the model takes."""

    input_shape: Any = setting(
        None,
        "Such as 1,3,224,224 or ids=?,?:int64, where ? is dynamic; one per input.",
        type=list[str],
        metavar="SHAPE",
        holds=Holds.PUBLIC,
    )
    example: Any = setting(
        None,
        "Example arguments of forward(): .npy, .npz, .pt or file.py:function.",
        metavar="FILE",
        holds=Holds.SAMPLES,
    )
    fixed_batch: bool = setting(False, "Fix the batch size to the example's.")
    sample_rate: int | None = setting(
        None, "The model takes a waveform at this rate. Default: from its config.", type=int, metavar="HZ"
    )
    language: str | None = setting(
        None, "The language that Whisper hears, such as en. Default: detected.", metavar="CODE", holds=Holds.PUBLIC
    )


@dataclass(frozen=True)
class ImageSettings:
    """How images were prepared in training."""

    mean: float | Sequence[float] | None = setting(
        None, "The normalization mean per channel, on a 0–1 scale.", metavar="R,G,B", parse=numbers, holds=Holds.PUBLIC
    )
    std: float | Sequence[float] | None = setting(
        None, "The standard deviation per channel, on a 0–1 scale.", metavar="R,G,B", parse=numbers, holds=Holds.PUBLIC
    )
    resize: int | Sequence[int] | None = setting(
        None, "Resize the shorter side to N, or the image to HxW.", metavar="N", parse=size, holds=Holds.PUBLIC
    )
    crop: int | Sequence[int] | None = setting(
        None, "Centre-crop to N or HxW after resizing.", metavar="N", parse=size, holds=Holds.PUBLIC
    )
    interpolation: str | None = setting(
        None, "bilinear, bicubic, nearest or lanczos.", metavar="NAME", holds=Holds.PUBLIC
    )
    channel_order: str | None = setting(None, "RGB or BGR, as in training.", metavar="ORDER", holds=Holds.PUBLIC)
    pixel_range: float | Sequence[float] | None = setting(
        None,
        "Black and white in images over 8 bits, such as 0,4095.",
        metavar="LOW,HIGH",
        parse=numbers,
        holds=Holds.PUBLIC,
    )
    letterbox: bool | None = setting(None, "Keep the aspect ratio, and pad with grey. Default: by decoder.", type=bool)
    fast_decode: bool = setting(False, "Shrink large JPEGs while decoding them, which changes pixels slightly.")
    embed_preprocessing: bool = setting(False, "Take uint8 NHWC pixels, and normalize them in the graph.")


@dataclass(frozen=True)
class DetectorSettings:
    """How a detector's outputs become boxes."""

    decoder: str | Callable[..., Any] | None = setting(
        None,
        "yolov5, yolov8, yolox, end-to-end, yolov7, yolo-nas, paddle, mmdet, ssd, detr, rt-detr or file.py:function. "
        "Default: by the outputs.",
        metavar="NAME",
        holds=Holds.CODE,
    )
    score_threshold: float | None = setting(
        None, "The minimum score of a box, stored in the bundle. Default: 0.5.", type=float, metavar="SCORE"
    )
    nms_threshold: float | None = setting(
        None, "NMS drops a box that overlaps a better one by more. Default: 0.65.", type=float, metavar="IOU"
    )


@dataclass(frozen=True)
class ConversionSettings:
    """What the model's outputs mean, and how it is converted and stored."""

    task: str | None = setting(
        None,
        f"What the outputs mean: {', '.join(BUILT_IN_TASKS)}.",
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    output_range: Sequence[float] | str | None = setting(
        None,
        "An image output's values for black and white; or 'input' for the input's, or 'depth'.",
        metavar="LOW,HIGH",
        holds=Holds.PUBLIC,
    )
    exit_thresholds: float | Sequence[float] | None = setting(
        None,
        "The confidence at which a sample takes each early exit.",
        metavar="P,P",
        parse=fractions,
        holds=Holds.PUBLIC,
    )
    labels: StrPath | Sequence[str] | None = setting(
        None, "Class names, one per line or as JSON.", metavar="FILE", holds=Holds.PATH
    )
    softmax: bool = setting(False, "Apply softmax to the first output.")
    postprocess: bool = setting(True, "Keep a torchvision detector's box decoding and NMS.")
    weights_dtype: str = setting("fp32", "How weights are stored: fp32 or fp16.", metavar="TYPE", holds=Holds.PUBLIC)
    route: str | None = setting(
        None, "Force an exporter: legacy, dynamo, script or direct.", metavar="NAME", holds=Holds.PUBLIC
    )
