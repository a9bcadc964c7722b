"""Wraps the private parts of NNCF that ovdeploy relies on, so that an upgrade can break only this module."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints import quantizer_kernels

HOOKS = "__nncf_hooks"


def _extensions() -> tuple[Any, ...]:
    from nncf.torch.quantization.extensions import QuantizedFunctionsCPU, QuantizedFunctionsCUDA

    return (QuantizedFunctionsCPU, QuantizedFunctionsCUDA) if torch.cuda.is_available() else (QuantizedFunctionsCPU,)


def use_plain_kernels() -> None:
    """Make NNCF run its quantizers in plain torch from now on, instead of building a C++ extension."""
    from nncf.torch.function_hook.hook_storage import HookStorage

    # NNCF adds this as a child of the model, which an nn.Sequential then calls.
    HookStorage.forward = torch.nn.Identity.forward
    kernels = SimpleNamespace(Quantize_forward=quantizer_kernels.forward, Quantize_backward=quantizer_kernels.backward)
    for extension in _extensions():
        extension._loaded_namespace = extension._loaded_namespace or kernels


@contextlib.contextmanager
def reference_kernels() -> Iterator[None]:
    """Make NNCF run its quantizers in plain torch inside the block, and restore its own kernels afterwards."""
    before = [(extension, extension._loaded_namespace) for extension in _extensions()]
    use_plain_kernels()
    try:
        yield
    finally:
        for extension, loaded in before:
            extension._loaded_namespace = loaded


def runnable(module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the module's NNCF quantizers, if it has any, run without a C++ compiler."""
    return reference_kernels() if quantizers(module) else contextlib.nullcontext()


def is_wrapped(module: torch.nn.Module) -> bool:
    return HOOKS in dict(module.named_children())


def nncf_config_of(module: torch.nn.Module) -> dict[str, Any] | None:
    """Return the config that places the module's NNCF quantizers, as JSON data, or None if NNCF has not wrapped it."""
    if not is_wrapped(module):
        return None
    with journal.quiet():
        import nncf.torch

        config: dict[str, Any] = json.loads(json.dumps(nncf.torch.get_config(module), default=lambda enum: enum.value))
    return config


def make_picklable(module: torch.nn.Module) -> None:
    """Replace the local class and the lambda that NNCF's quantizers hold, so that torch.save accepts the module."""
    for quantizer in quantizers(module, disabled_too=True).values():
        # It only sets a flag that nothing reads.
        listener = vars(quantizer).pop("load_listener", None)
        if listener:
            listener.close()
            quantizer._load_state_dict_post_hooks.clear()
            quantizer.register_load_state_dict_post_hook(_SetLevels())


class _SetLevels:
    """A picklable load hook that sets a quantizer's levels, in place of NNCF's lambda.

    Unpickling it also switches that process to the plain kernels, which need no compiler.
    """

    def __call__(self, quantizer: Any, _: object) -> None:
        quantizer.set_levels()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_hook, ()

    def __deepcopy__(self, _: object) -> _SetLevels:
        return self


def _unpickled_hook() -> _SetLevels:
    use_plain_kernels()
    return _SetLevels()


def hooks_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the quantizers, masks and other hooks that NNCF has put into a wrapped module, by name."""
    return dict(getattr(module, HOOKS).named_hooks(remove_duplicate=False))


def remove_hooks(module: torch.nn.Module) -> None:
    delattr(module, HOOKS)
    for replaced in ("forward", "_replicate_for_data_parallel"):
        vars(module).pop(replaced, None)


def remove_quantizer(module: torch.nn.Module, name: str) -> None:
    place, _, slot = name.rpartition(".")
    delattr(module.get_submodule(place), slot)


def switch_quantizer(quantizer: Any, *, on: bool) -> None:
    """Turn an NNCF quantizer on or off.

    Unlike NNCF's own switch, this leaves requires_grad alone, since DistributedDataParallel reads that only once.
    """
    quantizer.enabled.fill_(int(on))


def narrow_to_seven_bits(quantizer: Any) -> None:
    """Make a weight quantizer a true 7-bit one, by setting its bits and halving its range.

    NNCF's own 7-bit weights have 8 bits and a range twice too wide, so training can take them past 7 bits.
    """
    quantizer.num_bits = 7
    for parameter in range_parameters(quantizer):
        parameter.detach().div_(2)


def range_parameters(quantizer: Any) -> list[torch.nn.Parameter]:
    """Return the parameters that set a quantizer's range. Scaling them all scales the range."""
    return [parameter for parameter in quantizer.parameters() if parameter.is_floating_point()]


def quantizers(module: torch.nn.Module, *, disabled_too: bool = False) -> dict[str, Any]:
    """Return the module's NNCF quantizers, under every name that they have: the enabled ones, or with `disabled_too`
    all.
    """
    if not any(type(part).__module__.startswith("nncf.") for part in module.modules()):
        return {}
    from nncf.torch.quantization.layers import BaseQuantizer

    return {
        name: part
        for name, part in module.named_modules(remove_duplicate=False)
        if isinstance(part, BaseQuantizer) and (disabled_too or part.is_enabled_quantization())
    }


def quantizer_grid(quantizer: Any) -> tuple[int, int, torch.Tensor, torch.Tensor, int | None]:
    """Return a quantizer's lowest and highest integer, its scales, its zero points, and its channel axis or None."""
    _, _, scale, zero_point = quantizer.get_parameters_for_torch_fq()
    axes = [axis for axis, size in enumerate(quantizer.scale_shape) if size > 1]
    channel_axis = axes[0] if axes else None
    return quantizer.level_low, quantizer.level_high, scale.flatten(), zero_point.flatten(), channel_axis
