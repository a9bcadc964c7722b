"""Runs any module with fixed-point weights.

Nothing is written to the module. While its forward runs, each operator that is handed one of its
tensors gets a rounded copy instead. That reaches weights that a parent slices or uses without calling
their layer, as weight-sharing supernets do, and leaves alone whatever the step's path does not use.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ovdeploy.errors import InputError
from ovdeploy.training.fixed_point_formats import Formats

_STATISTICS = ("running_mean", "running_var")
# A frozen BatchNorm keeps its scale and shift as buffers.
_BUFFERS = (*_STATISTICS, "weight", "bias")
# The position and keyword of the argument that makes each of these update its statistics.
_UPDATES_STATISTICS: dict[Any, tuple[int, str]] = {
    nn.functional.batch_norm: (5, "training"),
    nn.functional.instance_norm: (5, "use_input_stats"),
    torch.batch_norm: (5, "training"),
}
_SLICING = frozenset({"__getitem__", "narrow"})
_TRANSPOSING = frozenset({"T", "mT", "H", "mH"})
_READING_NO_VALUES = frozenset(
    {"size", "dim", "numel", "stride", "data_ptr", "is_contiguous", "is_floating_point", "__len__", "__hash__"}
)
_ASSIGNING = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


@contextlib.contextmanager
def fixed_point(
    module: nn.Module,
    bits: int | Mapping[str, int | None] = 8,
    *,
    scale: float | Mapping[str, float | None] | None = None,
) -> Iterator[Simulation]:
    """Make `module` compute with its parameters and BatchNorm statistics in fixed point, inside a `with` block.

    The float values stay in the module: gradients pass straight through to them, and statistics go on updating.

    A value becomes `clamp(round(value / scale), -2**(bits-1), 2**(bits-1) - 1) * scale`, with ties to even. A tensor is
    rounded when an operator uses it, so a supernet's step touches only the layers on its path. With `weight_norm` or
    another parametrization, the stored parameters are rounded. A small variance can round to zero, which
    `{"*": 8, "*.running_var": 16}` avoids.

    Call `model(x)`, since `model.forward(x)` misses the top module's own tensors. The replicas of `nn.DataParallel` are
    not rounded.

    Args:
        module: Any torch module that is not TorchScript.
        bits: One width from 2 to 32 with the sign, or a mapping from tensor names, module names or globs to widths,
            where the last match wins. A tensor whose width is None, or that no key matches, stays in float.
        scale: The power of two that one integer step is worth, as one value or as such a mapping. By default it is
            the finest that fits the tensor.

    Yields:
        A `Simulation`, which lists the layers that ran and makes a rounded copy of the module.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"fixed_point takes a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("fixed_point cannot hook into TorchScript layers. Pass the module that it was made from.")
    names = [held.name for held in _tensors_of(module, "")]
    if not names:
        raise InputError(f"This {type(module).__name__} has no float parameters to run in fixed point.")
    formats = Formats(bits, scale)
    formats.require_matches(names)
    simulation = Simulation(module, formats)
    switch = _Switch(simulation)
    # Hooks on the module itself would live on in a copy or a pickle made inside the block.
    with (
        register_module_forward_pre_hook(switch.enter),
        register_module_forward_hook(switch.leave, always_call=True),
        # Ctrl-C skips even the hooks that are always called.
        switch.rounding,
    ):
        yield simulation


@dataclass(frozen=True)
class _Held:
    """A parameter or buffer to round, with its dotted name and the module that holds it."""

    name: str
    tensor: torch.Tensor
    owner: nn.Module

    @property
    def is_statistic(self) -> bool:
        return self.name.endswith(_STATISTICS)


def _tensors_of(module: nn.Module, prefix: str) -> Iterator[_Held]:
    """Yield the module's floating-point parameters and BatchNorm buffers, with `prefix` before their names."""
    for path, part in module.named_modules(prefix=prefix):
        buffers = [(name, tensor) for name, tensor in part.named_buffers(recurse=False) if name in _BUFFERS]
        for name, tensor in (*part.named_parameters(recurse=False), *buffers):
            if tensor.is_floating_point():
                yield _Held(f"{path}.{name}".lstrip("."), tensor, part)


