"""Encodes rows of numbers, matching their columns to the model's features by name."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ovdeploy.errors import InputError, first_few, nearest
from ovdeploy.modalities.base import Encoded, ItemEncoder, Modality, ModelFacts, is_raw
from ovdeploy.signature import Tensors, TensorSpec


@dataclass(frozen=True)
class TablePreprocessing(Modality):
    """The modality of a model that takes one row of numbers."""

    # The model's features in its order. There are none where its table had no header.
    names: tuple[str, ...] = ()
    kind: str = "table"

    is_listed_in_tables = True
    refuses_non_finite = True
    changes_items = False

    def __str__(self) -> str:
        return f"the columns {first_few(self.names)}" if self.names else "a row of numbers"

    @property
    def is_settled(self) -> bool:
        return bool(self.names)

    def cells_of(self, inputs: Tensors) -> list[str]:
        (row,) = inputs.values()
        cells = [f"{value:g}" for value in row.ravel().tolist()]
        if not self.names:
            return cells
        return [f"{name} = {cell}" for name, cell in zip(self.names, cells, strict=True)]

    def encode(self, item: Any, encoder: ItemEncoder, **options: Any) -> Encoded:
        """Turn one row into the model's tensor. The row is a mapping by name, such as a dict, or numbers in the model's
        order.
        """
        spec = encoder.inputs[0]
        if is_raw(item) or not hasattr(item, "__len__") or getattr(item, "ndim", 1) != 1:
            raise InputError(f"This model takes one row of numbers, as a dict or a list, not {type(item).__name__}.")
        cells = self._by_name(item) if hasattr(item, "keys") else list(item.tolist() if hasattr(item, "ndim") else item)
        if len(cells) != spec.shape[-1]:
            raise InputError(f"The row has {len(cells)} number(s), and the model takes {spec.shape[-1]}.")
        largest = float(np.finfo(spec.dtype).max)
        for place, cell in enumerate(cells):
            if not isinstance(cell, numbers.Real | np.bool_) or not -largest <= cast(float, cell) <= largest:
                column = repr(self.names[place]) if self.names else f"column {place + 1}"
                seen = "NaN" if isinstance(cell, float) and math.isnan(cell) else reprlib.repr(cell)
                raise InputError(f"The row has {seen} in {column}, where a finite number is needed.")
        return Encoded({spec.name: np.array([cells], spec.dtype)})

    def is_one_item(self, value: Any) -> bool:
        if hasattr(value, "ndim"):
            return bool(value.ndim == 1)
        is_numbers = isinstance(value, Sequence) and bool(value) and isinstance(value[0], numbers.Real)
        return is_raw(value) or isinstance(value, Mapping) or is_numbers

    def items_of(self, values: Any) -> Any:
        # A data frame iterates over its column names.
        return values.to_dict("records") if hasattr(values, "itertuples") else values

    def _by_name(self, row: Any) -> list[Any]:
        if not self.names:
            raise InputError(
                "The bundle does not know its columns' names. Pass the numbers in the model's order, or export it "
                "with --data and a table that has a header."
            )
        keys = {str(key): key for key in row.keys()}  # noqa: SIM118
        if missing := [name for name in self.names if name not in keys]:
            raise InputError(f"The row lacks {first_few(map(repr, missing))}.{nearest(missing[0], keys)}")
        return [row[keys[name]] for name in self.names]


def feature_count(inputs: Sequence[TensorSpec]) -> int | None:
    """Return how many numbers the model takes in each row, or None if it does not take rows of a fixed length."""
    spec = inputs[0]
    is_row = len(inputs) == 1 and len(spec.shape) == 2 and spec.batch_axis == 0 and spec.dtype.startswith("float")
    return spec.shape[1] if is_row else None


def takes_rows(manifest: ModelFacts) -> bool:
    """Tell whether a model takes one row of numbers, with no other preprocessing."""
    is_open = manifest.preprocessing is None or isinstance(manifest.preprocessing, TablePreprocessing)
    return is_open and bool(feature_count(manifest.signature.inputs))


def lacks_feature_names(manifest: ModelFacts) -> bool:
    """Tell whether a model takes rows of numbers, and does not know what their columns are called."""
    return takes_rows(manifest) and manifest.preprocessing in (None, TablePreprocessing())
