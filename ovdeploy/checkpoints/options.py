"""The options that say how to load a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypedDict


class LoadOptions(TypedDict, total=False):
    arch: str | None
    arch_args: Mapping[str, Any] | None
    key: str | None
    trust_pickle: bool
    float_weights: bool
