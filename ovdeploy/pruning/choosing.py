"""Chooses the channels to remove: block by block, wherever the harm is least for what it saves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.pruning.groups import Group, input_axis, weighted_layers
from ovdeploy.training.layers import TRANSPOSED, forward, watching

# AVX2 works on 8 channels at a time, and AVX-512 on 16, which is too coarse a step for narrow layers.
_NARROW_BLOCK = 8
_WIDE_BLOCK = 16
# A layer with up to this many channels is narrow.
_NARROW = 64


def multiply_adds(module: nn.Module, call: Arguments) -> Counter[str]:
    """Return the multiply-adds of each convolution and linear layer in this call, by the layer's name."""
    layers = weighted_layers(module)
    counts = Counter[str]()

    def see(name: str, values: Tensor, output: Tensor) -> None:
        per_value = layers[name].get_parameter("weight")[0].numel()
        counts[name] += (values if isinstance(layers[name], TRANSPOSED) else output).numel() * per_value

    with torch.no_grad(), watching(layers, see):
        forward(module, call)
    return counts


def next_block(width: int, align: int | None) -> int:
    """Return how many channels to remove from `width` to reach the next lower multiple of `align`.

    The result is 0 if that would leave none. Without `align`, the multiple is of 8 for widths up to 64, and else of 16.
    """
    unit = align or (_NARROW_BLOCK if width <= _NARROW else _WIDE_BLOCK)
    return 0 if width <= unit else width % unit or unit


class Chooser:
    """Takes channels from groups in aligned blocks, and keeps count of what they save. It cuts nothing.

    Attributes:
        taken: How many channels each group has lost, by its name.
        channels: The number of channels that this makes in all, counting those of heads.
        saved: The multiply-adds that this saves.
    """

    def __init__(self, module: nn.Module, groups: Sequence[Group], call: Arguments, align: int | None) -> None:
        self._groups = groups
        self._align = align
        self._costs = multiply_adds(module, call)
        self._sizes: dict[tuple[str, bool], int] = {}
        for name in self._costs:
            layer = module.get_submodule(name)
            shape = layer.get_parameter("weight").shape
            axis = input_axis(layer)
            is_depthwise = getattr(layer, "groups", 1) > 1
            self._sizes |= {(name, True): shape[axis], (name, False): shape[0 if is_depthwise else 1 - axis]}
        self._left: dict[tuple[str, bool], float] = dict(self._sizes)
        self.taken = Counter[str]()
        self.channels = 0
        self.saved = 0.0

    def choose(self, scores: Mapping[str, Tensor], wanted: float, *, in_channels: bool) -> dict[str, list[int]]:
        """Return the indices of the channels to remove from each group, so as to save `wanted` with the least harm.

        `wanted` is a number of multiply-adds, or of channels if `in_channels`. `scores` holds each channel's
        importance, by group. No group loses much more than half, since the scores hold only near the model that they
        were measured on; so less than `wanted` may go.
        """
        ordered = {name: score.sort(stable=True) for name, score in scores.items()}
        harm = {name: [0.0, *order.values.cumsum(0).tolist()] for name, order in ordered.items()}

        def price(group: Group) -> float:
            taken = self.taken[group.name]
            block = self._block(group)
            gain = group.channels_in(block) if in_channels else self._saving(group, block)
            return (harm[group.name][taken + block] - harm[group.name][taken]) / max(gain, 1e-9)

        while (self.channels if in_channels else self.saved) < wanted:
            options = [g for g in self._groups if self._block(g) and 2 * self.taken[g.name] + self._block(g) < g.width]
            if not options:
                break
            self._take(min(options, key=price))
        return {name: ordered[name].indices[:count].tolist() for name, count in self.taken.items()}

    def take_all(self) -> None:
        """Count every channel that can go as removed, so that `taken` and `saved` tell the limit of pruning."""
        for group in self._groups:
            while self._block(group):
                self._take(group)

    def _block(self, group: Group) -> int:
        """Return how many channels the group must lose to reach its next aligned width, or 0 if it can lose no more."""
        return next_block(group.width - self.taken[group.name], 1 if group.head_width else self._align)

    def _losses(self, group: Group, count: int) -> dict[tuple[str, bool], float]:
        """Return how many channels each layer would lose if `count` of the group's channels were removed.

        The key is `(layer name, True)` for a layer's input channels, and `(layer name, False)` for its output channels.
        """
        places = (place for place in group.places if place.module in self._costs)
        return {(place.module, place.reads): count * len(place.positions) / group.width for place in places}

    def _saving(self, group: Group, count: int) -> float:
        """Return the multiply-adds that removing `count` more of a group's channels would save."""
        losses = self._losses(group, count)
        saving = 0.0
        # In a fixed order, since the sum's last digit can break a tie between groups.
        for name in sorted({name for name, _ in losses}):
            sides = [(name, True), (name, False)]
            before = 1.0
            after = 1.0
            for side in sides:
                before *= self._left[side] / self._sizes[side]
                after *= (self._left[side] - losses.get(side, 0)) / self._sizes[side]
            saving += self._costs[name] * (before - after)
        return saving

    def _take(self, group: Group) -> None:
        """Count the group's next block of channels as removed, and add to `taken` and `saved`. Nothing is cut."""
        block = self._block(group)
        self.saved += self._saving(group, block)
        for side, loss in self._losses(group, block).items():
            self._left[side] -= loss
        self.taken[group.name] += block
        self.channels += group.channels_in(block)
