"""The stand-in for a block that pruning has removed. It keeps the block's place, so that no other name changes."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


class SkippedBlock(nn.Module):
    """Returns its first input in the place of a block's result.

    Args:
        block: The block. Its plain attributes are kept, since the model's code may read them.
        tuple_length: The length of the tuple that the block returned, or 0 if it returned a tensor.
    """

    def __init__(self, block: nn.Module, tuple_length: int) -> None:
        super().__init__()
        vars(self).update({name: one for name, one in vars(block).items() if isinstance(one, bool | int | float | str)})
        self.tuple_length = tuple_length

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        """Return `hidden` as it came, in a tuple that is filled up with None if the block gave one."""
        return (hidden, *[None] * (self.tuple_length - 1)) if self.tuple_length else hidden


def skip_block(module: nn.Module, name: str, tuple_length: int) -> None:
    """Replace the block of this name with a `SkippedBlock`, in place."""
    module.set_submodule(name, SkippedBlock(module.get_submodule(name), tuple_length))


def skipped_blocks(module: nn.Module) -> dict[str, int]:
    """Return the `tuple_length` of each block that was removed from a model, by the block's name."""
    return {name: part.tuple_length for name, part in module.named_modules() if isinstance(part, SkippedBlock)}