class Simulation:
    """What `fixed_point` yields. It lists the layers that have run in fixed point, and makes rounded copies.

    It can still be used after the `with` block has ended.
    """

    def __init__(self, module: nn.Module, formats: Formats) -> None:
        self._module = module
        self._formats = formats
        self._paths = {part: name for name, part in module.named_modules()}
        self._kinds: dict[str, str] = {}

    @property
    def layers(self) -> dict[str, tuple[str, ...]]:
        """The names of the layers that have run in fixed point so far, grouped by their class names."""
        kinds = self._kinds
        return {kind: tuple(name for name in kinds if kinds[name] == kind) for kind in dict.fromkeys(kinds.values())}

    def rounded_copy(self) -> nn.Module:
        """Return a plain copy of the module that holds the fixed-point values, ready to export."""
        # Pruning and weight_norm keep computed tensors as attributes, which deepcopy refuses.
        attributes = (value for part in self._module.modules() for value in vars(part).values())
        computed = {id(v): v.detach().clone() for v in attributes if isinstance(v, torch.Tensor) and not v.is_leaf}
        rounded = copy.deepcopy(self._module, computed)
        with torch.no_grad():
            for held in _by_identity(rounded, "").values():
                if form := self._formats.of(held.name):
                    held.tensor.copy_(form.rounded(held.tensor))
        return rounded

    def _round(self, held: _Held, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` rounded to its fixed-point format, and add its layer to those that `layers` lists.

        `tensor` is the parameter or buffer that `held` describes, or a slice of it. One that is to stay in float is
        returned as it is.
        """
        form = self._formats.of(held.name)
        if form is None:
            return tensor
        self._kinds[held.name.rpartition(".")[0]] = type(held.owner).__name__
        return form.rounded(tensor, held.tensor)


def _by_identity(module: nn.Module, prefix: str) -> dict[int, _Held]:
    """Return the module's float parameters and BatchNorm buffers, by the `id` of each tensor.

    Their names begin with `prefix`. A tensor that two layers share gets the first of its names.
    """
    return {id(held.tensor): held for held in reversed(list(_tensors_of(module, prefix)))}


class _Switch(threading.local):
    """Forward hooks that turn rounding on while the simulated module or any part of it runs, and off afterwards.

    Code outside a forward pass, such as an optimizer, therefore sees the float values.
    """

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._running: list[nn.Module] = []
        self.rounding = contextlib.ExitStack()

    def enter(self, module: nn.Module, args: Any) -> None:
        paths = self._simulation._paths
        if module in paths:
            if not self._running:
                self.rounding.enter_context(_Rounding(self._simulation, _by_identity(module, paths[module])))
            self._running.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and self._running[-1] is module:
            self._running.pop()
            if not self._running:
                self.rounding.close()


class _Rounding(TorchFunctionMode):
    """A torch function mode that hands each operator rounded copies of the module's tensors."""

    def __init__(self, simulation: Simulation, held: dict[int, _Held]) -> None:
        super().__init__()
        self._simulation = simulation
        self._held = held
        # Kept alive, so that no other tensor takes over their identities.
        self._slices: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _READING_NO_VALUES or (name == "__get__" and func.__self__.__name__ not in _TRANSPOSING):
            return func(*args, **kwargs)
        first = self._held.get(id(args[0])) if args else None
        if first and first.is_statistic and name in _SLICING:
            # An update must reach the real statistics, so their slices are rounded only where they are used.
            part = func(*args, **kwargs)
            self._slices.append(part)
            self._held[id(part)] = first
            return part
        position, keyword = _UPDATES_STATISTICS.get(func, (len(args), ""))
        updates = bool(args[position] if position < len(args) else kwargs.get(keyword))
        written = int(name in _ASSIGNING or (name.endswith("_") and not name.endswith("__")))
        return func(
            *args[:written],
            *(self._rounded(value, updates) for value in args[written:]),
            **{key: self._rounded(value, updates) for key, value in kwargs.items()},
        )

    def _rounded(self, value: Any, updates_statistics: bool) -> Any:
        """Return one argument of a torch operator, with each of the module's tensors in it replaced by a rounded copy.

        If the operator `updates_statistics`, BatchNorm's running statistics are passed as they are, so that the update
        reaches them.
        """
        if type(value) in (list, tuple):
            return type(value)(self._rounded(item, updates_statistics) for item in value)
        held = self._held.get(id(value))
        if held is None or (held.is_statistic and updates_statistics):
            return value
        return self._simulation._round(held, value)
