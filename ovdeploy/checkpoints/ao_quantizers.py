"""Makes a model that was trained with torch.ao's fake quantizers ready for inference."""

from __future__ import annotations

from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.torch_internals import stop_observing

# The attribute in which a layer keeps the quantizer of its weights.
WEIGHT_QUANTIZER = "weight_fake_quant"


def fake_quantizers(module: torch.nn.Module) -> dict[str, Any]:
    """Return the module's torch.ao and torchao fake quantizers, enabled or not, under every name that they have."""
    parts = module.named_modules(remove_duplicate=False)
    return {name: part for name, part in parts if any(k.__name__ == "FakeQuantizeBase" for k in type(part).__mro__)}


def fix_ranges(module: torch.nn.Module) -> None:
    """Freeze the ranges of the module's torch.ao fake quantizers in place, so that running it no longer moves them.

    eval() does not do this. Dynamic quantizers of activations have no fixed range, so they are switched off.
    """
    for name, quantizer in fake_quantizers(module).items():
        stop_observing(quantizer)
        if _is_dynamic(quantizer) and not name.endswith(WEIGHT_QUANTIZER) and quantizer.fake_quant_enabled:
            journal.assume("activations stay in float where dynamic quantizers would find a range on each call")
            quantizer.disable_fake_quant()


def _is_dynamic(quantizer: Any) -> bool:
    observer = getattr(quantizer, "activation_post_process", None)
    return bool(getattr(observer, "is_dynamic", False)) or getattr(observer, "averaging_constant", None) == 1


def rounds_activations(module: torch.nn.Module) -> bool:
    """Return whether a torch.ao model quantizes its activations, and not only its weights."""
    from torch.ao.nn.quantized import Conv1d, Conv2d, Conv3d, Linear, dynamic

    is_converted = any(
        isinstance(part, Conv1d | Conv2d | Conv3d | Linear) and not isinstance(part, dynamic.Linear)
        for part in module.modules()
    )
    return is_converted or any(
        quantizer.fake_quant_enabled and not name.endswith(WEIGHT_QUANTIZER)
        for name, quantizer in fake_quantizers(module).items()
    )
