"""Wraps the private parts of torch that ovdeploy relies on, so that an upgrade can break only this module."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

# Where a state dict holds what a module's get_extra_state returned.
EXTRA_STATE = "_extra_state"
# The attributes that hold a module's children and its parameters.
CHILDREN = "_modules"
PARAMETERS = "_parameters"
# The operators behind pack_padded_sequence and pad_packed_sequence.
PACK = "_pack_padded_sequence"
UNPACK = "_pad_packed_sequence"


def tensor_rebuilders(read_storage: Callable[[bytes], Any]) -> dict[str, Callable[..., Any]]:
    """Return the functions that torch's pickles call to make a tensor from a storage, by their pickled names."""
    names = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
    return {f"torch._utils.{name}": getattr(torch._utils, name) for name in names} | {
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
        "torch.storage._load_from_bytes": read_storage,
    }


def is_module_state(attributes: Any) -> bool:
    """Return whether `attributes` is the `__dict__` of a pickled torch module."""
    return isinstance(attributes, Mapping) and {"_parameters", "_buffers", "_modules"} <= attributes.keys()


def module_tensors(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors of a pickled module's state dict, from its attributes alone."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    for name, tensor in (*attributes["_parameters"].items(), *attributes["_buffers"].items()):
        if isinstance(tensor, torch.Tensor) and name not in unsaved:
            yield prefix + name, tensor
    for name, child in attributes["_modules"].items():
        if is_module_state(child):
            yield from module_tensors(child, f"{prefix}{name}.")


def layer_versions(state: Any) -> dict[str, dict[str, Any]]:
    """Return the version that torch noted on a state dict for each layer, by which it converts older weights."""
    noted = getattr(state, "_metadata", None)
    pairs = noted.items() if isinstance(noted, Mapping) else ()
    return {name: dict(facts) for name, facts in pairs if isinstance(name, str) and isinstance(facts, Mapping)}


def with_layer_versions(entries: Mapping[str, Any], versions: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the entries as a state dict that carries these layer versions for load_state_dict."""
    state = OrderedDict(entries)
    vars(state)["_metadata"] = versions
    return state


def uses_torch_ao(module: torch.nn.Module) -> bool:
    """Return whether any part of the module is of a class from torch's own quantization, or of a subclass of one."""
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    return any(kind.__module__.startswith(("torch.ao.", "torchao.")) for kind in kinds)


def stop_observing(quantizer: Any) -> None:
    """Stop a torch.ao fake quantizer from updating its range, including the learnable kind with its own switch."""
    quantizer.disable_observer()
    if hasattr(quantizer, "toggle_observer_update"):
        quantizer.toggle_observer_update(False)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that torch.compile wrapped, or the module itself if it is not compiled."""
    return dict(module.named_children()).get("_orig_mod", module)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor whose memory a view shares, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base
