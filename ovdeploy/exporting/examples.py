"""Makes the example call that a torch model is traced with, and finds the axes that must stay free."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ovdeploy.checkpoints.metadata import EXAMPLE
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.errors import InputError
from ovdeploy.exporting.example_files import read_example
from ovdeploy.exporting.flattening import Call, parameter_names
from ovdeploy.exporting.image_input import wanted_size
from ovdeploy.exporting.options import ConversionOptions
from ovdeploy.exporting.shapes import WantedShape, pair_with_inputs, parse_shapes
from ovdeploy.modalities.base import image_steps_of
from ovdeploy.runtime.examples import made_up, sized
from ovdeploy.signature import Array, Limit, Tensors, TensorSpec, format_shape


@dataclass(frozen=True)
class Example:
    call: Call
    tensors: Tensors
    free_axes: dict[str, tuple[int, ...]]
    # Whether its values are random, since neither the user nor the model gave any.
    is_made_up: bool


def make_example(model: TorchModel, given: Any, options: ConversionOptions) -> Example:
    """Return the example input to trace the model with, and the axes of each tensor that may have any size.

    The example is the user's (`given`), or else one stored with the model, or else random tensors of the input's shape.
    Raise InputError if that shape is unknown, or if --input-shape does not fit the example.
    """
    shapes = parse_shapes(options.get("input_shape"))
    module = model.module
    metadata = model.metadata
    given = read_example(given)
    remembered = (metadata.example, getattr(module, "example_input_array", None), getattr(module, EXAMPLE, None))
    known = next((example for example in remembered if example is not None), None)
    if given is not None or known is not None:
        call = Call.of(known if given is None else given, module)
    else:
        shapes = shapes or [_image_shape(model, options)]
        call = _call_from_shapes(shapes, model, options)
    tensors = call.tensors(module)
    free = {name: metadata.free_axes.get(position, ()) for position, name in enumerate(tensors)}
    names = {name: name for name in tensors}
    if metadata.input_names and len(metadata.input_names) == len(tensors):
        names = dict(zip(tensors, metadata.input_names, strict=True))
    for name, wanted in pair_with_inputs(shapes, list(tensors)).items():
        names[name] = wanted.name or names[name]
        asked = tuple(axis for axis, size in enumerate(wanted.shape) if size is None)
        if not TensorSpec(name, wanted.shape, "").fits(tensors[name].shape):
            if given is not None or len(wanted.shape) != tensors[name].ndim:
                raise InputError(
                    f"--input-shape {format_shape(wanted.shape)} does not fit the example's '{name}', "
                    f"which is {format_shape(tensors[name].shape)}."
                )
            sizes = [size or own for size, own in zip(wanted.shape, tensors[name].shape, strict=True)]
            tensors[name] = np.resize(tensors[name], sizes)
        if metadata.shapes_are_final and not set(asked) <= set(free[name]):
            raise InputError(
                f"The program was saved with those axes of '{name}' fixed, so they cannot be freed. "
                "Export it again with torch.export's dynamic_shapes."
            )
        free[name] = asked
    if len(set(names.values())) < len(names):
        raise InputError("--input-shape gives two inputs the same name.")
    return Example(
        call=call,
        tensors={names[name]: tensor for name, tensor in tensors.items()},
        free_axes={names[name]: axes for name, axes in free.items()},
        is_made_up=given is None and known is None,
    )


def program_limits(module: torch.nn.Module, names: Iterable[str]) -> Iterator[Limit]:
    """Yield a `Limit` for each input axis whose sizes were restricted when torch.export saved the module.

    `names` are the inputs' names, in order. An ordinary torch module yields nothing.
    """
    if not isinstance(module, torch.fx.GraphModule):
        return
    ranges = {str(size): bounds for size, bounds in dict(getattr(module, "range_constraints", ())).items()}
    values = (node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder")
    for name, tensor in zip(names, (value for value in values if isinstance(value, torch.Tensor)), strict=False):
        for axis, size in enumerate(map(str, tensor.shape)):
            form = re.fullmatch(r"(?:(\d+)\*)?\w+( [+-] \d+)?", size)
            if size in ranges and form:
                step = int(form[1] or 1)
                offset = int((form[2] or "0").replace(" ", ""))
                lower = int(ranges[size].lower)
                upper = ranges[size].upper
                # torch writes a lower bound of 2 where there is none.
                least = lower if lower > 2 else 1
                least += (offset - least) % step
                most = int(upper) if upper < 2**31 else None
                if least > 1 or step > 1 or most:
                    yield Limit(name, axis, least, most, "the program was saved for those sizes only", step)


def _image_shape(model: TorchModel, options: ConversionOptions) -> WantedShape:
    images = image_steps_of(model.metadata.preprocessing)
    first = next((part for part in model.module.modules() if isinstance(part, torch.nn.Conv2d)), None)
    channels = first.in_channels if first else None
    if images:
        channels = images.channels
    size = wanted_size(options) or (images.size if images else None)
    resize = options.get("resize")
    if images and images.crop and not options.get("crop") and isinstance(resize, int) and resize >= max(images.crop):
        size = images.crop
    if images and images.size is None and not options.get("crop") and np.size(resize or 1) == 1:
        return WantedShape(None, (1, channels, None, None))
    if not channels or not size:
        raise InputError(
            f"The input shape of {model.architecture} is not known. Give it, such as --input-shape 1,3,224,224, "
            "or an --example."
        )
    return WantedShape(None, (1, channels, *size))


def _call_from_shapes(shapes: list[WantedShape], model: TorchModel, options: ConversionOptions) -> Call:
    rng = np.random.default_rng(0)
    images = image_steps_of(model.metadata.preprocessing)
    usual = (images.size or images.resize) if images else None
    side = wanted_size(options) or ((usual, usual) if isinstance(usual, int) else usual)

    def make(wanted: WantedShape) -> Array:
        return made_up(TensorSpec("", wanted.shape, wanted.dtype or "float32"), sized(wanted.shape, side), rng)

    parameters = parameter_names(model.module)
    if all(wanted.name in parameters for wanted in shapes):
        return Call((), {str(wanted.name): make(wanted) for wanted in shapes})
    if len(parameters) == 1 and len(shapes) > 1 and all(wanted.name for wanted in shapes):
        return Call.of({wanted.name: make(wanted) for wanted in shapes}, model.module)
    return Call(tuple(make(wanted) for wanted in shapes), {})
