"""Reads `--input-shape` as people type it: `1,3,224,224`, `1x3x224x224`, `ids=[?, ?]:int64`."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ovdeploy.errors import InputError, choose
from ovdeploy.signature import Shape, format_shape

MAX_ELEMENTS = 1 << 30
MAX_AXES = 16
_DTYPES = {
    **{name: name for name in ("float32", "int64", "int32", "uint8", "bool")},
    "f32": "float32",
    "fp32": "float32",
    "float": "float32",
    "i64": "int64",
    "long": "int64",
    "i32": "int32",
    "u8": "uint8",
}


@dataclass(frozen=True)
class WantedShape:
    name: str | None
    shape: Shape
    dtype: str | None = None


def parse_shapes(given: Any) -> list[WantedShape]:
    """Parse `--input-shape`: one shape or several, as texts, sequences of sizes, or a mapping of names to either."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [dataclasses.replace(parse_shape(shape), name=name) for name, shape in given.items()]
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [parse_shape(given)]
    if given and all(size is None or size == "?" or isinstance(size, Integral) for size in given):
        return [parse_shape(given)]
    return [parse_shape(shape) for shape in given]


def parse_shape(given: Any) -> WantedShape:
    text = given if isinstance(given, str) or not isinstance(given, Sequence) else ",".join(map(str, given))
    name, _, rest = str(text).rpartition("=")
    sizes, _, dtype = rest.partition(":")
    parts = re.split(r"\s*[,xX×*]\s*|\s+", sizes.strip().strip("[]()").strip().removesuffix(","))
    if len(parts) > MAX_AXES or not all(re.fullmatch(r"\?|-1|None|0*[1-9][0-9]{0,17}", part) for part in parts):
        raise InputError(
            f"'{str(text)[:80]}' is not a shape. Write sizes above zero, with ? for a free axis, such as "
            "1,3,224,224 or ids=?,?:int64."
        )
    shape = tuple(int(part) if part.isdigit() else None for part in parts)
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise InputError(f"The shape {format_shape(shape)} has more than {MAX_ELEMENTS:,} elements.")
    kind = _DTYPES[choose("type", dtype, _DTYPES)] if dtype.strip() else None
    return WantedShape(name.strip() or None, shape, kind)


def pair_with_inputs(shapes: Sequence[WantedShape], names: Sequence[str]) -> dict[str, WantedShape]:
    """Return a map from the model's input `names` to the shapes that --input-shape gave for them.

    Shapes are matched by name, or else by position. A single unnamed shape applies to every input. Raise InputError if
    they cannot be matched.
    """
    if all(wanted.name in names for wanted in shapes):
        return {str(wanted.name): wanted for wanted in shapes}
    if len(shapes) == len(names):
        return dict(zip(names, shapes, strict=True))
    if len(shapes) == 1 and shapes[0].name is None:
        return dict.fromkeys(names, shapes[0])
    raise InputError(f"--input-shape must name one of the model's inputs ({', '.join(names)}), or give all in order.")
