"""Finds a torch model's attention heads by watching it run, and offers them as groups that can be pruned."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.sizes import set_own_sizes
from ovdeploy.pruning.groups import Group, Place
from ovdeploy.pruning.verifying import unsound_groups
from ovdeploy.training.layers import forward, watching

_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm"})


@dataclass(frozen=True)
class Heads:
    """The heads of one attention module.

    Attributes:
        owner: The name of the module that computes the attention.
        makers: The names of its layers that make the queries, keys and values.
        reader: The name of the layer that reads the heads.
        width: The number of channels of each head.
        members: The owner's attributes that count the heads or their channels, or hold parameters for each head.
    """

    owner: str
    makers: tuple[str, ...]
    reader: str
    width: int
    members: tuple[str, ...] = ()

    def count(self, module: nn.Module) -> int:
        """Return how many of these heads the model has now."""
        return module.get_submodule(self.reader).get_parameter("weight").shape[1] // self.width

    def group(self, module: nn.Module) -> Group:
        """Return the heads that the model has now as a group, in which each head counts as one."""
        import torch_pruning

        count = self.count(module)

        def place(name: str, size: int, cut: Callable[[nn.Module, list[int]], object]) -> Place:
            positions = torch.arange(size)
            return Place(name, name == self.reader, positions, positions // self.width % count, cut)

        rows = {name: len(module.get_submodule(name).get_parameter("weight")) for name in self.makers}
        heads = torch.arange(count)
        places = (
            *(place(name, size, torch_pruning.prune_linear_out_channels) for name, size in rows.items()),
            place(self.reader, count * self.width, torch_pruning.prune_linear_in_channels),
            Place(self.owner, False, heads, heads, functools.partial(_shrink_members, self.members, count)),
        )
        return Group(self.makers[0], count, places, None, head_width=self.width)


def find_heads(module: nn.Module, call: Arguments) -> list[Heads]:
    """Return the attention modules from which heads can be removed, with the same result as zeroing them."""
    by_class: dict[type, list[Heads]] = defaultdict(list)
    for heads in _watched_heads(module, call):
        if heads.count(module) > 1:
            by_class[type(module.get_submodule(heads.owner))].append(heads)
    found = []
    for alike in by_class.values():
        # A number that equals the count of heads only by chance, such as a block's own, differs between blocks.
        likely = sorted(set.intersection(*(_likely_members(module, heads) for heads in alike)))
        for members in [likely, *([name for name in likely if name != other] for other in likely)]:
            tried = [dataclasses.replace(heads, members=tuple(members)) for heads in alike]
            if not unsound_groups(module, [tried[-1].group(module)], call):
                unsound = {group.name for group in unsound_groups(module, [one.group(module) for one in tried], call)}
                found += [heads for heads in tried if heads.makers[0] not in unsound]
                break
    return found


def _likely_members(module: nn.Module, heads: Heads) -> set[str]:
    """Return the names of the owner's attributes whose value or shape follows the number of heads."""
    owner, count = module.get_submodule(heads.owner), heads.count(module)
    sizes = {name for name, size in vars(owner).items() if type(size) is int and size in (count, count * heads.width)}
    parts = {name: part for name, part in owner.named_modules() if not isinstance(part, nn.Linear)}
    # Such as a table of position biases. A vector inside another module is a norm's, and has one head's width.
    tables = (
        name
        for prefix, part in parts.items()
        for name, values in part.named_parameters(prefix, recurse=False)
        if count in values.shape and (values.ndim > 1 or part is owner)
    )
    return sizes.union(tables)


def _shrink_members(members: Sequence[str], count: int, owner: nn.Module, gone: list[int]) -> None:
    """Let an attention module's own numbers and parameters follow the loss of some of its `count` heads."""
    kept = torch.tensor([head for head in range(count) if head not in gone])
    for path in members:
        prefix, _, name = path.rpartition(".")
        part = owner.get_submodule(prefix)
        member = getattr(part, name)
        if isinstance(member, nn.Parameter):
            axis = max(axis for axis, size in enumerate(member.shape) if size == count)
            member.data = member.data.index_select(axis, kept)
        set_own_sizes(part, {name: member // count * len(kept)} if isinstance(member, int) else {})


def _watched_heads(module: nn.Module, call: Arguments) -> list[Heads]:
    """Run the model, and return each attention that lies between linear layers."""
    layers = {name: part for name, part in module.named_modules() if isinstance(part, nn.Linear)}
    attention = _AttentionWatcher()
    earlier: list[str] = []
    found: dict[str, Heads] = {}

    def see(name: str, *_: object) -> None:
        width, attention.width = attention.width, None
        if width and earlier and layers[name].in_features % width == 0:
            owner = earlier[-1].rpartition(".")[0]
            siblings = (other for other in dict.fromkeys(earlier) if other.rpartition(".")[0] == owner)
            makers = tuple(other for other in siblings if layers[other].out_features % layers[name].in_features == 0)
            if makers:
                found[name] = Heads(owner, makers, name, width)
            earlier.clear()
        else:
            earlier.append(name)

    with torch.no_grad(), watching(layers, see), attention:
        forward(module, call)
    return list(found.values())


class _AttentionWatcher(TorchFunctionMode):
    """Notes the width of a head whenever attention runs, as one function or as a softmax and a product."""

    def __init__(self) -> None:
        super().__init__()
        self.width: int | None = None
        self._is_after_softmax = False

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "scaled_dot_product_attention" or (name in _PRODUCTS and self._is_after_softmax):
            self.width = result.shape[-1]
        if name in _PRODUCTS or name in ("softmax", "linear"):
            self._is_after_softmax = name == "softmax"
        return result
