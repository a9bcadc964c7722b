"""The private parts of torch that ovdeploy relies on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def tensor_rebuilders() -> dict[str, Callable[..., Any]]:
    """The functions that torch's pickles call to make a tensor from a storage."""
    names = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
    return {f"torch._utils.{name}": getattr(torch._utils, name) for name in names}


def is_module_state(attributes: Any) -> bool:
    return isinstance(attributes, Mapping) and {"_parameters", "_buffers", "_modules"} <= attributes.keys()


def module_tensors(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The state dict of a pickled module, from its attributes alone."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    for name, tensor in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
        if isinstance(tensor, torch.Tensor) and name not in unsaved:
            yield prefix + name, tensor
    for name, child in attributes["_modules"].items():
        if is_module_state(child):
            yield from module_tensors(child, f"{prefix}{name}.")


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that torch.compile wrapped; any other as it is."""
    return dict(module.named_children()).get("_orig_mod", module)
