"""Removes a model's channels, heads or blocks, one greedy step at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from ovdeploy import journal
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.skipped_blocks import skip_block, skipped_blocks
from ovdeploy.errors import InputError, nearest
from ovdeploy.graph.name_patterns import is_named
from ovdeploy.pruning.blocks import find_blocks, harm_of_blocks
from ovdeploy.pruning.choosing import Chooser, multiply_adds
from ovdeploy.pruning.groups import Group, Removal, cut, trace_groups
from ovdeploy.pruning.heads import find_heads
from ovdeploy.pruning.importance import Importance
from ovdeploy.pruning.verifying import unsound_groups


@dataclass(frozen=True)
class Probes:
    """The data on which the importance of channels is measured.

    Attributes:
        calls: The batches to run.
        kind: What the model's first output holds, such as "probabilities".
        heads: The layers whose outputs count in the place of the model's own.
    """

    calls: Iterable[Arguments]
    kind: str
    heads: Sequence[str] = ()


@dataclass(frozen=True)
class Pruned:
    """A pruned model, with the record of how it was cut.

    Attributes:
        module: The model.
        steps: Each step's groups and what it took from them.
        blocks: The names of the whole blocks that were removed.
    """

    module: nn.Module
    steps: tuple[tuple[Sequence[Group], Removal], ...] = ()
    blocks: tuple[str, ...] = ()

    def applied_to(self, module: nn.Module) -> Pruned:
        """Return a copy of `module`, a model of the unpruned shape, with the same parts removed as from this one."""
        other = copy_module(module)
        for groups, removal in self.steps:
            cut(other, groups, removal)
        for name in self.blocks:
            skip_block(other, name, skipped_blocks(self.module)[name])
        return dataclasses.replace(self, module=other)

    @property
    def channels_removed(self) -> int:
        """The number of channels that all the steps have removed."""
        return sum(g.channels_in(len(removal.get(g.name, ()))) for groups, removal in self.steps for g in groups)


class Pruner:
    """Finds which of a model's channels can be removed, and removes the least important of them in steps.

    Attributes:
        groups: The groups of channels or heads that can be pruned.
        left_alone: The other groups' names, each with the reason.
        channels: The number of channels in `groups`.
        cost: The multiply-adds of the model's layers in the example call.
        most_saved: The most of those multiply-adds that pruning can remove.
        most_channels: The most channels that it can remove.
    """

    def __init__(
        self, module: nn.Module, call: Arguments, ignore: Sequence[str] = (), align: int | None = None
    ) -> None:
        if align is not None and align < 1:
            raise InputError(f"--align is {align}; it must be 1 or more.")
        self._call = call
        self._align = align
        self._module = module
        self._ignore = ignore
        with journal.progress("Finding what can be pruned"):
            channels = trace_groups(module, call)
            self._heads = find_heads(module, call)
            traced = self._with_heads(module, channels)
            self.left_alone = {group.name: group.obstacle for group in traced if group.obstacle}
            self.left_alone |= dict.fromkeys(_ignored(module, traced, ignore), "--ignore names it")
            self.left_alone |= {group.name: "it has one channel" for group in traced if group.width < 2}
            for group in unsound_groups(module, [group for group in self._free(traced) if not group.head_width], call):
                self.left_alone[group.name] = "the model's code fixes its width or its order"
        self.groups = self._free(traced)
        self.channels = sum(group.channels_in(group.width) for group in self.groups)
        self.cost = multiply_adds(module, call).total()
        limit = Chooser(module, self.groups, call, align)
        limit.take_all()
        self.most_saved = limit.saved
        self.most_channels = limit.channels

    def saved(self, pruned: Pruned) -> int:
        """Return how many fewer multiply-adds the pruned model needs for the example call."""
        return self.cost - multiply_adds(pruned.module, self._call).total()

    def step(self, pruned: Pruned, wanted: float, probes: Probes | None, *, in_channels: bool = False) -> Pruned | None:
        """Return a copy of `pruned` without its least important channels, or None if no more can go.

        It aims to save `wanted` multiply-adds, or `wanted` channels if `in_channels`. Importance is measured on the
        data in `probes`, or from the weights alone if that is None.
        """
        module = copy_module(pruned.module).eval()
        groups = self._free(self._with_heads(module, trace_groups(module, self._call))) if pruned.steps else self.groups
        with journal.progress("Measuring channel importance"):
            if probes:
                importance = Importance.from_data(module, groups, probes.calls, probes.kind, probes.heads)
            else:
                importance = Importance.from_weights(module, groups)
        removal = Chooser(module, groups, self._call, self._align).choose(
            importance.scores, wanted, in_channels=in_channels
        )
        if not removal:
            return None
        importance.refit(module, groups, removal)
        cut(module, groups, removal)
        return Pruned(module, (*pruned.steps, (groups, removal)))

    @functools.cached_property
    def blocks(self) -> dict[str, int]:
        """The whole blocks that can be removed, as `find_blocks` gives them."""
        return find_blocks(copy_module(self._module).eval(), self._call, self._ignore)

    def without_a_block(self, pruned: Pruned, probes: Probes | None) -> Pruned:
        """Return a copy of `pruned` without the block that does the least for its multiply-adds.

        That is measured on the data in `probes`, or on the example call if that is None.
        """
        module = copy_module(pruned.module).eval()
        probes = probes or Probes([self._call], "values")
        left = {name: tuple_length for name, tuple_length in self.blocks.items() if name not in pruned.blocks}
        with journal.progress("Measuring block importance"):
            harm = harm_of_blocks(module, left, list(probes.calls), probes.kind, probes.heads)
        costs = multiply_adds(module, self._call)

        def price(block: str) -> float:
            return harm[block] / max(sum(cost for name, cost in costs.items() if name.startswith(f"{block}.")), 1)

        chosen = min(left, key=price)
        skip_block(module, chosen, left[chosen])
        return dataclasses.replace(pruned, module=module, blocks=(*pruned.blocks, chosen))

    def _with_heads(self, module: nn.Module, channels: Iterable[Group]) -> list[Group]:
        """Return the traced groups of channels, with whole heads in the place of those that lie inside attention."""
        makers = {name for heads in self._heads for name in heads.makers}
        return [group for group in channels if group.name not in makers] + [one.group(module) for one in self._heads]

    def _free(self, groups: Iterable[Group]) -> list[Group]:
        """Return the groups that may be pruned."""
        return [group for group in groups if group.name not in self.left_alone and not group.obstacle]


def _ignored(module: nn.Module, groups: Sequence[Group], patterns: Sequence[str]) -> list[str]:
    """Return the names of the groups whose pruning would change the output width of a module that --ignore names.

    Raise InputError if one of the `patterns` matches no module.
    """
    names = [name for name, _ in module.named_modules()]
    for pattern in patterns:
        if not any(is_named(name, [pattern]) for name in names):
            raise InputError(f"--ignore '{pattern}' matches no module.{nearest(pattern, names)}")
    return [g.name for g in groups if any(is_named(p.module, patterns) for p in g.places if not p.reads)]
