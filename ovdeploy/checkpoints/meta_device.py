"""Builds a candidate architecture without memory or initialisation, and stops once a shape does not fit.

That takes about a millisecond for a wrong candidate, so a thousand of them can be tried.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.reading import Weights

# Some models make a head and then drop it.
_STRAY_PARAMETERS = 4


class _ShapeMismatch(Exception):
    pass


class _SkipInitialisation(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and getattr(target, "is_meta", False):
            return target
        return func(*args, **kwargs)


def build_on_meta(build: Callable[[], torch.nn.Module], weights: Weights) -> torch.nn.Module | None:
    """Call `build` with its parameters put on torch's meta device, where they take no memory, and return the module.

    Return None if `build` fails, or as soon as more than a few parameters have shapes that `weights` lack.
    """
    unclaimed = Counter(tensor.shape for tensor in weights.values())
    strays = 0
    thread = threading.get_ident()

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        nonlocal strays
        if threading.get_ident() != thread or parameter.is_meta:
            return parameter
        unclaimed[parameter.shape] -= 1
        if unclaimed[parameter.shape] < 0:
            strays += 1
        if strays > _STRAY_PARAMETERS:
            raise _ShapeMismatch
        return torch.nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=False)

    try:
        with register_module_parameter_registration_hook(to_meta), _SkipInitialisation():
            return build()
    # A candidate that cannot be built with these arguments is not the one either.
    except Exception:
        return None
