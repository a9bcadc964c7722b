"""Turns masked channels into removed ones, without changing the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ovdeploy import journal
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.errors import first_few
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.pruning.groups import WEIGHTED, Group, cut, input_axis, readers_of
from ovdeploy.pruning.pruner import Pruned
from ovdeploy.pruning.verifying import nearly_equal
from ovdeploy.training.layers import TRANSPOSED, by_channel, forward, watching

# For each input channel of a layer: whether it is one constant everywhere, and its value.
Constants = Mapping[str, tuple[Tensor, Tensor]]


@torch.no_grad()
def thin(module: nn.Module, groups: Sequence[Group], calls: Sequence[Arguments]) -> Pruned:
    """Return a copy of the model from which the channels that masks have zeroed are really removed.

    A channel can go if every weight that reads it is zero, or if its filters are zero, which leaves it a constant. A
    group is left as it is if removing its channels would change the model's outputs on `calls`.
    """
    constants = _constants(module, groups, calls)
    expected = _outputs(module, calls)

    def attempt(chosen: Sequence[Group]) -> Pruned | None:
        trial = copy_module(module)
        absorbed = {group.name: _absorb(trial, group, constants) for group in chosen}
        removal = {name: gone for name, gone in absorbed.items() if gone}
        cut(trial, groups, removal)
        found = _outputs(trial, calls)
        is_same = len(found) == len(expected) and all(map(nearly_equal, expected, found))
        return Pruned(trial, ((groups, removal),)) if is_same else None

    thinned = attempt(groups)
    if thinned is None:
        sound: list[Group] = []
        left = []
        for group in groups:
            trial = attempt([*sound, group])
            if trial:
                thinned = trial
                sound.append(group)
            else:
                left.append(group.name)
        if left:
            journal.note(f"Did not thin {first_few(left, 3)}, whose masked channels still affect the outputs")
    return thinned or Pruned(copy_module(module))


def _outputs(module: nn.Module, calls: Sequence[Arguments]) -> list[Tensor]:
    return [tensor for call in calls for tensor in output_tensors(forward(module, call)).values()]


def _constants(module: nn.Module, groups: Sequence[Group], calls: Sequence[Arguments]) -> Constants:
    """Run the calls, and return for each reading layer which input channels never vary, and their values."""
    readers = readers_of(module, groups)
    extremes: dict[str, list[Tensor]] = {name: [] for name in readers}

    def see(name: str, values: Tensor, _: object) -> None:
        if values.numel():
            extremes[name] += by_channel(readers[name], values).aminmax(dim=0)

    with watching(readers, see):
        _outputs(module, calls)
    bounds = {name: torch.stack(seen).aminmax(dim=0) for name, seen in extremes.items() if seen}
    return {name: (high - low <= 1e-6 * high.abs(), high) for name, (low, high) in bounds.items()}


def _absorb(module: nn.Module, group: Group, constants: Constants) -> list[int]:
    """Return the indices of the group's channels that can be removed, and change `module` to make up for them.

    A channel can go if no weight reads it, or if its filters are zero. What such a constant channel added to a layer is
    moved into that layer's bias, or else into the weights of one constant channel that stays.
    """
    if any(place.module not in constants for place in group.readers):
        return []
    # No weight reads a silent channel.
    is_silent = torch.full((group.width,), True)
    # A needed channel is read somewhere that its value varies.
    is_needed = torch.full((group.width,), False)
    # All the filters that make a dead channel are zero.
    is_dead = torch.full((group.width,), True)
    for place in group.places:
        layer = module.get_submodule(place.module)
        if place.reads:
            is_read = _by_input(layer).flatten(1).any(1)[place.positions]
            is_silent[place.channels[is_read]] = False
            is_needed[place.channels[is_read & ~constants[place.module][0][place.positions]]] = True
        elif isinstance(layer, WEIGHTED) and getattr(layer, "groups", 1) == 1:
            has_filter = layer.get_parameter("weight").movedim(1 - input_axis(layer), 0).flatten(1).any(1)
            is_dead[place.channels[has_filter[place.positions]]] = False
    gone = is_silent | (is_dead & ~is_needed)
    gone[0] &= not gone.all()
    # Beside zero padding a constant is no bias, so one channel stays to carry all of them.
    carriers: dict[str, int] = {}
    for place in (place for place in group.readers if not _takes_bias(module.get_submodule(place.module))):
        is_constant, values = (side[place.positions] for side in constants[place.module])
        sizes = values.abs() * (is_constant & is_dead[place.channels])
        if (sizes * (gone & ~is_silent)[place.channels]).any():
            stays = sizes * ~gone[place.channels]
            best = int((stays if stays.any() else sizes).argmax())
            carriers[place.module] = int(place.positions[best])
            gone[place.channels[best]] = False
    for place in group.readers:
        layer = module.get_submodule(place.module)
        lost = place.positions[gone[place.channels]]
        is_constant, values = constants[place.module]
        weight = _by_input(layer)
        added = torch.tensordot((values * is_constant)[lost], weight[lost], 1)
        if place.module in carriers:
            weight[carriers[place.module]] += added / values[carriers[place.module]]
        elif _takes_bias(layer):
            layer.get_parameter("bias").add_(added.reshape(len(added), -1).sum(1))
    return gone.nonzero().flatten().tolist()


def _by_input(layer: nn.Module) -> Tensor:
    """Return a view of a layer's weight with the input channels as its first axis."""
    return layer.get_parameter("weight").movedim(input_axis(layer), 0)


def _takes_bias(layer: nn.Module) -> bool:
    """Return whether the layer's bias can stand in for a constant input channel.

    It can if the layer has a bias, does not pad with zeros, and is not a transposed convolution.
    """
    padding = getattr(layer, "padding", ())
    is_padded = padding != "valid" and any(padding) and getattr(layer, "padding_mode", None) == "zeros"
    return layer.bias is not None and not is_padded and not isinstance(layer, TRANSPOSED)
