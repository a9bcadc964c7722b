"""Traces the sets of channels that must be removed together, with torch-pruning, and cuts them out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy import journal
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.errors import InputError, gist
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.training.layers import BATCH_NORMS, TRANSPOSED, Layer, forward, with_gradients

# The channels to remove, by the name of their group.
Removal = Mapping[str, Sequence[int]]
WEIGHTED = (Layer, *TRANSPOSED)
_BY_CHANNEL = (*BATCH_NORMS, nn.PReLU, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


@dataclass(frozen=True)
class Place:
    """Where a group's channels are in one module.

    Attributes:
        module: The module's name.
        reads: Whether the module mixes them into its own outputs, rather than making them or passing them on.
        positions: The module's own indices of them.
        channels: For each of `positions`, the group's channel that lies there.
        cut: Removes the given positions from the module.
    """

    module: str
    reads: bool
    positions: Tensor = field(repr=False)
    channels: Tensor = field(repr=False)
    cut: Callable[[nn.Module, list[int]], object] = field(repr=False)

    def positions_of(self, channels: Sequence[int]) -> list[int]:
        """Return the module's own indices of these channels of the group."""
        return self.positions[torch.isin(self.channels, torch.tensor(list(channels)))].tolist()


@dataclass(frozen=True)
class Group:
    """Channels that several modules share, so that each must be removed from all of them at once.

    Attributes:
        name: The name of the first layer that makes the channels.
        width: The number of channels, or of heads.
        places: Where they are in each module.
        obstacle: Why the group must be left alone, if that shows without trying.
        head_width: For an attention's heads, the channels of each. A whole head then stands where a channel would.
    """

    name: str
    width: int
    places: tuple[Place, ...]
    obstacle: str | None
    head_width: int | None = None

    def channels_in(self, count: int) -> int:
        """Return how many channels go with `count` of the group's members, which may be whole heads."""
        return count * (self.head_width or 1)

    @property
    def readers(self) -> list[Place]:
        """The places where a layer takes the group's channels as its inputs."""
        return [place for place in self.places if place.reads]


def weighted_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return a model's convolutions and linear layers, by name."""
    return {name: part for name, part in module.named_modules() if isinstance(part, WEIGHTED)}


def readers_of(module: nn.Module, groups: Sequence[Group]) -> dict[str, nn.Module]:
    """Return the layers that take any of these groups' channels as inputs, by name."""
    return {place.module: module.get_submodule(place.module) for group in groups for place in group.readers}


def trace_groups(module: nn.Module, call: Arguments) -> list[Group]:
    """Run the model once, and return its groups of channels. Raise InputError if it cannot be traced."""

    def outputs(model: nn.Module, _: object) -> list[Tensor]:
        return [t for t in output_tensors(forward(model, call)).values() if t.grad_fn is not None]

    names = {part: name for name, part in module.named_modules()}
    owners = Counter(parameter for part in names for parameter in part.parameters(recurse=False))
    shared = {parameter for parameter, count in owners.items() if count > 1}
    with journal.quiet(), with_gradients(module), plain_attention():
        import torch_pruning

        try:
            graph = torch_pruning.DependencyGraph().build_dependency(module, (), forward_fn=outputs, verbose=False)
        except Exception as error:
            raise InputError(
                f"The model's connections cannot be traced, so it cannot be pruned: {gist(error)}."
            ) from error
        groups = []
        seen = set[str]()
        for layer, name in names.items():
            if (
                isinstance(layer, WEIGHTED)
                and layer in graph.module2node
                and name not in seen
                and not _is_depthwise(layer)
            ):
                groups.append(_group(graph, layer, names, shared))
                seen |= {place.module for place in groups[-1].places if not place.reads}
    return groups


def _group(graph: Any, layer: nn.Module, names: Mapping[nn.Module, str], shared: set[nn.Parameter]) -> Group:
    """Return the `Group` of a layer's output channels, with every module that they reach in torch-pruning's `graph`.

    If they cannot be pruned, as when they touch one of the `shared` parameters, the group's `obstacle` says why.
    """
    width = graph.get_out_channels(layer)
    places = []
    obstacle = None
    try:
        items = graph.get_pruning_group(layer, graph.get_pruner_of_module(layer).prune_out_channels, list(range(width)))
    # torch-pruning fails in any way at all on a connection that it does not know.
    except Exception:
        return Group(names[layer], width, (), "its connections cannot be followed")
    for item in items.items:
        part = item.dep.target.module
        if isinstance(part, nn.Parameter):
            obstacle = "a parameter outside any layer has its width"
        elif part in names:
            if not isinstance(part, (*WEIGHTED, *_BY_CHANNEL)):
                obstacle = f"it passes through {type(part).__name__}"
            elif getattr(part, "groups", 1) > 1 and not _is_depthwise(part):
                obstacle = "it passes through a grouped convolution"
            elif not shared.isdisjoint(part.parameters(recurse=False)):
                obstacle = "its weights are tied to another layer's"
            reads = not graph.is_out_channel_pruning_fn(item.dep.handler)
            positions, channels = (torch.tensor(side, dtype=torch.long) for side in (item.idxs, item.root_idxs))
            places.append(Place(names[part], reads, positions, channels, item.dep.handler))
    if not any(place.reads for place in places):
        obstacle = "it makes the model's outputs"
    return Group(names[layer], width, tuple(places), obstacle)


def _is_depthwise(layer: nn.Module) -> bool:
    return bool(1 < getattr(layer, "groups", 1) == layer.in_channels == layer.out_channels)


def positions_by_module(groups: Sequence[Group], removal: Removal, *, reads: bool) -> dict[str, list[int]]:
    """Return the indices that each module loses by a removal: of its inputs if `reads`, and else of its outputs."""
    lost: dict[str, set[int]] = defaultdict(set)
    for group in groups:
        for place in group.places:
            if removal.get(group.name) and place.reads == reads:
                lost[place.module].update(place.positions_of(removal[group.name]))
    return {name: sorted(positions) for name, positions in lost.items()}


def cut(module: nn.Module, groups: Sequence[Group], removal: Removal) -> None:
    """Remove the channels in `removal` from `module`, in place, and turn off gradients for its parameters.

    `module` is the model in which `groups` were traced, or a copy of it.
    """
    cutters = {(place.module, place.reads): place.cut for group in groups for place in group.places}
    for reads in (False, True):
        for name, positions in positions_by_module(groups, removal, reads=reads).items():
            cutters[name, reads](module.get_submodule(name), positions)
    module.requires_grad_(False)


def input_axis(layer: nn.Module) -> int:
    """Return the axis of a layer's weight that holds its input channels."""
    return 0 if isinstance(layer, TRANSPOSED) else 1
