"""The options that several commands share, each declared once, and the parsing of their values."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ovdeploy.errors import InputError

MODEL_HELP = "A bundle, or anything that export takes. By default, the only float bundle in this folder."
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)]
Data = Annotated[
    str | None, typer.Option(metavar="PATH", help="Labelled samples. By default, what the bundle recorded, or ./data.")
]
Device = Annotated[str, typer.Option(metavar="NAME", help="The OpenVINO device.")]
MetricName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="top1, top5, f1, miou, map, mse, mae, agreement or file.py:function. By default, the usual one.",
    ),
]
Output = Annotated[str | None, typer.Option("--output", "-o", metavar="DIR", help="Where to write the result.")]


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


def reading(
    skip_bad: Annotated[
        bool, in_panel(_DATA, "Leave out unreadable images instead of stopping.", "--skip-bad")
    ] = False,
    input_column: Annotated[str | None, in_panel(_DATA, "A table's column of paths or texts.", metavar="NAME")] = None,
    label_column: Annotated[str | None, in_panel(_DATA, "A table's column of labels.", metavar="NAME")] = None,
) -> None: ...


EXPORTING = (loading, converting)


def option_names(*groups: Callable[..., None]) -> set[str]:
    return {name for group in groups for name in inspect.signature(group).parameters}


def export_option_names() -> set[str]:
    return option_names(*EXPORTING)


def parsed(options: dict[str, Any]) -> Any:
    """The shared options as the SDK takes them."""
    return {name: _PARSERS[name](name, value) if name in _PARSERS else value for name, value in options.items()}


def share(flag: str, text: str) -> float:
    """`1%` is another spelling of 0.01."""
    try:
        return float(text.strip().removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise InputError(f"--{flag} takes a number such as 0.01 or 1%; got '{text}'.") from None


def _numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split(r"\s*[,;]\s*|\s+", text.strip().strip("[]()").strip())))
    except ValueError:
        raise InputError(
            f"--{flag.replace('_', '-')} takes numbers with commas between them, such as 0.5,0.5,0.5; got '{text}'."
        ) from None


def _size(flag: str, text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"[\[(\s]*([0-9]{1,9})(?:\s*[,xX× ]\s*([0-9]{1,9}))?[\])\s]*", text)
    if not match:
        raise InputError(f"--{flag} takes a size such as 256, or a height and width such as 192x256; got '{text}'.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _pairs(flag: str, example: str, parse: Callable[[str], Any], _: str, pairs: list[str]) -> dict[str, Any]:
    arguments = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes KEY=VALUE, such as {example}; got '{pair}'.")
        arguments[name.strip()] = parse(text.strip())
    return arguments


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def _range(text: str) -> Any:
    """As typed, or JSON as it arrives from a settings file."""
    return _literal(text) if text.startswith(("{", "[", '"')) else text


def _policies(_: str, specs: list[str]) -> list[dict[str, Any]]:
    """NAME,KEY=VALUE,... as typed, or JSON as a settings file's tables arrive."""
    policies = []
    for spec in specs:
        name, *pairs = re.split(r",\s*(?=[\w-]+\s*=)", spec)
        typed = {key.strip(): _literal(text.strip()) for key, _, text in (pair.partition("=") for pair in pairs)}
        policies.append(_literal(spec) if spec.startswith("{") else {"name": name.strip(), **typed})
    return policies


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "mean": _numbers,
    "std": _numbers,
    "resize": _size,
    "crop": _size,
    "arch_args": functools.partial(_pairs, "--arch-arg", "num_classes=10", _literal),
    "search": functools.partial(_pairs, "--search", "macs=0.2..0.5", _range),
    **dict.fromkeys(("drop", "confidence", "ratio", "macs", "sparsity", "step"), share),
    "exit_weights": _numbers,
    "policies": _policies,
}
