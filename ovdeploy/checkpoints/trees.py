"""Stores nested data that holds tensors without pickle, as JSON and a flat set of tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ovdeploy.errors import InputError


def flatten(value: Any, tensors: dict[str, torch.Tensor], prefix: str) -> Any:
    """Return `value` as strict JSON data, and add its tensors to `tensors` under names that begin with `prefix`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        name = f"{prefix}{len(tensors)}"
        tensors[name] = torch.tensor(value) if isinstance(value, np.ndarray) else value
        return {"tensor": name}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [flatten(list(pair), tensors, prefix) for pair in value.items()]}
    if isinstance(value, list) or type(value) is tuple:
        items = [flatten(item, tensors, prefix) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    raise InputError(
        f"A checkpoint holds no pickle, so it cannot store a {type(value).__name__}. "
        "Use tensors, numbers, texts, lists, tuples and dicts."
    )


def unflatten(stored: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild the nested data that `flatten` turned into the JSON data `stored` and `tensors`."""
    if isinstance(stored, list):
        return [unflatten(item, tensors) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "tensor":
        return tensors[content]
    return {"float": float, "dict": dict, "tuple": tuple}[kind](unflatten(content, tensors))
