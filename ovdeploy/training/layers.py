"""Finds a torch model's convolutions and linear layers, and watches them as the model runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.exporting.flattening import Call, leaves

TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
Layer = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear


def layers_of(module: nn.Module) -> dict[str, Layer]:
    """Return the module's convolutions and linear layers by name, without transposed convolutions."""
    return {name: part for name, part in module.named_modules() if isinstance(part, Layer)}


def copied(call: Arguments) -> Arguments:
    """Return a call with copies of its tensors, since a forward may write into its inputs."""
    return Call(*call).filled(torch.as_tensor(leaf).detach().clone() for _, leaf in leaves(tuple(call), ""))


def forward(module: nn.Module, call: Arguments) -> Any:
    """Run `module` on a copy of the call's arguments, and return its result."""
    args, kwargs = copied(call)
    return module(*args, **kwargs)


def channel_axis(layer: nn.Module) -> int:
    """Return the channel axis of a layer's input and output, counted from the end so that a batch axis is optional."""
    return -1 - len(getattr(layer, "kernel_size", ()))


def by_channel(layer: nn.Module, values: Tensor) -> Tensor:
    """Return a layer's input or output as a matrix with one column for each channel."""
    return values.movedim(channel_axis(layer), -1).flatten(0, -2) if values.ndim > 1 else values[None]


def by_input(layer: Layer) -> Tensor:
    """Return a layer's weights reshaped to four axes: convolution group, filter, input channel and kernel position."""
    weight = layer.weight
    groups = getattr(layer, "groups", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


@contextlib.contextmanager
def watching(parts: Mapping[str, nn.Module], see: Callable[[str, Tensor, Any], None]) -> Iterator[None]:
    """Call `see` with the name, the first input and the output of each of `parts` that runs inside the block."""

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(first := next(iter((*args, *kwargs.values())), None), Tensor):
            see(name, first, output)

    with contextlib.ExitStack() as hooks:
        for name, part in parts.items():
            hooks.enter_context(part.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        yield


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode for the block, and then give each of its parts its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, was_training in modes:
            part.training = was_training


@contextlib.contextmanager
def with_gradients(module: nn.Module) -> Iterator[None]:
    """Track gradients for all of the module's float parameters during the block, even the frozen ones."""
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
    """Run `module`, and return the names of the `parts` whose output reaches no convolution or linear layer.

    These are the model's last layers and whatever follows them. Parts that do not run, or that work on a weight, are
    left out.
    """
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
    """Add to `seen` every autograd node that `values` was computed from.

    This takes the tensor, since in torch 2.9 a custom function's `grad_fn` alone does not keep its graph alive.
    """
    waiting: list[Any] = [values.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
