"""Matches the patterns by which users name layers, as in `--ignore`, in a graph or in a torch model."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The names by which torch and ONNX users know OpenVINO's operators.
OPENVINO_ALIASES = {
    "conv": ("convolution", "groupconvolution"),
    "conv2d": ("convolution", "groupconvolution"),
    "linear": ("matmul",),
    "gemm": ("matmul",),
}
# The names by which OpenVINO and ONNX users know torch's operators.
TORCH_ALIASES = {
    "conv": ("conv1d", "conv2d", "conv3d"),
    "convolution": ("conv1d", "conv2d", "conv3d"),
    "gemm": ("linear",),
    "matmul": ("linear", "matmul", "bmm"),
}


@dataclass(frozen=True)
class PatternMatch:
    """What a pattern stands for: either some named parts of a model, or some kinds of operator.

    Attributes:
        parts: The nodes or modules that it names.
        operators: The kinds of operator that it names, in lower case.
    """

    parts: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()


def is_named(name: str, patterns: Iterable[str]) -> bool:
    """Return whether one of the glob `patterns` matches the dotted `name`, or a module that contains it."""
    return any(fnmatch.fnmatchcase(name, glob) for pattern in patterns for glob in (pattern, f"{pattern}.*"))


def match_pattern(
    pattern: str, parts: Mapping[str, str], operators: Iterable[str], aliases: Mapping[str, tuple[str, ...]]
) -> PatternMatch | None:
    """Return what an `--ignore` pattern stands for in a model, or None if it matches nothing.

    Args:
        pattern: A part's exact name, a module or a glob. If it names no part, it is taken as a kind of operator.
        parts: The model's nodes or modules, each with the dotted name of the module that it belongs to.
        operators: The kinds of operator in the model.
        aliases: Other names for those kinds.
    """
    named = tuple(part for part, module in parts.items() if part == pattern or is_named(module, [pattern]))
    if named:
        return PatternMatch(parts=named)
    kinds = aliases.get(pattern.lower(), (pattern.lower(),))
    if any(operator.lower() in kinds for operator in operators):
        return PatternMatch(operators=kinds)
    return None
