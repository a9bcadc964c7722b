"""Records the sizes of a model's layers, and gives a freshly built model the sizes that pruning left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ovdeploy.checkpoints.skipped_blocks import skip_block, skipped_blocks

_SIZES = (
    *("in_channels", "out_channels", "groups", "in_features", "out_features"),
    *("num_features", "num_channels", "num_parameters", "normalized_shape"),
)
# The attribute in which a module lists its own attributes that pruning has changed, such as its number of heads.
_CHANGED = "ovdeploy_sizes"
# In a record of sizes, these keys hold those attributes, and mark a block that was removed.
_OWN = "own"
_SKIPPED = "skipped"


def set_own_sizes(module: torch.nn.Module, sizes: Mapping[str, int]) -> None:
    """Set sizes of a module that is no plain layer, such as its number of heads.

    Checkpoints then keep them, and the shapes of the module's own parameters.
    """
    vars(module).update(sizes)
    vars(module)[_CHANGED] = sorted({*vars(module).get(_CHANGED, ()), *sizes})


def layer_sizes(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Return the size attributes of each layer, such as `out_channels`, by the layer's name."""
    found: dict[str, dict[str, Any]] = {}
    for name, layer in module.named_modules():
        found[name] = {size: vars(layer)[size] for size in _SIZES if isinstance(vars(layer).get(size), int | tuple)}
        if _CHANGED in vars(layer):
            found[name][_OWN] = {size: vars(layer)[size] for size in vars(layer)[_CHANGED]}
    found |= {name: {_SKIPPED: tuple_length} for name, tuple_length in skipped_blocks(module).items()}
    return {name: sizes for name, sizes in found.items() if sizes}


def remove_blocks(module: torch.nn.Module, sizes: Mapping[str, Mapping[str, Any]]) -> None:
    """Remove from a freshly built module, in place, the blocks that were gone when `layer_sizes` recorded `sizes`."""
    names = dict(module.named_modules())
    for name, stored in sizes.items():
        if _SKIPPED in stored and name in names:
            skip_block(module, name, stored[_SKIPPED])


def resize(module: torch.nn.Module, sizes: Mapping[str, Mapping[str, Any]], weights: Mapping[str, Any]) -> None:
    """Change the module's layers in place to the `sizes` that `layer_sizes` recorded, such as those after pruning.

    A changed layer gets zeroed tensors of the shapes in `weights`. Their values are not loaded.
    """
    built = layer_sizes(module)
    layers = dict(module.named_modules())
    for name, stored in sizes.items():
        wanted = {size: tuple(value) if isinstance(value, list) else value for size, value in stored.items()}
        own = wanted.pop(_OWN, None)
        present = {size: value for size, value in built.get(name, {}).items() if size != _OWN}
        if name not in layers or present.keys() != wanted.keys() or (present == wanted and own is None):
            continue
        layer = layers[name]
        vars(layer).update(wanted)
        if own is not None:
            # A file may change the numbers that a module has, and nothing else of it.
            set_own_sizes(layer, {size: int(own[size]) for size in own if type(vars(layer).get(size)) is int})
        for member, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            if (given := weights.get(f"{name}.{member}".lstrip("."))) is not None:
                tensor.data = tensor.new_zeros(given.shape)
