"""A torch model's convolutions and linear layers, and where each stands in its forward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.exporting.flattening import Call, leaves
from ovdeploy.graph.name_patterns import is_named as is_named

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
Layer = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear


def layers_of(module: nn.Module) -> dict[str, Layer]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Layer)}


def copied(call: Arguments) -> Arguments:
    """A forward may write into its inputs."""
    return Call(*call).filled(torch.as_tensor(leaf).detach().clone() for _, leaf in leaves(tuple(call), ""))


def forward(module: nn.Module, call: Arguments) -> Any:
    args, kwargs = copied(call)
    return module(*args, **kwargs)


def channel_axis(layer: nn.Module) -> int:
    """Where a layer's input and output have their channels, with a batch axis or without."""
    return -1 - len(getattr(layer, "kernel_size", ()))


def by_channel(layer: nn.Module, values: Tensor) -> Tensor:
    """A layer's input or output with one column for each channel."""
    return values.movedim(channel_axis(layer), -1).flatten(0, -2) if values.ndim > 1 else values[None]


def by_input(layer: Layer) -> Tensor:
    """The weights as (group, output, input, kernel)."""
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


@contextlib.contextmanager
def watching(parts: Mapping[str, nn.Module], see: Callable[[str, Tensor, Any], None]) -> Iterator[None]:
    """Call `see` with the name, the input and the output of each part that runs."""

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(first := next(iter((*args, *kwargs.values())), None), Tensor):
            see(name, first, output)

    with contextlib.ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        yield


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, was_training in modes:
            part.training = was_training


@contextlib.contextmanager
def with_gradients(module: nn.Module) -> Iterator[None]:
    frozen = [p for p in module.parameters() if p.is_floating_point() and not p.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def feeding_no_layer(module: nn.Module, parts: Mapping[str, nn.Module], call: Arguments) -> list[str]:
    """The `parts` that run, but whose output reaches no layer: the heads, and all that follows them."""
    made: dict[str, list[Any]] = {}
    upstream: set[Any] = set()
    readers = {name: part for name, part in module.named_modules() if isinstance(part, (Layer, *TRANSPOSED))}

    def see(name: str, values: Tensor, output: Any) -> None:
        # What works on a weight serves the layer that it belongs to.
        made.setdefault(name, []).append(None if isinstance(values, nn.Parameter) else getattr(output, "grad_fn", None))

    with (
        watching(parts, see),
        watching(readers, lambda name, values, _: _add_ancestors(values, upstream)),
        with_gradients(module),
    ):
        forward(module, call)
    return [name for name, nodes in made.items() if None not in nodes and upstream.isdisjoint(nodes)]


def _add_ancestors(values: Tensor, seen: set[Any]) -> None:
    """Takes the tensor, since in torch 2.9 a custom function's `grad_fn` alone does not keep its graph alive."""
    waiting: list[Any] = [values.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
