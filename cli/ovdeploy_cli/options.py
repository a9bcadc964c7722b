"""The options that several commands share, each declared once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

MODEL_HELP = "A bundle, or anything that export takes. By default, the only float bundle in this folder."
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)]
Data = Annotated[
    str | None, typer.Option(metavar="PATH", help="Labelled samples. By default, what the bundle recorded, or ./data.")
]
Device = Annotated[str, typer.Option(metavar="NAME", help="The OpenVINO device to run on.")]
MetricName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="top1, top5, f1, miou, map, mse, mae, agreement or file.py:function. By default, the usual one.",
    ),
]
LowerIsBetter = Annotated[bool, typer.Option("--lower-is-better", help="For your own metric.")]
Samples = Annotated[int | None, typer.Option(metavar="N", help="Score on this many samples, not on all.")]
Mode = Annotated[str, typer.Option(metavar="NAME", help="What fast means: latency or throughput.")]
Launcher = Annotated[str, typer.Option(metavar="NAME", help="What starts the other processes: local or ray.")]
InferencePrecision = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="f32, f16, bf16 or auto. By default, what the bundle was judged at."),
]
ResultFile = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results to a .json or .csv file.")
]
Output = Annotated[str | None, typer.Option("--output", "-o", metavar="DIR", help="Where to write the result.")]


def csv_of(what: str) -> Any:
    return typer.Option(metavar="FILE", help=f"Write {what} as CSV.")


def plot_of(what: str) -> Any:
    return typer.Option(metavar="FILE", help=f"Draw {what} as PNG.")


def in_panel(panel: str, text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_MODEL, _INPUTS, _IMAGES, _CONVERSION = ("Export: model", "Export: inputs", "Export: images", "Export: conversion")
_DATA = "Reading data"


def loading(
    arch: Annotated[
        str | None,
        in_panel(_MODEL, "torchvision:NAME, timm:NAME, package.module:factory or file.py:factory.", metavar="SPEC"),
    ] = None,
    arch_args: Annotated[
        list[str] | None,
        in_panel(_MODEL, "An argument for the factory; repeatable.", "--arch-arg", metavar="KEY=VALUE"),
    ] = None,
    key: Annotated[str | None, in_panel(_MODEL, "Which weights in the checkpoint to take.", metavar="NAME")] = None,
    trust_pickle: Annotated[
        bool, in_panel(_MODEL, "Unpickle a whole module, running its code.", "--trust-pickle")
    ] = False,
    float_weights: Annotated[
        bool, in_panel(_MODEL, "Leave out a checkpoint's NNCF quantizers.", "--float-weights")
    ] = False,
) -> None: ...


def converting(
    input_shape: Annotated[
        list[str] | None,
        in_panel(
            _INPUTS,
            "Such as 1,3,224,224 or ids=?,?:int64, where ? is a free axis; one for each input.",
            metavar="SHAPE",
        ),
    ] = None,
    example: Annotated[
        str | None, in_panel(_INPUTS, "The arguments of forward: .npy, .npz, .pt or file.py:function.", metavar="FILE")
    ] = None,
    fixed_batch: Annotated[bool, in_panel(_INPUTS, "Keep the example's batch size.", "--fixed-batch")] = False,
    mean: Annotated[str | None, in_panel(_IMAGES, "For each channel, on a 0–1 scale.", metavar="R,G,B")] = None,
    std: Annotated[str | None, in_panel(_IMAGES, "For each channel, on a 0–1 scale.", metavar="R,G,B")] = None,
    resize: Annotated[str | None, in_panel(_IMAGES, "The shorter side, or an exact HxW.", metavar="N")] = None,
    crop: Annotated[str | None, in_panel(_IMAGES, "A centre crop after resizing: N or HxW.", metavar="N")] = None,
    interpolation: Annotated[
        str | None, in_panel(_IMAGES, "bilinear, bicubic, nearest or lanczos.", metavar="NAME")
    ] = None,
    channel_order: Annotated[str | None, in_panel(_IMAGES, "RGB or BGR, as in training.", metavar="ORDER")] = None,
    embed_preprocessing: Annotated[
        bool, in_panel(_IMAGES, "Take uint8 NHWC pixels, and normalise in the graph.", "--embed-preprocessing")
    ] = False,
    task: Annotated[str | None, in_panel(_CONVERSION, "What the outputs mean.", metavar="NAME")] = None,
    labels: Annotated[str | None, in_panel(_CONVERSION, "Class names, one a line or as JSON.", metavar="FILE")] = None,
    softmax: Annotated[bool, in_panel(_CONVERSION, "Make the first output probabilities.", "--softmax")] = False,
    postprocess: Annotated[
        bool,
        in_panel(_CONVERSION, "Keep a torchvision detector's box decoding and NMS.", "--postprocess/--no-postprocess"),
    ] = True,
    weights_dtype: Annotated[
        str, in_panel(_CONVERSION, "How weights are stored: fp32 or fp16.", metavar="TYPE")
    ] = "fp32",
    route: Annotated[
        str | None, in_panel(_CONVERSION, "Force legacy, dynamo, script or direct.", metavar="NAME")
    ] = None,
) -> None: ...


SkipBad = Annotated[bool, in_panel(_DATA, "Leave out unreadable images instead of stopping.", "--skip-bad")]


def reading(
    skip_bad: SkipBad = False,
    input_column: Annotated[str | None, in_panel(_DATA, "A table's column of paths or texts.", metavar="NAME")] = None,
    label_column: Annotated[str | None, in_panel(_DATA, "A table's column of labels.", metavar="NAME")] = None,
) -> None: ...


EXPORTING = (loading, converting)


def option_names(*groups: Callable[..., None]) -> set[str]:
    return {name for group in groups for name in inspect.signature(group).parameters}


def export_option_names() -> set[str]:
    return option_names(*EXPORTING)
