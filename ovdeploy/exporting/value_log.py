"""Logs where a model's Python code reads values that come from its inputs, in one forward pass."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ovdeploy.checkpoints.torch_internals import base_of
from ovdeploy.exporting.size_log import Key, Place, SizeLog

# These hand a tensor's values to Python.
READS = frozenset(
    {
        *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__", "__dlpack__"),
        *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    }
)
# These hand it the length of the first axis.
COUNTS = frozenset({"__len__", "unbind"})
# The size of their result depends on the values.
_SELECTIONS = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"})
# These take only a type or a shape from their other tensors, and the next ones from all of them.
_VALUES_OF_THE_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_NO_VALUES = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
)


@dataclass(frozen=True)
class Reading:
    place: Place
    # What Python was given; for an array, its hash.
    value: object


class ValueLog:
    """Follows which tensors derive from the model's inputs, and logs where Python reads their values."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        # The file and line of each call to torch.
        self.lines: set[tuple[str, int]] = set()
        self._from_inputs: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # By id, the tensors that have an axis as long as some selection, and that length.
        self._selected: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._lengths: dict[int, int] = {}
        self._selected_sizes: set[Key] = set()

    def start(self, inputs: Iterable[torch.Tensor]) -> None:
        self._from_inputs.update({id(tensor): tensor for tensor in inputs})

    def follow(self, name: str, given: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> bool:
        """Return whether a call of the torch function `name` used values that derive from the model's inputs.

        `given` are its tensor arguments, and `made` its results. If it did, the results are marked as derived from the
        inputs too.
        """
        sources = given
        if name in _VALUES_OF_THE_FIRST:
            sources = given[:1]
        elif name == "new_tensor":
            sources = given[1:]
        if name in _NO_VALUES or not any(id(tensor) in self._from_inputs for tensor in sources):
            return False
        self.start(made)
        if name == "__setitem__" or any(tensor is given[0] for tensor in made):
            # It may have been written in place, and through a view.
            self.start([given[0], base_of(given[0])])
        lengths = [self._lengths[id(tensor)] for tensor in given if id(tensor) in self._selected]
        for tensor in made:
            kept = tensor.shape[:1] if _selects(name, given) else [size for size in tensor.shape if size in lengths]
            if kept:
                self._selected[id(tensor)] = tensor
                self._lengths[id(tensor)] = kept[0]
        return True

    def read(self, place: Place, value: Any) -> None:
        plain = value if isinstance(value, bool | int | float | complex) else hash(str(value))
        self.readings.append(Reading(place, plain))

    def selection_length(self, tensor: torch.Tensor) -> int | None:
        """Return the number of selected elements, if the tensor comes from a selection such as `x[mask]` or `nonzero`.

        Its size then depends on the inputs' values. Return None for any other tensor.
        """
        return self._lengths[id(tensor)] if id(tensor) in self._selected else None

    def note_sizes(self, keys: Iterable[Key]) -> None:
        """Remember that these entries of the size log count selected elements, and so depend on input values."""
        self._selected_sizes.update(keys)

    def add_uses_of_sizes(self, sizes: SizeLog) -> None:
        """Log each branch on a count of selected elements, as in `if x[mask].numel()`, as a value read."""
        for (place, _, _), use in sizes.uses.items():
            if use.kind != "division" and use.formula.reads & self._selected_sizes and not place.in_library:
                self.read(place, use.outcome)

    def values_at(self, place: Place) -> list[object]:
        return [reading.value for reading in self.readings if reading.place == place]


def _selects(name: str, given: Sequence[torch.Tensor]) -> bool:
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in given[1:])
    return name in _SELECTIONS or (name == "where" and len(given) == 1)
