"""Finds the whole blocks that a torch model can run without, and the one whose loss changes its outputs least."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.skipped_blocks import skip_block
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.graph.name_patterns import is_named
from ovdeploy.pruning.groups import weighted_layers
from ovdeploy.training.distillation import class_divergence, squared_error
from ovdeploy.training.layers import forward, watching


@torch.no_grad()
def find_blocks(module: nn.Module, call: Arguments, ignore: Sequence[str]) -> dict[str, int]:
    """Return the blocks that can be removed, each with the length of the tuple that it returns, or 0 for a tensor.

    A block is a member of a list of modules that has several layers, and returns a tensor of its input's shape. Of
    blocks that lie inside each other, only the inner ones count. Those that `ignore` names, or a part of, stay.
    """
    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.Sequential))
    listed = {block for blocks in lists for block in blocks if len(weighted_layers(block)) > 1}
    parts = {name: part for name, part in module.named_modules() if part in listed}
    found: dict[str, int] = {}

    def see(name: str, given: Tensor, result: Any) -> None:
        first = result[0] if type(result) is tuple and result else result
        if isinstance(first, Tensor) and first.shape == given.shape:
            found[name] = len(result) if type(result) is tuple else 0

    with watching(parts, see):
        forward(module, call)
    innermost = [name for name in found if not any(other.startswith(f"{name}.") for other in found)]
    return {
        name: found[name]
        for name in innermost
        if not any(is_named(inner, ignore) for inner, _ in parts[name].named_modules(prefix=name))
        and _runs_without(module, name, found[name], call)
    }


@torch.no_grad()
def harm_of_blocks(
    module: nn.Module, blocks: Mapping[str, int], calls: Sequence[Arguments], kind: str, heads: Sequence[str]
) -> dict[str, float]:
    """Return how far the model's outputs move without each one of the blocks.

    `kind` says what the first output holds: "logits", "probabilities" or "values". If `heads` names any layers, their
    outputs count in the place of the model's.
    """
    harm = dict.fromkeys(blocks, 0.0)
    for call in calls:
        expected = _outputs(module, call, heads)
        for name, tuple_length in blocks.items():
            with _without(module, name, tuple_length):
                found = _outputs(module, call, heads)
            harm[name] += _distance(found, expected, "values" if heads else kind)
    return harm


def _distance(found: Sequence[Tensor], expected: Sequence[Tensor], kind: str) -> float:
    if kind != "values":
        are_probabilities = kind == "probabilities"
        distance = class_divergence(found[0], expected[0], (are_probabilities, are_probabilities))
    else:
        # A detector's later heads have a row for each box that it found.
        pairs = [(a, b) for a, b in zip(found, expected, strict=False) if a.shape == b.shape and a.numel()]
        distance = sum((squared_error(*pair) for pair in pairs), torch.zeros(()))
    return float(distance.nan_to_num(torch.inf))


def _outputs(module: nn.Module, call: Arguments, heads: Sequence[str]) -> list[Tensor]:
    ends: list[Tensor] = []
    with watching({name: module.get_submodule(name) for name in heads}, lambda _, __, output: ends.append(output)):
        outputs = output_tensors(forward(module, call)).values()
    return ends or [tensor for tensor in outputs if tensor.is_floating_point()]


def _runs_without(module: nn.Module, name: str, tuple_length: int, call: Arguments) -> bool:
    try:
        with _without(module, name, tuple_length):
            forward(module, call)
    # A model that needs more of a block than its first result fails in its own way.
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _without(module: nn.Module, name: str, tuple_length: int) -> Iterator[None]:
    block = module.get_submodule(name)
    skip_block(module, name, tuple_length)
    try:
        yield
    finally:
        module.set_submodule(name, block)
