"""Turns weights that a module computes on each call into plain ones, which can be quantized and cut."""

from __future__ import annotations

import contextlib

from torch import nn
from torch.nn.utils import parametrize, prune, remove_spectral_norm, remove_weight_norm

_REMOVERS = (("_orig", prune.remove), ("_orig", remove_spectral_norm), ("_v", remove_weight_norm))


def bake(module: nn.Module) -> None:
    """Replace the module's computed weights with plain parameters, in place.

    This covers pruning masks, weight norm, spectral norm and any other parametrization.
    """
    for part in list(module.modules()):
        if parametrize.is_parametrized(part):
            # A deep copy shares its generated class with the original, and removal edits that class.
            shared = type(part)
            part.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
            for name, _ in list(part.get_submodule("parametrizations").named_children()):
                parametrize.remove_parametrizations(part, name)
                if name in dict(part.named_buffers(recurse=False)):
                    # Without gradients, torch leaves the result as a buffer.
                    setattr(part, name, nn.Parameter(getattr(part, name), requires_grad=False))
        for name, _ in list(part.named_parameters(recurse=False)):
            for suffix, remove in _REMOVERS:
                if name.endswith(suffix):
                    with contextlib.suppress(ValueError):
                        remove(part, name.removesuffix(suffix))
