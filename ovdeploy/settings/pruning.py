"""The settings of `prune`: how much to remove, and in what steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.settings.checks import at_least, must, one_of
from ovdeploy.settings.fields import Checked, Holds, StrPath, setting
from ovdeploy.settings.parsing import (
    fraction,
)

GRANULARITIES = ("element", "filter", "channel")
_share = must(lambda share: 0 < share < 1, "it is the share to remove, between 0 and 1, such as 0.3")


@dataclass(frozen=True)
class Target(Checked):
    """How much to prune. With none of these set, it is as much as the budget allows."""

    ratio: float | None = setting(
        None, "Remove this fraction of the channels.", check=_share, type=float, metavar="FRACTION", parse=fraction
    )
    macs: float | None = setting(
        None, "Remove this fraction of the multiply-adds.", check=_share, type=float, metavar="FRACTION", parse=fraction
    )
    speedup: float | None = setting(
        None,
        "Prune until the exported model is this many times as fast.",
        check=must(lambda speedup: 1 < speedup < math.inf, "it must be above 1, such as 1.5"),
        type=float,
        metavar="N",
    )
    blocks: int | None = setting(
        None, "Remove this many whole blocks, the least important first.", check=at_least(1), type=int, metavar="N"
    )
    sparsity: float | None = setting(
        None,
        "Gradually zero this fraction of the weights, keeping all shapes.",
        check=_share,
        type=float,
        metavar="FRACTION",
        parse=fraction,
    )
    granularity: str = setting(
        "element",
        "What --sparsity zeroes: element, filter or channel.",
        check=one_of("granularity", GRANULARITIES),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    thin: bool = setting(False, "Remove the channels that are already masked; the outputs do not change.")
    rewind: StrPath | None = setting(
        None,
        "Reset the remaining weights to this checkpoint, or to 'untrained', and retrain.",
        metavar="FILE",
        holds=Holds.PATH,
    )

    def __post_init__(self) -> None:
        targets = ("ratio", "macs", "speedup", "blocks", "sparsity")
        named = [f"--{name}" for name in targets if getattr(self, name) is not None]
        if len(named) > 1 or (self.thin and named and self.sparsity is None):
            raise InputError(f"{' and '.join([*named, '--thin'][:2])} are different targets; give one.")
        super().__post_init__()
        if self.granularity != "element" and self.sparsity is None:
            journal.warn("--granularity does nothing without --sparsity.")
        if self.rewind is not None and not named:
            raise InputError("--rewind needs a fixed target: --sparsity, --ratio, --macs, --speedup or --blocks.")

    @property
    def is_fixed(self) -> bool:
        """Whether the user said how much to prune, so that the budget does not decide it."""
        return bool(self.ratio or self.macs or self.speedup or self.blocks or self.sparsity or self.thin)


@dataclass(frozen=True)
class PruningSchedule(Checked):
    """The share that one step of pruning removes, and the epochs of training after it."""

    step: float = setting(
        0.1,
        "The fraction removed per step; 1 prunes in one shot.",
        check=must(lambda step: 0 < step <= 1, "it must be above 0, and at most 1"),
        metavar="FRACTION",
        parse=fraction,
    )
    step_epochs: int = setting(1, "Epochs of training between steps.", check=at_least(0), metavar="N")


@dataclass(frozen=True)
class ChannelSettings:
    """The channel counts that pruning may leave in a layer."""

    align: int | None = setting(
        None, "Keep channel counts at multiples of this. Default: 8, or 16 above 64 channels.", type=int, metavar="N"
    )
