"""The private parts of NNCF that ovdeploy relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Run quantizers on plain torch. NNCF would otherwise build a C++ extension, or call torch.compile."""
    from nncf.torch.quantization.extensions import QuantizedFunctionsCPU
    from nncf.torch.quantization.reference import torch_executor

    loaded = QuantizedFunctionsCPU._loaded_namespace
    QuantizedFunctionsCPU._loaded_namespace = loaded or SimpleNamespace(
        Quantize_forward=torch_executor.forward, Quantize_backward=torch_executor.backward
    )
    try:
        yield
    finally:
        QuantizedFunctionsCPU._loaded_namespace = loaded


def runnable(module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """The context in which `module` runs without a compiler; NNCF is not imported for one that lacks it."""
    return reference_kernels() if quantizers(module) else contextlib.nullcontext()


def quantizers(module: torch.nn.Module) -> dict[str, Any]:
    """The enabled quantizers of an NNCF-wrapped module, by every name they have."""
    if not any(type(part).__module__.startswith("nncf.") for part in module.modules()):
        return {}
    from nncf.torch.quantization.layers import BaseQuantizer

    return {
        name: part
        for name, part in module.named_modules(remove_duplicate=False)
        if isinstance(part, BaseQuantizer) and part.is_enabled_quantization()
    }


def quantizer_grid(quantizer: Any) -> tuple[int, int, torch.Tensor, torch.Tensor, int | None]:
    """The lowest and highest integer, the scales, the zero points, and the channel axis if there is one."""
    _, _, scale, zero_point = quantizer.get_parameters_for_torch_fq()
    axes = [axis for axis, size in enumerate(quantizer.scale_shape) if size > 1]
    return quantizer.level_low, quantizer.level_high, scale.flatten(), zero_point.flatten(), axes[0] if axes else None
