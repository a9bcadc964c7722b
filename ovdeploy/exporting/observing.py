"""Watches one forward pass: which module calls each operator, and where Python reads an input's values."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ovdeploy.exporting.flattening import FlatModule, as_torch
from ovdeploy.signature import Tensors

_READS = frozenset({"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__"})


@dataclass(frozen=True)
class ValueRead:
    """A place where tracing would freeze a branch or a number."""

    module: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{describe_module(self.module)} ({Path(self.file).name}, line {self.line})"


def describe_module(name: str) -> str:
    return f"module '{name}'" if name else "the model's own forward"


class ForwardObserver(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: list[ValueRead] = []
        # For each BatchNorm, the module that made its input.
        self.normalised_layers: dict[str, str] = {}
        # A recurrent module's name, once for each of its layers, in the order they ran.
        self.recurrent_layers: list[str] = []
        self._makers: dict[int, str] = {}
        self._callers: dict[str, str] = {}
        self._running = [""]
        self._from_inputs: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @classmethod
    def watch(cls, flat: FlatModule, example: Tensors) -> ForwardObserver:
        observer, tensors = cls(), as_torch(example)
        observer._from_inputs.update({id(tensor): tensor for tensor in tensors})
        # What is seen here only improves messages and checks, so a model that objects is still exported.
        with contextlib.suppress(Exception), contextlib.ExitStack() as hooks, torch.no_grad():
            for name, module in flat.inner.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(observer._entering(name)))
                    hooks.enter_context(module.register_forward_hook(observer._leave))
            with observer:
                flat(*tensors)
        return observer

    def caller_of(self, operator: str) -> str | None:
        """The first module that called an operator such as `aten::fft_fft` or `aten.cummax.default`."""
        names = re.split(r"::|\.", operator)[1:] or [operator]
        called = {re.sub(r"^_*(linalg_|special_)?", "", key): module for key, module in self._callers.items()}
        stem = re.sub(r"^_*(linalg_|special_)?", "", names[0])
        return called.get(stem, next((m for key, m in called.items() if len(key) > 3 and key in stem), None))

    def _entering(self, name: str) -> Any:
        def enter(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
            self._running.append(name)
            if isinstance(module, torch.nn.RNNBase):
                self.recurrent_layers += [name] * module.num_layers
            if hasattr(module, "running_var") and args and id(args[0]) in self._makers:
                self.normalised_layers[name] = self._makers[id(args[0])]

        return enter

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        name = self._running.pop()
        if getattr(getattr(module, "weight", None), "ndim", 0) > 1:
            self._makers = {id(output): name}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        self._callers.setdefault(name, self._running[-1])
        result = func(*args, **(kwargs or {}))
        if any(id(tensor) in self._from_inputs for tensor in _tensors((args, kwargs))):
            self._from_inputs.update({id(tensor): tensor for tensor in _tensors(result)})
            if name in _READS:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
                    frame = frame.f_back
                self.reads.append(ValueRead(self._running[-1], frame.f_code.co_filename, frame.f_lineno))
        return result


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
