"""Turns items into the tensors of the model that a manifest describes."""

from __future__ import annotations

from collections.abc import Mapping

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import ItemEncoder


class Encoder(ItemEncoder):
    """Turns items into one model's tensors when it is called, for `predict`, evaluation and training alike.

    Args:
        manifest: What is known of the model, with its preprocessing.
        files: The content of the files that the preprocessing needs, such as a tokenizer, by name.
    """

    def __init__(self, manifest: Manifest, files: Mapping[str, bytes] | None = None) -> None:
        super().__init__(manifest, files)
        self.manifest = manifest

    def for_tower(self, name: str) -> Encoder:
        """Return the encoder of one of the model's further towers. Raise InputError if it has none of this name."""
        if not self.manifest.tower_named(name):
            raise InputError(f"This model has no {name} tower. If it only embeds, use --task embedding.")
        return Encoder(self.manifest.of_graph(name), self.files)

    @classmethod
    def of(cls, bundle: Bundle) -> Encoder:
        """Return the encoder of a bundle's model."""
        return cls(bundle.manifest, bundle.modality_files())
