"""Declares protocols for what only some modalities can do. Other packages test for these, and not for a modality's
class.
"""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from ovdeploy.modalities.base import ItemEncoder
from ovdeploy.signature import Array, Tensors


@runtime_checkable
class Tokenizing(Protocol):
    """A modality whose items are texts or pairs of texts, which it turns into tokens."""

    @property
    def max_length(self) -> int:
        """The most tokens that one call may have."""

    def count_tokens(self, inputs: Tensors) -> int:
        """Return how many tokens an encoded item has, without its padding."""

    def fill_for(self, name: str) -> int:
        """Return the value that pads the input of this name."""

    def pieces_in(self, inputs: Tensors, encoder: ItemEncoder) -> list[str]:
        """Return the text of each token of an encoded item. Those that stand for no text are empty."""

    def some_pieces(self, count: int, encoder: ItemEncoder) -> list[str]:
        """Return the texts of about so many tokens, spread evenly over the vocabulary."""

    def prompt_named(self, name: str | None) -> str:
        """Return the text that goes before each item: the prompt of this name, or for None the default one."""


@runtime_checkable
class Timed(Protocol):
    """A modality whose items last some time, as sounds do."""

    @property
    def sample_rate(self) -> int:
        """Return how many of a tensor's values make one second."""

    def seconds_in(self, tensor: Array) -> float:
        """Return how long each item in a tensor of the model's first input lasts."""


@runtime_checkable
class Spoken(Protocol):
    """A modality whose `encode` can be told an item's `language`, and asked for `timestamps`."""

    def language_index(self, language: str | None) -> int:
        """Return the model's index for a code such as "en". Raise InputError if it lacks that language."""
