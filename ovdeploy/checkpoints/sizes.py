"""Records the sizes of a model's layers, and gives a freshly built model the sizes that pruning left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

_SIZES = (
    *("in_channels", "out_channels", "groups", "in_features", "out_features"),
    *("num_features", "num_channels", "num_parameters", "normalized_shape"),
)


def layer_sizes(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Return the size attributes of each layer, such as `out_channels`, by the layer's name."""
    found = {
        name: {size: vars(layer)[size] for size in _SIZES if isinstance(vars(layer).get(size), int | tuple)}
        for name, layer in module.named_modules()
    }
    return {name: sizes for name, sizes in found.items() if sizes}


def resize(module: torch.nn.Module, sizes: Mapping[str, Mapping[str, Any]], weights: Mapping[str, Any]) -> None:
    """Change the module's layers in place to the `sizes` that `layer_sizes` recorded, such as those after pruning.

    A changed layer gets zeroed tensors of the shapes in `weights`. Their values are not loaded.
    """
    built = layer_sizes(module)
    for name, stored in sizes.items():
        wanted = {size: tuple(value) if isinstance(value, list) else value for size, value in stored.items()}
        if name not in built or built[name] == wanted or built[name].keys() != wanted.keys():
            continue
        layer = module.get_submodule(name)
        vars(layer).update(wanted)
        for own, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            if (given := weights.get(f"{name}.{own}".lstrip("."))) is not None:
                tensor.data = tensor.new_zeros(given.shape)
