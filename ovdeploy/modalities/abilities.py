"""Protocols for what only some modalities can do. Other packages test for these, and never for a modality's class."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from ovdeploy.signature import Tensors


@runtime_checkable
class Tokenizing(Protocol):
    """A modality whose items are texts or pairs of texts, which it turns into tokens."""

    def count_tokens(self, inputs: Tensors) -> int:
        """Return how many tokens an encoded item has, without its padding."""

    def fill_for(self, name: str) -> int:
        """Return the value that pads the input of this name."""
