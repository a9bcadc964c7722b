"""Gives any module the one form that exporters handle: tensors in by position, a tuple of tensors out."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.errors import InputError
from ovdeploy.exporting.noise import fixed_numbers
from ovdeploy.exporting.probabilities import class_axis
from ovdeploy.signature import Tensors, to_array
from ovdeploy.tasks.decoders import TRACED_OUTPUTS


@dataclass(frozen=True)
class Call:
    """The arguments of one forward call. Whatever is not a tensor becomes a constant of the export."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, example: Any, module: torch.nn.Module) -> Call:
        """Return the arguments with which to call `module`, from the user's example input.

        A tuple becomes positional arguments, and a dict becomes keyword arguments unless forward takes it as its only
        parameter. Anything else is the single argument.
        """
        if isinstance(example, Call):
            return example
        if isinstance(example, Arguments):
            return cls(*example)
        names = parameter_names(module)
        if isinstance(example, tuple) and not hasattr(example, "_fields"):
            last = example[-1] if example else None
            if len(example) > 1 and isinstance(last, Mapping) and last.keys() <= set(names):
                return cls(example[:-1], last)
            return cls(example, {})
        if isinstance(example, Mapping) and (len(names) != 1 or names[0] in example):
            return cls((), dict(example))
        return cls((example,), {})

    def filled(self, tensors: Iterable[torch.Tensor]) -> Arguments:
        """Return this call's arguments with their tensors replaced by `tensors`, in order."""
        feed = iter(tensors)
        return Arguments(*_rebuild((self.args, self.kwargs), lambda: next(feed)))

    def tensors(self, module: torch.nn.Module) -> Tensors:
        names = parameter_names(module)
        named = {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(self.args)}
        arrays = {name: to_array(leaf) for name, leaf in leaves({**named, **self.kwargs}, "")}
        if not arrays:
            raise InputError("The example holds no tensor. Pass what the model's forward takes.")
        return {n: a.astype(np.float32) if a.dtype.kind == "f" else a.copy() for n, a in arrays.items()}


def parameter_names(module: torch.nn.Module) -> list[str]:
    if schema := getattr(module.forward, "schema", None):
        return [re.sub(r"\.\d+$", "", argument.name) for argument in schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


class _FixedNoise(TorchFunctionMode):
    """Gives torch's normal and uniform draws the numbers that stand in for them in the check of a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_normal = func in (torch.randn, torch.randn_like)
        if is_normal or func in (torch.rand, torch.rand_like):
            result.copy_(torch.from_numpy(fixed_numbers(result.shape, is_normal=is_normal)))
        return result


class FlatModule(torch.nn.Module):
    """Wraps a module so that it takes tensors by position and returns a flat tuple of tensors.

    `call` holds example arguments of the module, whose tensors are swapped for the inputs on each run. `keep` names the
    outputs to keep, or is None for all. `softmax` turns the first output into probabilities, and `decoder` is the
    user's box decoder, whose boxes and scores become two more outputs.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Call,
        keep: Sequence[str] | None,
        softmax: bool,
        decoder: torch.nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.inner = module
        self.decoder = decoder
        self.call = call
        self.keep = keep
        self.softmax = softmax
        self.training = False
        # For each input, whether the module needs it in float64; empty where it needs none so.
        self.widened: tuple[bool, ...] = ()
        # Whether `run` replaces the random numbers that the module draws by fixed ones.
        self.fixes_noise = False

    def train(self, mode: bool = True) -> FlatModule:
        # Exporters set and restore the mode, which a loaded .pt2 program refuses.
        return self

    def named_outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.widened:
            tensors = tuple(t.double() if wide else t for t, wide in zip(tensors, self.widened, strict=True))
        args, kwargs = self.call.filled(tensors)
        outputs = output_tensors(self.inner(*args, **kwargs), self.keep)
        if self.softmax:
            name, scores = next(iter(outputs.items()))
            axis = class_axis(scores.ndim)
            outputs[name] = scores.sigmoid() if scores.shape[axis] == 1 else scores.softmax(axis)
        if self.decoder:
            decoded = self.decoder(*outputs.values())
            outputs.update(zip(TRACED_OUTPUTS, decoded, strict=True))
        return outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())

    def run(self, inputs: Tensors, around: Callable[..., AbstractContextManager[Any]] = nullcontext) -> Tensors:
        """Run the module on NumPy inputs, and return its outputs by name.

        `around` is called with the input tensors, and returns a context that encloses only the forward pass.
        """
        tensors = as_torch(inputs)
        with torch.no_grad(), _FixedNoise() if self.fixes_noise else nullcontext(), around(tensors):
            outputs = self.named_outputs(*tensors)
        return {f"{name}_out" if name in inputs else name: to_array(t).copy() for name, t in outputs.items()}

    def with_inner(self, module: torch.nn.Module) -> FlatModule:
        flat = FlatModule(module, self.call, self.keep, self.softmax, self.decoder)
        flat.widened = self.widened
        flat.fixes_noise = self.fixes_noise
        return flat


def output_tensors(result: Any, keep: Sequence[str] | None = None) -> dict[str, torch.Tensor]:
    """Return the tensors inside `result`, which a model's forward returned, under the names that an export gives them.

    If `keep` is given, only the outputs with those names are returned. Raise InputError if no tensor is left.
    """
    while isinstance(result, list | tuple) and len(result) == 1:
        result = result[0]
    root = "output" if isinstance(result, torch.Tensor | list) or type(result) is tuple else ""
    outputs = {name: tensor for name, tensor in leaves(result, root) if not keep or name in keep}
    if not outputs:
        raise InputError(f"The model returns {type(result).__name__}, with no tensor in it.")
    return outputs


def as_torch(inputs: Tensors) -> tuple[torch.Tensor, ...]:
    # Copies, because a forward may write into its inputs.
    return tuple(torch.tensor(array) for array in inputs.values())


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {}


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each tensor or array inside nested containers, with a name made of `name` and the keys that lead to it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield name, value
    for key, child in _children(value).items():
        yield from leaves(child, f"{name}_{key}" if name else str(key))


def _rebuild(value: Any, next_tensor: Callable[[], torch.Tensor]) -> Any:
    """Return a copy of `value` with each tensor replaced by `next_tensor()`, in the order of `leaves`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return next_tensor()
    children = {key: _rebuild(child, next_tensor) for key, child in _children(value).items()}
    if not children:
        return value
    if isinstance(value, Mapping):
        return children
    if isinstance(value, list | tuple):
        return type(value)(**children) if hasattr(value, "_fields") else type(value)(children.values())
    rebuilt = copy.copy(value)
    for key, child in children.items():
        object.__setattr__(rebuilt, key, child)
    return rebuilt
