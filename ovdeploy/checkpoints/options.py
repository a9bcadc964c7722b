"""Declares the options that say how to load a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict


class LoadOptions(TypedDict, total=False):
    """The options that say how to load a torch model from a file.

    Attributes:
        arch: The architecture: `torchvision:NAME`, `timm:NAME`, `package.module:factory` or `file.py:factory`.
        arch_args: The keyword arguments with which that architecture is built.
        key: Which weights to take from a checkpoint that holds several sets.
        trust_pickle: Whether loading may run code that the file names.
        float_weights: Whether to take an NNCF checkpoint's float weights, without its quantizers and masks.
    """

    arch: str | None
    arch_args: Mapping[str, Any] | None
    key: str | None
    trust_pickle: bool
    float_weights: bool
